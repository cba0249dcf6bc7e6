from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook_reference.glu import ACTIVATIONS, definition
from layer_checks import (
    addresses,
    assert_last_rows_stand_alone,
    assert_matches,
    assert_only_needed_gradients,
    dtypes,
    far_apart,
    gradcheck,
    layouts,
    leading_shapes,
    random,
    saved_by,
)

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64

# Each unit's public function, and the arguments of `definition` that say the same.
UNITS = {
    "swiglu": (gb.swiglu, {}),
    "geglu": (gb.geglu, {"activation": "geglu"}),
    "geglu_exact": (partial(gb.geglu, approximate="none"), {"activation": "geglu_exact"}),
    "situ_glu": (gb.situ_glu, {"activation": "situ_glu"}),
    "situ_glu_tight": (
        partial(gb.situ_glu, gate_cap=0.7, up_cap=1.3),
        {"activation": "situ_glu", "gate_cap": 0.7, "up_cap": 1.3},
    ),
    "situ_glu_uncapped": (partial(gb.situ_glu, up_cap=None), {"activation": "situ_glu", "up_cap": None}),
}
each_unit = pytest.mark.parametrize(("op", "options"), UNITS.values(), ids=UNITS)


def value_and_gradients(op, gate, up):
    gate, up = (x.detach().requires_grad_() for x in (gate, up))
    h = op(gate, up)
    return h.detach(), *torch.autograd.grad(h.sum(), (gate, up))


@each_unit
def test_gradcheck(device, op, options):
    gradcheck(op, device, (2, 2), (2, 2))
    gradcheck(op, device, (4,))


@settings(max_examples=40)
@given(st.sampled_from(list(UNITS)), leading_shapes, st.sampled_from([3, 1, 64, 0]), st.data())
def test_matches_definition(device, unit, leading, width, data):
    op, options = UNITS[unit]
    shapes = data.draw(st.sampled_from([[(*leading, width)] * 2, [(*leading, 2 * width)]]))
    inputs = [random(shape, data.draw(dtypes), device, data.draw(layouts)) for shape in shapes]
    (h,) = assert_matches(op, partial(definition, **options), *inputs, upstream_layout=data.draw(layouts))
    assert h.dtype == inputs[0].dtype


@pytest.mark.parametrize("shape", [(3, 2 * 4100), (300, 2 * 24)])
def test_every_kind_of_tile(device, shape):
    """Several programs to a row, and several rows to a program."""
    assert_matches(gb.swiglu, definition, random(shape, BF16, device))


@each_unit
def test_whole_range(device, op, options):
    gate = torch.linspace(-30, 30, 601, device=device)
    up = gate.roll(200)
    exact = value_and_gradients(partial(definition, **options), gate.double(), up.double())
    for got, wanted in zip(value_and_gradients(op, gate, up), exact, strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=1e-5, atol=4e-5)


@each_unit
def test_huge_gates_stay_finite(device, op, options):
    gate = torch.tensor([-3e38, -1e20, -200, 200, 1e20, 3e38], device=device)
    up = torch.full_like(gate, 0.5)
    exact = value_and_gradients(partial(definition, **options), gate.double(), up.double())
    for got, wanted in zip(value_and_gradients(op, gate, up), exact, strict=True):
        torch.testing.assert_close(got, wanted.float())


@each_unit
def test_nan_goes_through(device, op, options):
    x = torch.tensor([torch.nan, 1.0, 1.0], device=device)
    assert op(x, x.roll(1)).isnan().tolist() == [True, True, False]


def test_situ_is_accurate_near_zero(device):
    x = torch.logspace(-15, 1, 400, device=device) * torch.tensor([1, -1], device=device).repeat(200)
    exact = value_and_gradients(partial(definition, activation="situ_glu"), x.double(), x.double())
    h, dgate, dup = value_and_gradients(gb.situ_glu, x, x)
    torch.testing.assert_close(h.double(), exact[0], rtol=4e-6, atol=0)
    torch.testing.assert_close(dup.double(), exact[2], rtol=4e-6, atol=0)
    small = x.abs() < 0.5  # further out, the slope passes through 0
    torch.testing.assert_close(dgate.double()[small], exact[1][small], rtol=4e-6, atol=0)


def test_situ_saturates(device):
    gate = torch.tensor([1e4, torch.inf, torch.inf, -torch.inf], device=device)
    up = torch.tensor([1e4, torch.inf, -1e30, torch.inf], device=device)
    h, dgate, dup = value_and_gradients(gb.situ_glu, gate, up)
    assert h.tolist() == [100, 100, -100, 0]
    assert dgate.tolist() == dup.tolist() == [0, 0, 0, 0]


def test_the_two_gelus_differ(device):
    gate, up = torch.tensor([-2.0], device=device), torch.ones(1, device=device)
    assert gb.geglu(gate, up).item() == pytest.approx(-0.0454023, abs=3e-7)
    assert gb.geglu(gate, up, approximate="none").item() == pytest.approx(-0.0455003, abs=3e-7)


def test_only_needed_gradients(device):
    assert_only_needed_gradients(gb.swiglu, *(random((2, 3), F64, device) for _ in range(2)))


def test_only_the_inputs_are_kept(device):
    packed = torch.randn(3, 8, device=device, requires_grad=True)
    gate, up = packed.chunk(2, -1)
    weight = torch.randn(5, 4, device=device, requires_grad=True)
    assert addresses(saved_by(gb.swiglu, packed)) == addresses([packed])
    assert addresses(saved_by(gb.swiglu, gate, up)) == addresses([gate, up])
    assert addresses(saved_by(gb.glu_linear, gate, up, weight)) == addresses([gate, up, weight])


def test_offsets_past_32_bits(kernel_device):
    gate = far_apart(random((3, 3), BF16, kernel_device))
    assert_matches(gb.swiglu, definition, gate, gate.T)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**19 + 1, 4096), (2**23 + 16, 256), (2**31 + 16,)])
def test_more_than_2_to_the_31_elements(shape):
    gate = torch.randn(shape, dtype=BF16, device="cuda")
    assert_last_rows_stand_alone(gb.swiglu, gate, gate, rows=16)
    if len(shape) > 1:
        assert_last_rows_stand_alone(gb.situ_glu, gate)


def linear_definition(gate, up, weight, bias=None, **options):
    return F.linear(definition(gate, up, **options), weight, bias)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("leading", [(), (2, 3), (0,)])
def test_linear_matches_definition(device, activation, leading):
    options = {"activation": activation, "gate_cap": 0.7, "up_cap": 1.3}
    op, exact = partial(gb.glu_linear, **options), partial(linear_definition, **options)
    shapes = (*leading, 6), (*leading, 6), (4, 3), (4, 6), (4,)
    gate, up, narrow, weight, bias = (random(shape, F64, device, "sliced") for shape in shapes)
    assert_matches(op, exact, gate, up, weight, bias, upstream_layout="expanded")
    assert_matches(lambda x, w: op(x, None, w), lambda x, w: exact(x, None, w), gate, narrow)


def test_linear_only_needed_gradients(device):
    inputs = [random(shape, F64, device) for shape in [(2, 3), (2, 3), (4, 3), (4,)]]
    assert_only_needed_gradients(gb.glu_linear, *inputs)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_linear_under_autocast(device, dtype):
    gate, up = (random((5, 16), dtype, device).requires_grad_() for _ in range(2))
    weight, bias = (random(shape, F32, device).requires_grad_() for shape in [(8, 16), (8,)])
    inputs, dy = (gate, up, weight, bias), random((5, 8), BF16, device)
    with torch.autocast(device.type, BF16):
        fused, apart = gb.glu_linear(*inputs), F.linear(gb.swiglu(gate, up), weight, bias)
    torch.testing.assert_close(fused, apart)
    torch.testing.assert_close(torch.autograd.grad(fused, inputs, dy), torch.autograd.grad(apart, inputs, dy))


def test_linear_output_can_be_added_to_in_place(device):
    gate = torch.randn(2, 3, 8, device=device, requires_grad=True)
    weight, bias = torch.randn(5, 4, device=device), torch.zeros(5, device=device, requires_grad=True)
    y = gb.glu_linear(gate, None, weight, bias)
    y += 1
    y.sum().backward()
    assert bias.grad.tolist() == [6] * 5


X, W = torch.ones(2, 4), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gb.swiglu(X.long()), TypeError, "gate has dtype torch.int64"),
        (lambda: gb.swiglu(X[0, 0], X[0, 0]), ValueError, r"gate has shape \(\)"),
        (lambda: gb.swiglu(X[:, :3]), ValueError, r"gate has shape \(2, 3\).*must be even"),
        (lambda: gb.swiglu(X, X[0]), ValueError, r"up has shape \(4,\).*\(2, 4\)"),
        (lambda: gb.swiglu(X, 1.0), TypeError, "up is of type float"),
        (lambda: gb.swiglu(X, X.to("meta")), ValueError, "up is on device meta"),
        (lambda: gb.geglu(X, approximate="erf"), ValueError, "approximate is 'erf'"),
        (lambda: gb.situ_glu(X, gate_cap=0), ValueError, "gate_cap is 0"),
        (lambda: gb.situ_glu(X, gate_cap=None), TypeError, "gate_cap is of type NoneType"),
        (lambda: gb.situ_glu(X, up_cap=float("inf")), ValueError, "up_cap is inf"),
        (lambda: gb.glu_linear(X, X, W, activation="relu"), ValueError, "activation is 'relu'"),
        (lambda: gb.glu_linear(X, None, W), ValueError, r"weight has shape \(3, 4\).*\[out, 2\]"),
        (lambda: gb.glu_linear(X, X, W.half()), TypeError, "weight has dtype torch.float16"),
        (lambda: gb.glu_linear(X, X, W, X[0]), ValueError, r"bias has shape \(4,\).*\(3,\)"),
        (lambda: gb.glu_linear(X, X, W, W[:, 0].double()), TypeError, "bias has dtype torch.float64"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

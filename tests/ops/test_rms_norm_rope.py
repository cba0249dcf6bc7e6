import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook_reference.rms_norm_rope import Variant, definition
from layer_checks import (
    addresses,
    assert_last_rows_stand_alone,
    assert_matches,
    assert_only_needed_gradients,
    dtypes,
    gradcheck,
    layouts,
    random,
    saved_by,
)

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


def operands(device, q=(2, 3, 5, 8), k_heads=2, dtype=F32):
    shapes = q, (q[0], k_heads, *q[2:]), q[3:], q[3:], q[2:], q[2:]
    return [random(shape, dtype, device) for shape in shapes]


def assert_like_the_definition(q, k, q_weight, k_weight, cos, sin, v, upstream_layout="contiguous"):
    assert_matches(
        lambda *leaves: gb.rms_norm_rope(*leaves, cos, sin, **v._asdict()),
        lambda *leaves: definition(*leaves, cos, sin, v),
        *(q, k, q_weight, k_weight),
        upstream_layout=upstream_layout,
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_gradcheck(device, interleaved):
    cos, sin = (random((1, 4), F64, device) for _ in range(2))

    def op(*leaves):
        return gb.rms_norm_rope(*leaves, cos, sin, 0.3, weight_offset=1.0, interleaved=interleaved)

    gradcheck(op, device, (1, 1, 1, 4), (1, 1, 1, 4), (4,), (4,))


@pytest.mark.parametrize("interleaved", [False, True])
def test_it_is_the_two_ops(device, interleaved):
    q, k, q_weight, k_weight, cos, sin = operands(device, dtype=F64)
    normed = (gb.rms_norm(x, w, 0.5, weight_offset=1.0) for x, w in ((q, q_weight), (k, k_weight)))
    torch.testing.assert_close(
        gb.rms_norm_rope(q, k, q_weight, k_weight, cos, sin, 0.5, weight_offset=1.0, interleaved=interleaved),
        gb.rope(*normed, cos, sin, interleaved=interleaved),
    )


@settings(max_examples=25)
@given(st.data())
def test_matches_definition(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def tensor(shape, dtype=None):
        return random(shape, dtype or data.draw(dtypes), device, data.draw(layouts))

    batch, seq, dim, dtype = pick(2, 1, 3, 0), pick(3, 1, 7, 0), pick(6, 16, 40), data.draw(dtypes)
    v = Variant(pick(1e-6, 0.0, 0.5), pick(0.0, 1.0), False, pick(False, True), pick(1, 2))
    q, k = (
        tensor((batch, heads, seq, dim) if v.heads_dim == 1 else (batch, seq, heads, dim), dtype)
        for heads in (pick(3, 1, 4), pick(2, 1, 5, 0))
    )
    table = (*pick((), (1,), (batch,)), seq, pick(dim, dim // 2))
    weights, tables = (tensor((dim,)), tensor((dim,))), (tensor(table), tensor(table))
    assert_like_the_definition(q, k, *weights, *tables, v, data.draw(layouts))


@pytest.mark.parametrize("shape", [(3, 5, 70, 64), (1, 17, 3, 128), (2, 2, 9, 1024)], ids=str)
def test_many_tiles(kernel_device, shape):
    assert_like_the_definition(*operands(kernel_device, shape, 3, BF16), Variant())


def test_round_before_weight(device):
    q = torch.tensor([[[[1.0, 3.0]]]], dtype=BF16, device=device)
    weight = torch.ones(2, device=device, requires_grad=True)
    tables = torch.ones(1, 2, device=device), torch.zeros(1, 2, device=device)
    for rounds, x_hat in (False, 0.4472136), (True, 0.447265625):
        y, _ = gb.rms_norm_rope(q, q, weight, weight.detach(), *tables, 0.0, round_before_weight=rounds)
        assert torch.autograd.grad(y.sum(), weight)[0][0].item() == pytest.approx(x_hat, rel=1e-6)
    x, w = random((1, 1, 64, 16), BF16, device), random((16,), BF16, device)
    still = torch.ones(64, 16, device=device), torch.zeros(64, 16, device=device)
    y, _ = gb.rms_norm_rope(x, x, w, w, *still, round_before_weight=True)
    assert torch.equal(y, gb.rms_norm(x, w, round_before_weight=True))
    assert not torch.equal(y, gb.rms_norm(x, w))


def test_only_needed_gradients(device):
    *leaves, cos, sin = operands(device, (1, 2, 2, 4), 1)
    assert_only_needed_gradients(lambda *leaves: gb.rms_norm_rope(*leaves, cos, sin), *leaves)


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_output_gives_no_gradients(device, used):
    *leaves, cos, sin = operands(device)
    outputs = gb.rms_norm_rope(*[x.requires_grad_() for x in leaves], cos, sin)
    both = torch.autograd.grad(sum(y.sum() for y in outputs), leaves, retain_graph=True)
    one = torch.autograd.grad(outputs[used].sum(), leaves, allow_unused=True)
    torch.testing.assert_close(one[used::2], both[used::2])
    assert one[1 - used :: 2] == (None, None)


def test_backward_keeps_the_inputs_alone(device):
    inputs = operands(device)
    inputs[0].requires_grad_()
    assert addresses(saved_by(gb.rms_norm_rope, *inputs)) == addresses(inputs)


def test_a_transposed_projection_keeps_its_order_in_memory(device):
    q, *others = operands(device)
    q = q.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    y, _ = gb.rms_norm_rope(q, *others)
    assert (
        y.stride() == torch.autograd.grad(y, q, torch.ones(y.shape, device=device))[0].stride() == q.stride()
    )


@pytest.mark.gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    q = torch.randn(2**10 + 1, 16, 1024, 128, device="cuda", dtype=BF16)
    *_, weight, cos, sin = operands("cuda", (1, 1, 1024, 128), dtype=BF16)
    assert_last_rows_stand_alone(lambda q, k: gb.rms_norm_rope(q, k, weight, weight, cos, sin), q, q[:, :2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({1: torch.ones(2, 2, 5, 8).half()}, TypeError, "k has dtype torch.float16"),
        ({1: torch.ones(2, 2, 4, 8)}, ValueError, "rms_norm_rope: k has shape"),
        ({2: torch.ones(7)}, ValueError, r"q_weight has shape \(7,\), but must have shape \(8,\)"),
        ({3: None}, TypeError, "k_weight is of type NoneType"),
        ({4: torch.ones(5, 6), 5: torch.ones(5, 6)}, ValueError, "cos is 6 wide, but must be 8 or 4"),
        ({5: torch.ones(5, 8, requires_grad=True)}, ValueError, "sin requires grad"),
        ({0: torch.ones(2, 2, 5, 1026), 1: torch.ones(2, 2, 5, 1026)}, ValueError, "heads of size 1026"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        gb.rms_norm_rope(*[change.get(i, x) for i, x in enumerate(operands("cpu"))])

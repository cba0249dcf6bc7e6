from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook_reference import gated_rms_norm
from gradbook_reference.rms_norm import definition
from layer_checks import (
    addresses,
    assert_last_rows_stand_alone,
    assert_matches,
    assert_only_needed_gradients,
    assert_rounded_once,
    dtypes,
    far_apart,
    gradcheck,
    layouts,
    leading_shapes,
    random,
    saved_by,
)

BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64
WIDE = 2**15 + 5  # more than a program holds, forward or backward
widths = st.sampled_from([1, 3, 64, 100])


def add_definition(total_dtype, x, residual, weight=None, **options):
    """In float64, with the sum rounded as the op rounds it."""
    total = x + residual
    total = total + (total.to(total_dtype) - total).detach()
    return definition(total, weight, **options), total


def test_gradcheck(device):
    gradcheck(partial(gb.rms_norm, eps=0.1, weight_offset=0.3), device, (2, 3), (3,))
    gradcheck(gb.rms_norm, device, (3,))
    gradcheck(partial(gb.add_rms_norm, eps=0.1), device, (2, 3), (2, 3), (3,))


@settings(max_examples=30)
@given(leading_shapes, widths, dtypes, st.none() | dtypes, layouts, layouts, st.sampled_from([0.0, 1.0]))
def test_rms_norm_matches_definition(device, leading, width, dtype, weight_dtype, layout, upstream, offset):
    x = random((*leading, width), dtype, device, layout)
    weight = [random((width,), weight_dtype, device, upstream)] if weight_dtype else []
    options = {"eps": 0.03, "weight_offset": offset}
    op, exact = partial(gb.rms_norm, **options), partial(definition, **options)
    (y,) = assert_matches(op, exact, x, *weight, upstream_layout=upstream)
    assert y.dtype == dtype


@settings(max_examples=20)
@given(leading_shapes, widths, dtypes, dtypes, layouts, layouts, layouts)
def test_add_rms_norm_matches_definition(
    device, leading, width, dtype, other, layout, other_layout, upstream
):
    x = random((*leading, width), dtype, device, layout)
    residual = random(x.shape, other, device, other_layout)
    op, exact = partial(gb.add_rms_norm, eps=0.03), partial(add_definition, (x + residual).dtype, eps=0.03)
    y, total = assert_matches(
        op, exact, x, residual, random((width,), dtype, device), upstream_layout=upstream
    )
    assert y.dtype == dtype
    torch.testing.assert_close(total, x + residual, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 4096), BF16),
        ((23, 769), F32),
        ((23, 769), BF16),
        ((19, 1017), torch.float16),
        ((9, 1030), BF16),
        ((901, 64), BF16),
        ((7, 5120), BF16),
        ((7, 12288), BF16),
        ((7, 20480), BF16),
        ((7, WIDE), BF16),
        ((2, WIDE), F64),
        ((7, 2051), F64),
    ],
)
def test_every_kind_of_tile(device, shape, dtype):
    """Fewer rows than programs, many rows to a program, rows that are not aligned, and rows in parts."""
    x, residual, weight = (random(size, dtype, device) for size in (shape, shape, shape[1:]))
    assert_matches(partial(gb.rms_norm, weight_offset=1.0), partial(definition, weight_offset=1.0), x, weight)
    assert_matches(gb.add_rms_norm, partial(add_definition, dtype), x[:2], residual[:2])


def test_column_major_rows(kernel_device):
    """Channels before positions, as after a convolution. Neither size fills its last tile."""
    x, other = (random((2, 130, 515), BF16, kernel_device).mT for _ in range(2))
    weight = random((130,), BF16, kernel_device)
    assert pytest.importorskip("gradbook.fused.rms_norm_wide").is_column_major(x)
    assert_matches(gb.add_rms_norm, partial(add_definition, BF16), x, other.contiguous(), weight)
    assert_matches(gb.gated_rms_norm, gated_rms_norm.definition, x, other, weight)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        (40001, 128),
        (9001, 576),
        (4001, 896),
        (3001, 769),
        (2501, 2304),
        (1501, 4096),
        (701, 5120),
        (401, 12288),
        (601, 20480),
        (301, WIDE - 5),
        (301, WIDE),
        (1001, 4089),
    ],
)
def test_programs_that_take_many_turns(shape):
    """On a GPU, the pipeline of backward's loop fills only when the rows far outnumber the programs."""
    x, residual, weight = (random(size, BF16, "cuda") for size in (shape, shape, shape[1:]))
    assert_matches(gb.rms_norm, definition, x, weight)
    assert_matches(gb.add_rms_norm, partial(add_definition, BF16), x, residual, weight)


@pytest.mark.parametrize("width", [769, 20480])
def test_the_options_on_unaligned_and_on_wide_rows(kernel_device, width):
    x, weight = random((3, width), BF16, kernel_device), random((width,), F32, kernel_device)

    def results():
        leaves = [t.detach().requires_grad_() for t in (x, x.flip(0), weight)]
        ys = gb.add_rms_norm(*leaves, weight_offset=1.0, round_before_weight=True)
        return [*ys, *torch.autograd.grad(ys, leaves, [x, x])]

    with gb.backend("reference"):
        expected = results()
    for got, want in zip(results(), expected, strict=True):
        assert (got - want).float().norm() < 2e-4 * want.float().norm()  # a missed rounding gives 2e-3
    assert_only_needed_gradients(gb.rms_norm, x, weight)


def test_a_ragged_row_is_not_touched_by_its_neighbours(device):
    x = random((9, 769), BF16, device)
    x[::2] = torch.nan
    y = gb.rms_norm(x.requires_grad_())
    (dx,) = torch.autograd.grad(y, x, x.detach())
    assert y[1::2].isfinite().all() and dx[1::2].isfinite().all() and y[::2].isnan().all()


@pytest.mark.parametrize("width", [5, WIDE])
def test_only_needed_gradients(device, width):
    assert_only_needed_gradients(
        gb.add_rms_norm, *(random(s, F64, device) for s in [(1, width), (1, width), (width,)])
    )


@pytest.mark.parametrize("used", [0, 1])
def test_one_output_of_add_unused(device, used):
    inputs = [random(shape, F64, device).requires_grad_() for shape in [(2, 5), (2, 5), (5,)]]
    got, exact = (
        torch.autograd.grad(op(*inputs)[used].sum(), inputs, allow_unused=True)
        for op in (gb.add_rms_norm, partial(add_definition, F64))
    )
    torch.testing.assert_close(got, exact)


def test_addends_accumulate_their_gradients_apart(device):
    x, residual = (torch.randn(2, 5, device=device, requires_grad=True) for _ in range(2))
    gb.add_rms_norm(x, residual)[0].sum().backward()
    before = residual.grad.clone()
    x.sum().backward()
    assert torch.equal(residual.grad, before)
    assert torch.equal(x.grad, before + 1)


def test_upstream_gradient_shared_with_a_residual(device):
    x, r = (torch.randn(2, 8, device=device, requires_grad=True) for _ in range(2))
    upstream = torch.randn(2, 8, device=device)
    (gb.rms_norm(x) + r).backward(upstream.clone())
    assert torch.equal(r.grad, upstream)


def test_variants_of_the_formula(device):
    ones = torch.ones(8, device=device)
    torch.testing.assert_close(gb.rms_norm(ones, 0 * ones, weight_offset=1), ones)
    torch.testing.assert_close(gb.rms_norm(1e-3 * ones, eps=1e-6), 0.5**0.5 * ones)
    torch.testing.assert_close(gb.rms_norm(ones, weight_offset=1), ones)
    assert torch.equal(gb.rms_norm(0 * ones), 0 * ones)


def test_offset_is_added_in_float32(device):
    weight = torch.full((4,), 2**-10, dtype=BF16, device=device)
    y = gb.rms_norm(torch.ones(4, device=device), weight, 0.0, weight_offset=1.0)
    torch.testing.assert_close(y, torch.full_like(y, 1 + 2**-10))


@pytest.mark.parametrize("repeats", [1, WIDE // 2])
def test_round_before_weight(device, repeats):
    """The row normalises to [0.2, 1.4], which bfloat16 rounds to [0.2002, 1.3984]."""
    x = torch.tensor([1.0, 7.0], dtype=BF16, device=device).repeat(repeats)
    weight = torch.full(x.shape, 179.0, device=device, requires_grad=True)  # 250.3 against 250.6
    for early, x_hat, last in [(True, [0.2001953125, 1.3984375], 250), (False, [0.2, 1.4], 251)]:
        y = gb.rms_norm(x, weight, 0.0, round_before_weight=early)
        (dw,) = torch.autograd.grad(y.sum(), weight)
        assert dw[-2:].tolist() == pytest.approx(x_hat, rel=1e-6)
        assert y[-1] == last
    assert gb.add_rms_norm(x, 0 * x.float(), weight, 0.0, round_before_weight=True)[0][-1] == 250
    assert definition(x, weight, 0.0, round_before_weight=True)[-1] == 250


def test_padding_lanes_are_left_out(device):
    x = 1000 + random((3, 769), F32, device)
    assert_matches(gb.rms_norm, definition, x, random((769,), F32, device))


def test_float16_squares_do_not_overflow(device):
    x = torch.full((2, 16), 60000.0, dtype=torch.float16, device=device)
    assert torch.equal(gb.rms_norm(x), torch.ones_like(x))


def test_dw_is_summed_in_float32(device):
    """A bfloat16 sum of ones sticks at 256."""
    x = torch.ones(1024, 16, dtype=BF16, device=device)
    weight = torch.ones(16, dtype=BF16, device=device, requires_grad=True)
    gb.rms_norm(x, weight, 0.0).sum().backward()
    assert weight.grad.tolist() == [1024] * 16


def test_dw_keeps_small_terms_between_large_ones(device):
    """In bfloat16, 256 + 1 − 256 is 0. Each program meets all three, however the rows are shared out."""
    x = torch.ones(72, 1024, dtype=BF16, device=device)
    weight = torch.ones(1024, dtype=BF16, device=device, requires_grad=True)
    dy = x * x.new_tensor([256, 1, -256]).repeat_interleave(24)[:, None]
    gb.rms_norm(x, weight, 0.0).backward(dy)
    assert weight.grad.unique().tolist() == [24]


def test_add_normalises_the_rounded_sum(device):
    x, residual = (random((4, 64), BF16, device) for _ in range(2))
    y, total = gb.add_rms_norm(x, residual)
    assert_rounded_once(y, definition(total.double()))


def test_second_stage_adds_every_share(kernel_device):
    from gradbook.fused.rms_norm import sum_partials

    partial_dw = torch.randn(1057, 37, device=kernel_device)
    dw = torch.empty(37, dtype=BF16, device=kernel_device)
    sum_partials(partial_dw, dw)
    assert_rounded_once(dw, partial_dw.double().sum(0))


def test_a_nan_stays_in_its_row(device):
    x = torch.randn(3, 8, device=device)
    x[1, 2] = torch.nan
    y = gb.rms_norm(x.requires_grad_())
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert y.isnan().any(1).tolist() == dx.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty(device, shape):
    x = torch.ones(shape, device=device, requires_grad=True)
    weight = torch.ones(shape[1], device=device, requires_grad=True)
    gb.rms_norm(x, weight).sum().backward()
    assert x.grad.shape == shape
    assert weight.grad.tolist() == [0] * shape[1]


def test_heads_of_a_packed_projection_are_not_copied(device):
    qkv = torch.randn(2, 5, 6, 8, device=device, requires_grad=True)
    q, weight = qkv[:, :, :4].transpose(1, 2), torch.randn(8, device=device)
    *kept, rstd = saved_by(gb.rms_norm, q, weight)
    assert addresses(kept) == addresses([q, weight])
    assert rstd.numel() == 2 * 4 * 5
    y = gb.rms_norm(q, weight)
    (dq,) = torch.autograd.grad(y, q, torch.randn(q.shape, device=device))
    assert y.transpose(1, 2).is_contiguous() and dq.transpose(1, 2).is_contiguous()


def test_add_keeps_neither_addend(device):
    x, residual = (torch.randn(3, 8, device=device, requires_grad=True) for _ in range(2))
    total, rstd = saved_by(gb.add_rms_norm, x, residual)
    assert torch.equal(total, x + residual) and rstd.numel() == 3


def test_offsets_past_32_bits(kernel_device):
    assert_matches(gb.rms_norm, definition, far_apart(random((3, 8), BF16, kernel_device)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**19 + 1, 4096), (2**23 + 16, 256), (2**16 + 2, WIDE)])
def test_more_than_2_to_the_31_elements(shape):
    x = torch.randn(shape, dtype=BF16, device="cuda")
    weight = torch.randn(shape[1], dtype=BF16, device="cuda")
    assert_last_rows_stand_alone(lambda x: gb.rms_norm(x, weight), x)
    assert_last_rows_stand_alone(lambda x: gb.add_rms_norm(x, x, weight), x)


X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gb.rms_norm([1.0]), TypeError, "x is of type list"),
        (lambda: gb.rms_norm(X.long()), TypeError, "x has dtype torch.int64"),
        (lambda: gb.rms_norm(X[0, 0]), ValueError, r"x has shape \(\)"),
        (lambda: gb.rms_norm(X, torch.ones(3)), ValueError, r"weight has shape \(3,\).*\(4,\)"),
        (lambda: gb.rms_norm(X, torch.ones(1, 4)), ValueError, r"weight has shape \(1, 4\)"),
        (lambda: gb.rms_norm(X, X[0].int()), TypeError, "weight has dtype torch.int32"),
        (lambda: gb.rms_norm(X, X[0].to("meta")), ValueError, "weight is on device meta"),
        (lambda: gb.rms_norm(X, eps=-1.0), ValueError, "eps is -1.0"),
        (lambda: gb.rms_norm(X, eps=None), TypeError, "eps is of type NoneType"),
        (lambda: gb.rms_norm(X, weight_offset=float("nan")), ValueError, "weight_offset is nan"),
        (lambda: gb.rms_norm(X, round_before_weight="no"), TypeError, "round_before_weight is 'no'"),
        (lambda: gb.add_rms_norm(X, X[0]), ValueError, r"residual has shape \(4,\).*\(2, 4\)"),
        (lambda: gb.add_rms_norm(X, None), TypeError, "residual is of type NoneType"),
        (lambda: gb.add_rms_norm(X, X.to("meta")), ValueError, "residual is on device meta"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("width", [24, WIDE])
@pytest.mark.parametrize(("dtype", "out_dtype"), [(torch.float32, BF16), (BF16, torch.float32)])
def test_out_dtype_is_a_cast_of_the_result(device, width, dtype, out_dtype):
    x, weight = (
        torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in [(3, width), width]
    )
    dy = torch.randn(3, width, dtype=out_dtype, device=device)
    ys = [gb.rms_norm(x, weight, round_before_weight=True, out_dtype=to) for to in (out_dtype, None)]
    got, want = ([y, *torch.autograd.grad(y, [x, weight], dy)] for y in (ys[0], ys[1].to(out_dtype)))
    torch.testing.assert_close(got, want)
    with pytest.raises(TypeError, match="out_dtype"):
        gb.rms_norm(x, out_dtype=torch.int8)

"""`fp8_linear`, the casts behind it, and the projection in FP8."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gradbook as gb
from gradbook.backends import implementation, use_triton
from gradbook.measure.accuracy import relative_error
from gradbook.ops.layers.rms_norm import RMS_NORM, Inputs, Settings
from gradbook.ops.linear import fp8_norm
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.description import Adapter, Projection
from gradbook.ops.linear.four_bit import FourBitFormat
from gradbook.ops.linear.fp8 import FP8, FP8_OF_ANYTHING, cast, casts, in_fp8
from gradbook.ops.linear.projection import project, project_in_tiles, project_mlp
from gradbook_reference import four_bit, fp8, fp8_linear
from gradbook_reference.fp8_glu import Halves
from gradbook_reference.glu import SWIGLU, Unit

BF16 = torch.bfloat16
# A rounding to E4M3 leaves 0.026 of the norm. y and dx have two, and dW has three.
TWO, THREE = 0.045, 0.055


def draw(device, *shapes, dtype=BF16):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def results(function, inputs, dy):
    y = function(*inputs)
    return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], dy.to(y.dtype))


def exact(inputs, dy):
    return results(F.linear, [x.detach().double().requires_grad_() for x in inputs], dy)


def same_bits(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function()
    return saved


def nf4(device, n_out, n_in, block=64):
    blocks = -(-n_out * n_in // block)
    nested = torch.rand(256), torch.rand(blocks // 4 + 1) / 10, torch.tensor(0.01)
    packed, scales = (torch.randint(256, (n,), dtype=torch.uint8) for n in (n_out * n_in // 2, blocks))
    tensors = packed, torch.tensor(four_bit.LEVELS["nf4"]), scales
    return FourBitFormat(
        *(x.to(device) for x in tensors), block, (n_out, n_in), (*(x.to(device) for x in nested), 4)
    )


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("tokens", "n_in", "n_out"), [(1, 64, 256), (37, 50, 27), (130, 144, 272)])
def test_each_matmul_has_the_error_of_its_roundings(device, tokens, n_in, n_out, dtype):
    *inputs, dy = draw(device, (tokens, n_in), (n_out, n_in), (n_out,), (tokens, n_out), dtype=dtype)
    got = results(gb.fp8_linear, inputs, dy)
    y, dx, dw, dbias = map(relative_error, got, exact(inputs, dy))
    assert 0.02 < y < TWO and 0.02 < dx < TWO and 0.02 < dw < THREE and dbias < 4e-3
    assert relative_error(got[0], fp8_linear.definition(*(x.double() for x in inputs))) < 3e-3


def test_the_op_is_the_derivation():
    x, weight, bias, dy = (x.detach() for x in draw("cpu", (37, 50), (27, 50), (27,), (37, 27)))
    y, x_cast, scales = fp8_linear.forward(x, weight, bias)
    wanted = y, *fp8_linear.backward(dy, x_cast, weight, scales)
    same_bits(results(gb.fp8_linear, [t.requires_grad_() for t in (x, weight, bias)], dy), wanted)


def test_values_that_fp8_holds_give_exact_results(device):
    x, weight, dy = (torch.randint(-3, 4, (16, 16)).float().fill_diagonal_(7).to(device) for _ in range(3))
    inputs = x.requires_grad_(), weight.requires_grad_()
    got = results(gb.fp8_linear, inputs, dy)
    torch.testing.assert_close(got, [t.float() for t in exact(inputs, dy)], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("format", "depth"), [(FP8_OF_ANYTHING, 4096), (FP8, 14336)], ids=["op", "patch"])
def test_long_sums_of_one_sign_are_not_cut_short(device, format, depth):
    for tokens, n_in, n_out in (16, depth, 16), (16, 16, depth), (depth, 16, 16):
        shapes = (tokens, n_in), (n_out, n_in), (tokens, n_out)
        *inputs, dy = (x.detach().abs().requires_grad_() for x in draw(device, *shapes))
        got = results(lambda x, weight: project([Projection(format, weight)], BF16, x)[0], inputs, dy)
        assert max(map(relative_error, got, exact(inputs, dy))) < 0.02


@pytest.mark.parametrize("extra", ["none", "thin", "add"])
@pytest.mark.parametrize("depth", [5120, 5136])
def test_a_long_sums_carry_loses_little(kernel_device, depth, extra):
    x, weight, left, right, out = (
        each.detach()
        for each in draw(kernel_device, (130, depth), (272, depth), (130, 8), (272, 8), (130, 272))
    )
    a, b = cast([x], False), cast([weight / 32], False)
    thin = fp8.Thin(left, right, 0.5) if extra == "thin" else None
    wanted = out.float()
    fp8.product(a, b, wanted, None, thin, extra == "add")
    if kernel_device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the kernel is for the H100")
    from gradbook.fused.fp8_product import product

    product(a, b, out, None, thin, extra == "add")
    assert relative_error(out, wanted) < TWO / 8
    product(cast([x.abs()], False), cast([weight.abs()], False), out, None, None, False)
    assert relative_error(out, x.abs().float() @ weight.abs().float().T) < 0.02


def test_many_tokens_share_one_scale(kernel_device):
    scales, others = torch.rand(2, 40_001, device=kernel_device) ** 8
    same_bits(casts(True, scales).share(scales, others), fp8.share(scales, others))
    same_bits(casts(True, scales).share_largest(scales, 16385), fp8.share_largest(scales, 16385))


def test_rows_of_zeros(device):
    *inputs, dy = draw(device, (20, 32), (48, 32), (20, 48))
    with torch.no_grad():
        inputs[0][3] = inputs[1][5] = dy[7] = 0
    got = results(gb.fp8_linear, inputs, dy)
    y, dx, dw = got
    assert not y[3].any() and not y[:, 5].any() and not dx[7].any()
    wanted = exact(inputs, dy)
    assert max(map(relative_error, got, wanted)) < THREE
    assert relative_error(dw[5], wanted[2][5]) < 2 * THREE  # a weight that starts at 0 must learn


@pytest.mark.parametrize("zero", range(3))
def test_a_whole_matrix_of_zeros(device, zero):
    *inputs, dy = tensors = draw(device, (20, 32), (48, 32), (20, 48))
    tensors[zero].data.zero_()
    assert max(map(relative_error, results(gb.fp8_linear, inputs, dy), exact(inputs, dy))) < THREE


@pytest.mark.parametrize("value", [1e30, torch.inf, torch.nan])
def test_no_token_depends_on_another_and_no_overflow_is_hidden(device, value):
    x, weight, dy = draw(device, (19, 32), (48, 32), (19, 48))
    y, dx, _ = results(gb.fp8_linear, (x, weight), dy)
    x.data[0, 3] = dy.data[0, 5] = value
    new_y, new_dx, new_dw = results(gb.fp8_linear, (x, weight), dy)
    same_bits((new_y[1:], new_dx[1:]), (y[1:], dx[1:]))
    assert new_y[0].isfinite().all() == new_dx[0].isfinite().all() == (value == 1e30)
    assert not new_dw.isfinite().all()  # a loss scaler looks for this


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_tokens_of_very_different_sizes_all_reach_the_weights_gradient(device, size):
    x, weight, dy = draw(device, (64, 32), (48, 32), (64, 48))
    spread = torch.logspace(-6, 6, 64, device=device)[:, None]
    x.data.mul_(spread * size)
    dy.data.mul_(size / spread)
    got, wanted = results(gb.fp8_linear, (x, weight), dy), exact((x, weight), dy)
    assert relative_error(got[2], wanted[2]) < THREE
    for ours, theirs in zip(got[:2], wanted[:2], strict=True):
        assert max(map(relative_error, ours, theirs)) < 2 * TWO


def test_one_massive_activation_spares_the_other_columns_of_the_weights_gradient(device):
    x, weight, dy = draw(device, (64, 32), (48, 32), (64, 48))
    x.data[0, 0] = 1e5
    got, wanted = results(gb.fp8_linear, (x, weight), dy)[2], exact((x, weight), dy)[2]
    assert relative_error(got[:, 1:], wanted[:, 1:]) < 0.07


def test_no_cast_outlives_a_step_that_leaves_the_version_alone(device):
    x, weight, dy = draw(device, (16, 32), (48, 32), (16, 48))
    y, dx, _ = results(gb.fp8_linear, (x, weight), dy)
    weight.data.mul_(-64)
    same_bits(results(gb.fp8_linear, (x, weight), dy)[:2], (-64 * y, -64 * dx))


def test_a_recomputation_that_stops_before_the_matmul_gives_the_same_bits(device):
    *inputs, dy = draw(device, (21, 32), (32, 32), (21, 32))

    def twice(x, weight):
        return gb.fp8_linear(gb.fp8_linear(x, weight).tanh(), weight)

    got = results(lambda *xs: checkpoint(twice, *xs, use_reentrant=False), inputs, dy)
    same_bits(got, results(twice, inputs, dy))


def test_backward_keeps_x_in_fp8_and_nothing_for_a_frozen_weight():
    x, weight = draw("cpu", (20, 32), (48, 32))
    saved = [(t.dtype, t.shape) for t in saved_by(lambda: gb.fp8_linear(x, weight))]
    assert saved == [(BF16, (48, 32)), (fp8.E4M3, (20, 32)), (torch.float32, (20,))]
    assert [t.shape for t in saved_by(lambda: gb.fp8_linear(x, weight.detach()))] == [(48, 32)]


def test_a_frozen_weight_uses_fp8_in_backward_too(device):
    x, weight, dy = draw(device, (20, 32), (48, 32), (20, 48))
    same_bits(results(gb.fp8_linear, (x, weight.detach()), dy), results(gb.fp8_linear, (x, weight), dy)[:2])


def bits(scaled):
    return scaled.values.view(torch.uint8), scaled.scales


@pytest.mark.parametrize("widths", [(40,), (16400,), (48, 7, 1030)])
def test_the_casts_have_the_references_bits(kernel_device, widths):
    parts = [(x.detach() * 100).T for x in draw(kernel_device, *((width, 5) for width in widths))]
    found = []
    for code in casts(True, parts[0]), fp8:
        out = fp8.empty(parts[0], 5, sum(map(fp8.padded, widths)))
        code.cast(parts, out)
        shared = code.share(out.scales, out.scales.flip(0) ** 3)
        transposed = out.values.new_empty(40, 16)
        code.transpose(out.values[:, :40], shared[1].factors, transposed)
        both = [out.values.new_empty(shape, dtype=fp8.E5M2) for shape in (out.values.shape, (widths[0], 16))]
        both[0] = both[0][:, : fp8.padded(widths[0])]
        code.cast_both_ways(parts[0], shared[1].factors, *both)
        found.append((bits(out), shared, [x.view(torch.uint8) for x in (transposed, *both)]))
    same_bits(*found)


@pytest.mark.parametrize(("n_in", "block"), [(192, 64), (40, 64), (512, 256)])
def test_a_4_bit_weight_is_cast_as_its_float32_values_are(device, n_in, block):
    format = nf4(device, 24, n_in, block)
    x, dy = draw(device, (9, n_in), (9, 24), dtype=torch.float32)
    layers = Projection(in_fp8(format), None), Projection(FP8, format.dequantise(torch.float32, False))
    same_bits(*(results(lambda x, each=each: project([each], x.dtype, x)[0], [x], dy) for each in layers))


@pytest.mark.parametrize("unit", [SWIGLU, Unit("situ_glu", 4.0, 25.0)], ids=str)
def test_the_units_kernels(kernel_device, unit):
    packed, dh = (x.detach() for x in draw(kernel_device, (7, 96), (7, 48)))
    found = []
    for fused in casts(True, dh) is not fp8, False:
        h, gate, up, dpacked = (fp8.empty(dh, 7, width) for width in (48, 48, 48, 96))
        implementation(fused).fp8_glu.forward(packed, unit, h, Halves(gate, up))
        implementation(fused).fp8_glu.backward(dh, Halves(gate, up), unit, dpacked)
        again = h.values.new_empty(48, 16)
        implementation(fused).fp8_glu.transpose(
            Halves(gate, up), unit, h.scales, torch.ones_like(h.scales), again
        )
        assert (
            relative_error(again.float()[:, :7].T, h.values.float()) < 0.08 and not again.float()[:, 7:].any()
        )
        found.append(
            [again.float(), *(each.values.float() * each.scales[:, None] for each in (h, gate, up, dpacked))]
        )
    assert max(map(relative_error, *found)) < 5e-3  # an ulp may tip a rare rounding


@pytest.mark.parametrize("narrow", [None, "bfloat16"])
def test_a_norm_hands_on_its_cast_unless_its_output_changes(device, narrow):
    x, weight = draw(device, (2, 9, 48), (48,), dtype=torch.float32 if narrow else BF16)
    fused = casts(use_triton(x), x) is not fp8
    settings = Settings(fused, 1e-6, 1.0, False, narrow)
    y, changed = (fp8_norm.RMS_NORM_AND_CAST(settings, Inputs(x, None, weight)).y for _ in range(2))
    same_bits(y, RMS_NORM(settings, Inputs(x, None, weight)).y)
    with torch.no_grad(), mock.patch.object(fp8_norm, "cast", wraps=cast) as again:
        changed += 1
        for each, count in (y, 0), (changed, 1):
            same_bits(bits(fp8_norm.cast_of(each, fused)), bits(cast([each.flatten(0, 1)], fused)))
            assert again.call_count == count
    fp8_norm.RMS_NORM_AND_CAST(settings, Inputs(x, None, weight))
    assert not fp8_norm._casts


@pytest.mark.parametrize("formats", [(FP8,) * 3, (FP8, DENSE, FP8)], ids=["joined", "mixed"])
@pytest.mark.parametrize("trained", [(0, 1, 2), (2,), ()], ids=str)
@pytest.mark.parametrize("used", [(0, 1, 2), (0, 2)], ids=str)
def test_layers_of_one_input(device, formats, trained, used):
    x, bias, *weights = draw(device, (2, 20, 32), (24,), (48, 32), (16, 32), (24, 32))
    weights = [weight.requires_grad_(i in trained) for i, weight in enumerate(weights)]
    found = []
    for kinds in formats, (DENSE,) * 3:
        ys = project(list(map(Projection, kinds, weights, (None, None, bias))), BF16, x)
        leaves = [x, bias, *(weights[i] for i in trained if i in used)]
        torch.manual_seed(1)
        dys = [torch.randn_like(ys[i]) for i in used]
        found.append([*ys, *torch.autograd.grad([ys[i] for i in used], leaves, dys)])
    assert max(map(relative_error, *found)) < THREE
    same_bits(found[0][0], project([Projection(FP8, weights[0])], BF16, x)[0])


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize(("rank", "dropout"), [(8, 0.0), (8, 0.3), (80, 0.0)])
def test_adapters_stay_in_16_bits(device, dtype, rank, dropout):
    x, weight, dy = draw(device, (20, 32), (48, 32), (20, 48), dtype=dtype)
    a, b = draw(device, (rank, 32), (48, rank), dtype=torch.float32)

    def layer(format, weight):
        torch.manual_seed(1)
        adapted = Projection(format, weight, None, (Adapter(a, b, 0.25, dropout),))
        return results(lambda *_: project([adapted], dtype, x)[0], [x, a, b], dy)

    zeros = torch.zeros_like(weight)
    assert max(map(relative_error, layer(FP8, zeros), layer(DENSE, zeros))) < 5e-3
    y, dx, da, db = map(relative_error, layer(FP8, weight.detach()), layer(DENSE, weight.detach()))
    assert 5e-3 < y < TWO and 5e-3 < dx < TWO and da == db == 0


@pytest.mark.parametrize(("rank", "used"), [(8, (0, 1, 2)), (16, (0, 1)), (40, (0, 1, 2))], ids=str)
def test_the_matmul_of_dx_adds_the_adapters_term(kernel_device, rank, used):
    x, *weights = draw(kernel_device, (2, 70, 272), (48, 272), (16, 272), (32, 272))
    thin = draw(kernel_device, (rank, 272), (48, rank), (rank, 272), (32, rank), dtype=torch.float32)
    adapters = (Adapter(*thin[:2], 0.25),), (), (Adapter(*thin[2:], 2.0),)
    found = []
    code = casts(True, x)
    with mock.patch.object(code, "product", wraps=code.product) as product:
        for format in DENSE, FP8:
            layers = [
                Projection(format, w.detach(), None, each) for w, each in zip(weights, adapters, strict=True)
            ]
            ys = project(layers, BF16, x)
            torch.manual_seed(1)
            dys = [torch.randn_like(ys[i]) for i in used]
            found.append(torch.autograd.grad([ys[i] for i in used], [x, *thin[:2]], dys))
    (wanted_dx, *wanted), (dx, *got) = found
    assert relative_error(dx, wanted_dx) < TWO
    same_bits(got, wanted)
    _, _, _, _, term, add, _ = product.call_args.args
    assert add == (term is None) == (2 * rank > fp8.THIN_RANK)


@pytest.mark.parametrize("trained", [(0, 1, 2, 3), (0,), (3,), (1,)], ids=str)
@pytest.mark.parametrize("width", [48, 40])
def test_a_whole_mlp(device, trained, width):
    *inputs, dy = draw(device, (2, 20, 32), (width, 32), (width, 32), (32, width), (2, 20, 32))
    inputs = [(x.detach() / (6 if i else 1)).requires_grad_(i in trained) for i, x in enumerate(inputs)]

    def mlp(format, how, *more):
        layers = [Projection(format, weight) for weight in inputs[1:]]
        return results(lambda x, *_: how(layers, BF16, x, SWIGLU, *more), inputs, dy)

    wanted, whole, tiled = mlp(DENSE, project_mlp), mlp(FP8, project_mlp), mlp(FP8, project_in_tiles, 24)
    for got in whole, tiled:
        assert all(
            0.02 < relative_error(ours, theirs) < 0.1 for ours, theirs in zip(got, wanted, strict=True)
        )
    assert relative_error(whole[0], tiled[0]) < 5e-3


def test_a_whole_mlp_keeps_only_fp8():
    x, *weights = draw("cpu", (20, 32), (48, 32), (48, 32), (32, 48))
    layers = [Projection(FP8, weight) for weight in weights]
    saved = saved_by(lambda: project_mlp(layers, BF16, x, SWIGLU))
    assert sum(t.nbytes for t in saved if len(t) == 20) == 20 * (32 + 2 * 48 + 4 * 4)


def test_a_whole_mlp_refuses_a_second_derivative():
    x, *weights = draw("cpu", (20, 32), (48, 32), (48, 32), (32, 48))
    y = project_mlp([Projection(FP8, weight) for weight in weights], BF16, x, SWIGLU)
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(dx.square().sum() + x.sum(), x)


def test_a_card_without_fp8_gets_the_reference():
    offline = pytest.importorskip("gradbook.runtime.offline")
    x, weight = draw("cpu", (5, 32), (48, 32))
    with gb.backend("interpret"), offline.compile_for("sm80") as launches:
        assert use_triton(x)
        y = gb.fp8_linear(x, weight)
    assert not launches
    same_bits(y, gb.fp8_linear(x, weight))

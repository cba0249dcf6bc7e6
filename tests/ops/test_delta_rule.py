"""`gated_delta_rule` against its recurrence. `tests/contract` has what every op promises."""

import itertools
import math
import re

import pytest
import torch

import gradbook as gb
from gradbook.backends import implementation
from gradbook.measure.delta_rule import REGIMES, Regime, draw, errors, exact, results
from gradbook.measure.memory import measure, shapes_only
from gradbook_reference.delta_rule import Inputs, definition

BF16, F16, F64 = torch.bfloat16, torch.float16, torch.float64
USUAL = Regime(decay=0.05)


def make(device, tokens, dtype=F64, regime=USUAL, heads=(1, 2), widths=(6, 5)):
    with torch.device(device):
        return draw(regime, tokens, *heads, *widths, dtype)


def boundaries(device, *lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def ours(tensors, **options):
    return results(gb.gated_delta_rule, tensors, **options)


def assert_within(limit, tensors, **options):
    found = errors(ours(tensors, **options), exact(tensors, **options))
    assert all(error <= limit for error in found.values()), found


def test_the_definition_by_hand():
    """The second token halves the state, finds 1 under its key, and moves that halfway to 9."""
    q = torch.tensor([[1.0, 0], [1, 1]]).view(1, 2, 1, 2)
    k = torch.tensor([[1.0, 0], [0.5, 1]]).view(1, 2, 1, 2)
    v, g, beta = torch.tensor([[4, 9], [-3, math.log(0.5)], [1, 0.5]]).view(3, 1, 2, 1)
    o = definition(q, k, v[..., None], g, beta, scale=2.0)
    torch.testing.assert_close(o.flatten(), torch.tensor([2 * 4.0, 2 * ((2 + 0.5 * 4) + 4)]))


@pytest.mark.parametrize("normalize_qk", [False, True])
def test_rows_of_several_chunks_with_shared_keys(device, normalize_qk):
    rows = [make(device, 70, heads=(2, 4) if normalize_qk else (1, 1)) for _ in range(2)]
    tensors = [(0.4 * torch.cat(x)).detach().requires_grad_() for x in zip(*rows, strict=True)]
    assert_within(1e-12, tensors, scale=0.7, normalize_qk=normalize_qk)


@pytest.mark.parametrize(("dtype", "limit"), [(F64, 1e-12), (BF16, 6e-3)], ids=str)
def test_packed_rows(device, dtype, limit):
    lengths = 0, 1, 0, 0, 64, 2, 131, 3, 0
    tensors = make(device, sum(lengths), dtype, heads=(1, 1))
    assert_within(limit, tensors, cu_seqlens=boundaries(device, *lengths), normalize_qk=True)


SLOW_WIDTHS = [(128, 128), (64, 64), (128, 64), (32, 32), (80, 40), (256, 24), (500, 1)]


@pytest.mark.parametrize(
    "widths", [(96, 192), *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW_WIDTHS)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "limit"), [(BF16, 6e-3), pytest.param(F16, 3e-4, marks=pytest.mark.slow)], ids=str
)
def test_other_widths(kernel_device, widths, dtype, limit):
    assert_within(limit, make(kernel_device, 130, dtype, heads=(1, 1), widths=widths), normalize_qk=True)


@pytest.mark.parametrize("tokens", [320, pytest.param(4096, marks=pytest.mark.slow)])
@pytest.mark.parametrize("regime", REGIMES)
def test_bfloat16_where_rounding_is_magnified(kernel_device, regime, tokens):
    tensors = make(kernel_device, tokens, BF16, REGIMES[regime], heads=(1, 1), widths=(128, 64))
    assert_within(1e-2, tensors, normalize_qk=True)


@pytest.mark.parametrize("regime", REGIMES)
def test_float16_is_as_accurate_as_its_results_can_be(kernel_device, regime):
    """Rounding a result to float16 costs 2.1e-4. dg is float32."""
    tensors = make(kernel_device, 130, F16, REGIMES[regime], heads=(1, 1), widths=(128, 64))
    found = errors(ours(tensors, normalize_qk=True), exact(tensors, normalize_qk=True))
    assert found.pop("dg") <= 1e-3
    assert all(error <= 3e-4 for error in found.values()), found


def test_float16_holds_a_state_beyond_its_range(device):
    """Each token adds 60,000 to the state, and a query reads a thousandth of it."""
    tensors = make(device, 70, F16, heads=(1, 1), widths=(1, 1))
    for x, value in zip(tensors, (1e-3, 1e-2, 6e4, 0, 100, 1e-4), strict=True):
        x.detach().fill_(value)
    (o, *_), (want, *_) = ours(tensors), exact(tensors)
    assert want.max() > 1e-3 * torch.finfo(F16).max
    torch.testing.assert_close(o, want.to(F16))


def test_dg_keeps_its_digits_when_almost_everything_is_forgotten(device):
    """dg is then a millionth of the other gradients, and a difference of their sums would be all noise."""
    tensors = make(device, 130, BF16, heads=(1, 1))
    tensors[3].detach().sub_(14)
    assert_within(1e-2, tensors, normalize_qk=True)


@pytest.mark.parametrize("g", [-math.inf, -1e9])
def test_a_decay_of_zero_and_steps_of_zero_and_two(device, g):
    tensors = make(device, 70, torch.float32, heads=(1, 1))
    tensors[3].detach()[0, [0, 9, 64]] = g
    tensors[4].detach()[0, ::5] = 0
    tensors[4].detach()[0, 1::5] = 2
    assert_within(2e-5, tensors, normalize_qk=True)


def test_a_key_of_zeros(device):
    tensors = make(device, 5, heads=(1, 1))
    tensors[0].detach()[0, 1] = tensors[1].detach()[0, 2] = 0
    assert_within(1e-12, tensors, normalize_qk=True)


@pytest.mark.parametrize("junk", [math.nan, math.inf])
def test_nothing_crosses_a_boundary(device, junk):
    tensors = make(device, 142, BF16, heads=(1, 1))
    options = {"cu_seqlens": boundaries(device, 70, 0, 67, 5), "normalize_qk": True}
    clean = ours(tensors, **options)
    for x in tensors:
        x.detach()[0, 70:137] = junk
    for got, want in zip(ours(tensors, **options), clean, strict=True):
        assert not got[0, 70:137].isfinite().any()
        assert torch.equal(got[0, :70], want[0, :70])
        assert torch.equal(got[0, 137:], want[0, 137:])


def test_slices_of_one_tensor_give_the_same_bits(device):
    q, k, v, *rest = tensors = make(device, 70, BF16)
    joined = torch.cat([x.flatten(2) for x in (q, k, v)], 2)
    slices = [x.view(like.shape) for x, like in zip(joined.split([6, 6, 10], 2), (q, k, v), strict=True)]
    got = ours([*slices, *rest], normalize_qk=True)
    assert all(map(torch.equal, got, ours(tensors, normalize_qk=True)))


def test_a_forward_that_keeps_its_solve_has_the_same_bits(kernel_device):
    """A checkpoint runs one of each. This score lies halfway between two bfloat16 numbers."""
    rule = implementation(True).delta_rule
    q, k, v = (torch.tensor([[[x]]], dtype=BF16, device=kernel_device) for x in ([1, 2**-8], [1, 1], [1]))
    x = Inputs(q, k, v, torch.zeros_like(v[0]), torch.ones_like(v[0]))
    o = rule.forward(x, 1.0, False, None).item()
    assert o in (1, 1 + 2**-7)
    assert rule.forward(x, 1.0, False, []).item() == o


def launched(run):
    """The grid of each launch, on an H100."""
    offline = pytest.importorskip("gradbook.runtime.offline")
    from gradbook.runtime.launch import redirect

    grids = []
    with redirect(offline.TARGETS["sm90"].card, lambda kernel, grid, *args, **kwargs: grids.append(grid)):
        run()
    return grids


def test_empty_sequences_cost_no_program_and_no_memory_and_only_the_inputs_are_kept():
    pytest.importorskip("triton")
    costs = []
    with gb.backend("interpret"), shapes_only():
        tensors = make("cpu", 8192, BF16, heads=(16, 32), widths=(128, 128))
        for sequences in (2, 4096):
            cu_seqlens = torch.empty(sequences + 1, dtype=torch.int32)
            memory = measure(gb.gated_delta_rule, *tensors[:5], cu_seqlens=cu_seqlens)
            costs.append((memory.peak, launched(lambda cu=cu_seqlens: ours(tensors, cu_seqlens=cu))))
    assert costs[0][1]
    assert costs[0] == costs[1]
    saved = []
    tensors = make("cpu", 3)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x):
        gb.gated_delta_rule(*tensors[:5])
    assert [x.data_ptr() for x in saved] == [x.data_ptr() for x in tensors[:5]]


TUNED = [(128, 128), (96, 192), (64, 64)]


def compiled_for_hopper(widths, dtype=BF16):
    """Each launch, with its `Strip` if it has one."""
    offline = pytest.importorskip("gradbook.runtime.offline")
    from gradbook.fused.delta_rule_plan import Heads, plan_for

    with offline.compile_for("sm90") as launches, gb.backend("interpret"), shapes_only():
        ours(make("cpu", 1024, dtype, heads=(16, 32), widths=widths), normalize_qk=True)
    plan = plan_for(offline.TARGETS["sm90"].card, dtype, Heads(32, 16, *widths), True)
    return [(x, getattr(plan, x.name.removesuffix("_kernel"), None)) for x in launches]


@pytest.mark.slow
@pytest.mark.parametrize("widths", TUNED, ids=str)
def test_no_tile_is_fetched_over_one_that_a_matmul_still_reads(widths):
    """Hopper's matmuls read shared memory while the loop goes on, so such a tile needs a buffer more.

    Triton 3.6 leaves that buffer out if the tile is also read into registers.
    """
    for compiled, strip in compiled_for_hopper(widths):
        if strip is None or compiled.name == "reverse_scan_kernel":  # that one waits for its matmul with do
            continue
        code = compiled.kernel.asm["ttgir"]
        layouts = "|".join(re.findall(r"(#shared\d*) = #ttg.nvmma_shared", code))
        buffers = re.findall(rf"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xbf16, (?:{layouts}),", code)
        assert set(buffers) == {str(strip.STAGES)}, compiled.name


def fetched_too_early(sass):
    """The registers that are copied to a uniform register before any instruction has written them."""
    written, early = set(), []
    for name, first in re.findall(r"\*/\s+(?:@!?U?P\d )?([\w.]+) [^;]*?\bR(\d+)", sass):
        if name.startswith("R2UR"):
            early += [int(first)] if int(first) not in written else []
        else:
            count = 4 if ".128" in name else 2 if re.search(r"\.64|WIDE|CS2R", name) else 1
            written.update(range(int(first), int(first) + count))
    return early


@pytest.mark.slow
@pytest.mark.parametrize("widths", TUNED, ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_no_matmul_gets_its_address_from_an_unwritten_register(widths, dtype):
    """ptxas 12.8 can fetch a matmul's descriptor from a register before it has put it there."""
    assert fetched_too_early("/*23f0*/ R2UR UR12, R202 ; /*2a60*/ IMAD.U32 R202, RZ, RZ, UR50 ;") == [202]
    for compiled, _ in compiled_for_hopper(widths, dtype):
        assert fetched_too_early(compiled.cuobjdump("-sass")) == [], compiled.name


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "widths"), [((16, 32), (128, 128)), ((30, 30), (96, 192))], ids=["qwen", "olmo"]
)
@pytest.mark.parametrize(("dtype", "limit"), [(BF16, 1e-2), (F16, 1e-3)], ids=str)
def test_the_binaries_that_a_model_runs(heads, widths, dtype, limit):
    """The compiler's faults depend on the constants, so these are a model's: its heads, and its slices."""
    for regime, lengths in itertools.product(REGIMES.values(), [(1500,), (700, 0, 1, 799)]):
        tensors = make("cuda", 1500, dtype, regime, heads, widths)
        flat = [x.flatten(2) for x in tensors[:3]]
        slices = torch.cat(flat, 2).split([x.shape[2] for x in flat], 2)
        tensors[:3] = [x.view(like.shape) for x, like in zip(slices, tensors, strict=False)]
        options = {"cu_seqlens": boundaries("cuda", *lengths), "normalize_qk": True}
        got = ours(tensors, **options)
        assert all(map(torch.equal, got, ours(tensors, **options)))
        with gb.backend("reference"):
            found = errors(got, ours([x.detach().double().requires_grad_() for x in tensors], **options))
        assert all(error <= limit for error in found.values()), (regime, lengths, found)


@pytest.mark.gpu
def test_a_graph_replays_with_other_boundaries():
    tensors = make("cuda", 700, BF16, heads=(16, 32), widths=(128, 128))
    options = {"cu_seqlens": boundaries("cuda", 700, 0, 0, 0), "normalize_qk": True}
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ours(tensors, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        got = ours(tensors, **options)
    options["cu_seqlens"].copy_(boundaries("cuda", 1, 300, 0, 399))
    graph.replay()
    assert all(map(torch.equal, got, ours(tensors, **options)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(1, 3, 4)}, ValueError, r"q has shape \(1, 3, 4\)"),
        ({"k": torch.ones(1, 3, 1, 4)}, ValueError, "k has shape .* the shape of q"),
        ({"k": torch.ones(1, 3, 2, 4).double()}, TypeError, "k has dtype torch.float64"),
        ({"v": torch.ones(1, 3, 3, 5)}, ValueError, "multiple of the 2 heads of q"),
        ({"g": torch.ones(1, 3, 2)}, ValueError, r"g has shape \(1, 3, 2\), but must have shape \(1, 3, 4\)"),
        ({"beta": 0.5}, TypeError, "beta is of type float"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"normalize_qk": 1}, TypeError, "must be True or False"),
        ({"cu_seqlens": torch.tensor([0, 3])}, TypeError, "must be int32"),
        ({"cu_seqlens": torch.tensor([0, 2]).int()}, ValueError, "end at the number of tokens, 3"),
    ],
)
def test_bad_input_is_named(change, error, message):
    good = dict(
        zip(
            ("q", "k", "v", "g", "beta"),
            make("cpu", 3, torch.float32, heads=(2, 4), widths=(4, 5)),
            strict=False,
        )
    )
    with pytest.raises(error, match=message):
        gb.gated_delta_rule(**good | change)


def test_keys_wider_than_the_kernels_hold(kernel_device):
    with pytest.raises(ValueError, match="take at most 512; use backend 'reference'"):
        ours(make(kernel_device, 1, widths=(513, 1)))

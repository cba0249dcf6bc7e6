import itertools
import math
import re
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import gradbook as gb
from gradbook.measure import attention as baselines
from gradbook.measure.accuracy import relative_error
from gradbook.measure.memory import measure, shapes_only
from gradbook_reference import attention as reference
from gradbook_reference.attention import definition

EXACT = {"rtol": 1e-11, "atol": 1e-11}


def draw(device, seq, heads=2, key_heads=1, dim=8, v_dim=None, batch=1, dtype=torch.float64):
    """q, k, v and sinks."""
    shapes = [(heads, dim), (key_heads, dim), (key_heads, v_dim or dim)]
    tensors = [*(torch.randn(batch, seq, *shape) for shape in shapes), torch.randn(heads)]
    return [x.to(device, dtype).requires_grad_() for x in tensors]


def boundaries(device, *lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def results(attention, q, k, v, sinks=None, upstream=None, **options):
    """The output, then the gradients."""
    out = attention(q, k, v, sinks=sinks, **options)
    if upstream is None:
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, [x for x in (q, k, v, sinks) if x is not None], upstream)]


def check(tensors, **options):
    assert_close(
        results(gb.attention, *tensors, **options), results(definition, *tensors, **options), **EXACT
    )


def check_rounded(tensors, **options):
    """No further from float64 than eager is, or than the dtype's own precision."""
    truth = results(definition, *(x.detach().double().requires_grad_() for x in tensors), **options)
    ours, eager = results(gb.attention, *tensors, **options), results(baselines.eager, *tensors, **options)
    floor = max(torch.finfo(tensors[0].dtype).eps / 2, 2e-6)
    for x, theirs, true in zip(ours[:4], eager, truth, strict=False):
        assert x.dtype == tensors[0].dtype
        assert relative_error(x, true) <= max(floor, relative_error(theirs, true))


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a few dozen tokens make full tiles, cut tiles and empty ones."""
    monkeypatch.setattr(reference, "BLOCK", 8)
    if gb.backends.HAS_TRITON:
        from gradbook.fused import attention_settings as tiles

        small = dict.fromkeys(("out", "dq", "dk and dv"), tiles.Tiles(32, 16, 4, 1))
        monkeypatch.setitem(tiles.HOPPER, 64, small)


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 3), (False, None), (False, 3)])
def test_the_definition_is_pytorchs_attention(causal, window):
    q, k, v, _ = draw("cpu", 9, heads=4, key_heads=2, v_dim=5, batch=2)
    mask = torch.ones(9, 9, dtype=torch.bool)
    mask = mask.tril() if causal else mask
    mask = mask.triu(1 - window).tril(window - 1) if window else mask
    want = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, enable_gqa=True)
    assert_close(definition(q, k, v, causal=causal, window=window), want.transpose(1, 2))


def test_a_sink_is_one_more_score_with_no_value_scale_or_cap(device):
    q = torch.zeros(1, 2, 1, 4, device=device)
    out = gb.attention(q, q, q + 12, sinks=torch.tensor([math.log(2)], device=device), scale=7.0, softcap=0.1)
    assert_close(out[0, :, 0, 0].cpu(), torch.tensor([12 / 3, 24 / 4]))


@settings(max_examples=20)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 15, 16, 33, 50]), min_size=1, max_size=3).filter(sum),
    heads=st.sampled_from([(1, 1), (2, 1), (2, 2)]),
    causal=st.booleans(),
    window=st.sampled_from([None, 1, 16, 17, 47, 48]),
    softcap=st.sampled_from([None, 1.5]),
    has_sinks=st.booleans(),
)
def test_packed_rows_with_any_options(
    device, small_tiles, lengths, heads, causal, window, softcap, has_sinks
):
    tensors = draw(device, sum(lengths), *heads, v_dim=3)[: 3 + has_sinks]
    check(tensors, cu_seqlens=boundaries(device, *lengths), causal=causal, window=window, softcap=softcap)


@pytest.mark.parametrize(("causal", "window"), [(True, None), (False, 40)])
def test_batched_rows(device, small_tiles, causal, window):
    check(draw(device, 70, batch=2), causal=causal, window=window)


@pytest.mark.parametrize("seq", [9, 300], ids=["shared among programs", "summed in one"])
def test_each_key_serves_consecutive_heads(device, seq):
    check(draw(device, seq, heads=4, key_heads=2), window=5)


@pytest.mark.parametrize(("dim", "v_dim"), [(1, 1), (80, 80), (192, 128), (24, 300), (512, 512)])
def test_widths(device, dim, v_dim):
    check(draw(device, 19, dim=dim, v_dim=v_dim))


@pytest.mark.parametrize(("dim", "v_dim"), [(70, 9), (9, 70)])
def test_heads_that_are_read_in_chunks(kernel_device, monkeypatch, dim, v_dim):
    from gradbook.fused import attention_settings as tiles

    monkeypatch.setitem(tiles.HOPPER, 128, tiles.NO_TENSOR_CORES)
    check(draw(kernel_device, 19, dim=dim, v_dim=v_dim), softcap=2.0)


@pytest.mark.parametrize("scale", [0.0, -0.3, 40.0])
def test_any_scale(device, scale):
    check(draw(device, 9), scale=scale)


def test_sinks_that_are_far_from_the_scores(device):
    *tensors, _ = draw(device, 9, heads=3)
    sinks = torch.tensor([-math.inf, -1e4, 1e4], dtype=torch.float64, device=device, requires_grad=True)
    check([*tensors, sinks])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_it_rounds_no_worse_than_eager(device, dtype):
    check_rounded(draw(device, 150, dim=32, dtype=dtype))


def test_slices_of_one_projection_and_heads_before_tokens(device):
    packed = torch.randn(2, 9, 4, 8, dtype=torch.float64, device=device, requires_grad=True)
    check(packed.split([2, 1, 1], dim=2))
    check([x.transpose(1, 2).contiguous().transpose(1, 2) for x in draw(device, 9, 4, 2, batch=2)[:3]])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_not_even_nan_crosses_a_boundary(device, name, poison, causal):
    options = {"cu_seqlens": boundaries(device, 5, 6, 7), "causal": causal}
    q, k, v, _ = draw(device, 18, heads=1, dtype=torch.bfloat16)
    dout = torch.randn_like(q)
    clean = results(gb.attention, q, k, v, upstream=dout, **options)
    {"q": q, "k": k, "v": v, "dout": dout}[name].detach()[:, 5:11] = poison
    spoiled = results(gb.attention, q, k, v, upstream=dout, **options)
    for ours, want in zip(spoiled, clean, strict=True):
        assert torch.equal(ours[:, :5], want[:, :5])
        assert torch.equal(ours[:, 11:], want[:, 11:])
    assert not spoiled[1][:, 5:11].isfinite().any()  # and it is not hidden from its own sequence


def test_hundreds_of_empty_sequences_and_a_wrong_hint(device):
    cu_seqlens = boundaries(device, 4, *[0] * 260, 5, 0)
    tensors = draw(device, 9, heads=1)[:3]
    with torch.no_grad():
        assert_close(
            gb.attention(*tensors, cu_seqlens=cu_seqlens, max_seqlen=1),
            definition(*tensors, cu_seqlens=cu_seqlens),
        )


def test_the_host_never_reads_the_boundaries(device):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func is not torch.ops.aten._local_scalar_dense.default
            return func(*args, **(kwargs or {}))

    tensors, cu_seqlens = draw(device, 9), boundaries(device, 4, 5)
    with Spy():
        results(gb.attention, *tensors, cu_seqlens=cu_seqlens)


def test_boundaries_that_have_no_values():
    out = gb.attention(*draw("meta", 9)[:3], cu_seqlens=boundaries("meta", 4, 5))
    assert out.shape == (1, 9, 2, 8)


def test_tiles_that_the_mask_empties_are_never_loaded(small_tiles):
    interpreter = pytest.importorskip("gradbook.runtime.interpreter")
    q, k, v, _ = draw("cpu", 128, heads=1)

    def keys_read(**options):
        """In forward and in backward, which reads each key once more for its own gradient."""
        read = []
        ours = range(k.data_ptr(), k.data_ptr() + k.nbytes)

        def note(access):
            if access.addresses.size and int(access.addresses[0]) in ours:
                read.append(access.addresses.size // k.shape[3])

        with gb.backend("interpret"), interpreter.watch(note):
            results(gb.attention, q, k, v, **options)
        return (sum(read) - 128) // 2

    assert keys_read() == 32 + 64 + 96 + 128
    assert keys_read(window=9) == 32 + 3 * 48  # 40 keys take three steps
    assert keys_read(cu_seqlens=boundaries("cpu", 64, 64)) == 2 * (32 + 64)


def test_the_reference_skips_them_too_unless_its_ops_are_recorded(small_tiles, monkeypatch):
    tensors, cu_seqlens = draw("cpu", 32), boundaries("cpu", 16, 16)
    monkeypatch.setattr(reference, "visible", spy := Mock(wraps=reference.visible))
    skipping = results(gb.attention, *tensors, cu_seqlens=cu_seqlens)
    assert spy.call_count == 2 * (3 + 3)
    with FlopCounterMode(display=False):
        recorded = results(gb.attention, *tensors, cu_seqlens=cu_seqlens)
    assert spy.call_count == 2 * (3 + 3) + 2 * 10
    assert_close(skipping, recorded, rtol=0, atol=0)


def test_it_saves_its_inputs_the_output_and_a_number_for_each_row(device):
    q, k, v, _ = draw(device, 9, dtype=torch.bfloat16)
    out = gb.attention(q, k, v)
    *same, lse = [x for x in out.grad_fn.saved_tensors if x is not None]
    assert [x.data_ptr() for x in same] == [x.data_ptr() for x in (q, k, v, out)]
    assert (lse.shape, lse.dtype) == ((1, 2, 9), torch.float32)


def test_the_reference_holds_no_matrix_of_scores():
    def peak(seq):
        with shapes_only():
            return measure(gb.attention, *draw("cpu", seq, heads=1, dtype=torch.float32)[:3]).peak

    assert peak(1024) < 1.2 * peak(512)


@pytest.mark.parametrize("backend", ["reference", "interpret"])
@pytest.mark.parametrize("values", [[1, 9], [0, 8], [0, 10], [0, 6, 3, 9], [0, -1, 9], [0]])
def test_bad_boundaries_are_refused(backend, values):
    if backend == "interpret":
        pytest.importorskip("triton")
    with gb.backend(backend), pytest.raises(ValueError, match="must start at 0, never fall, and end at"):
        gb.attention(*draw("cpu", 9)[:3], cu_seqlens=torch.tensor(values, dtype=torch.int32))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(9, 4, 8)}, ValueError, r"must have shape \[batch, seq, heads, dim\]"),
        ({"q": torch.zeros(1, 9, 3, 8)}, ValueError, "q has 3 heads and k has 2"),
        ({"q": torch.zeros(1, 9, 4, 513)}, ValueError, "from 1 to 512"),
        ({"k": torch.zeros(1, 8, 2, 8)}, ValueError, "k has shape"),
        ({"v": torch.zeros(1, 9, 1, 8)}, ValueError, "v has shape"),
        ({"v": torch.zeros(1, 9, 2, 8).half()}, TypeError, "must have the dtype of q"),
        ({"sinks": torch.zeros(2)}, ValueError, "a score for each head of q"),
        ({"window": 0}, ValueError, "at least 1"),
        ({"window": (4, 0)}, TypeError, "must be an int"),
        ({"softcap": 0.0}, ValueError, "above 0"),
        ({"scale": math.nan}, ValueError, "finite"),
        ({"causal": "no"}, TypeError, "True or False"),
        ({"cu_seqlens": [0, 9]}, TypeError, "must be a torch.Tensor"),
        ({"cu_seqlens": torch.tensor([0, 9])}, TypeError, "must be int32"),
        ({"cu_seqlens": torch.tensor([[0, 9]]).int()}, ValueError, r"\[sequences \+ 1\]"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"q": torch.zeros(1, 9, 4, 8), "k": torch.zeros(1, 9, 2, 8), "v": torch.zeros(1, 9, 2, 8)}
    with pytest.raises(error, match=message):
        gb.attention(**arguments | change)


def test_packed_rows_have_a_batch_of_1():
    with pytest.raises(ValueError, match="the batch must be 1"):
        gb.attention(*draw("cpu", 9, batch=2)[:3], cu_seqlens=boundaries("cpu", 9))


def compile_for(arch, dtype, dim, v_dim):
    offline = pytest.importorskip("gradbook.runtime.offline")
    with offline.compile_for(arch) as launches, gb.backend("interpret"), shapes_only():
        q, k, v, sinks = draw("cpu", 1024, 8, 2, dim, v_dim, dtype=dtype)
        out = gb.attention(q, k, v, sinks=sinks, cu_seqlens=torch.empty(5, dtype=torch.int32))
        torch.autograd.grad(out, (q, k, v), torch.empty_like(out))
    assert len(launches) >= 3
    for compiled in launches:
        assert compiled.kernel.metadata.shared <= offline.TARGETS[arch].shared_bytes, compiled.name
    return launches


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "gfx942"])
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"),
    [
        *((torch.float16, *dims) for dims in [(64, 64), (96, 96), (192, 128), (256, 256), (512, 512)]),
        (torch.float32, 512, 512),
        (torch.float64, 512, 512),
    ],
    ids=str,
)
def test_every_width_fits_on_every_card(arch, dtype, dim, v_dim):
    compile_for(arch, dtype, dim, v_dim)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_an_h100_overlaps_its_products(dim):
    """Where ptxas cannot prove that it may, it silently waits after each one."""
    for compiled in compile_for("sm90", torch.bfloat16, dim, dim):
        code = compiled.cuobjdump("-sass")
        assert code.count("WARPGROUP.DEPBAR") <= code.count("HGMMA") / 2, compiled.name


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "bits"), [(72, 128), (100, 64)])
def test_heads_that_are_no_multiple_of_16_get_wide_loads(dim, bits):
    for compiled in compile_for("sm90", torch.bfloat16, dim, dim)[-3:]:
        assert re.search(rf"LDGSTS\S*\.{bits}\b", compiled.cuobjdump("-sass")), compiled.name


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "v_dim"), [(40, 40), (64, 64), (100, 100), (128, 128), (192, 128), (256, 256), (512, 512)]
)
def test_the_tuned_tiles_on_a_gpu(dim, v_dim):
    tensors = draw("cuda", 1500, 4, 2, dim, v_dim, dtype=torch.bfloat16)
    check_rounded(tensors, cu_seqlens=boundaries("cuda", 700, 0, 1, 799), window=300, softcap=20.0)
    check_rounded(draw("cuda", 700, 4, 2, dim, v_dim, batch=2, dtype=torch.bfloat16)[:3])


@pytest.mark.gpu
def test_a_graph_replays_with_new_boundaries():
    tensors = draw("cuda", 900, 4, 2, 64, dtype=torch.bfloat16)
    cu_seqlens, upstream = boundaries("cuda", 300, 300, 300), torch.randn_like(tensors[0])

    def step():
        return results(gb.attention, *tensors, upstream=upstream, cu_seqlens=cu_seqlens, max_seqlen=300)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    cu_seqlens.copy_(boundaries("cuda", 1, 899, 0))
    graph.replay()
    assert_close(replayed, step(), rtol=0, atol=0)

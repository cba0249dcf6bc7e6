"""With a GPU, the lab runs kernels on it and times it. Without one, the interpreter plays its part here."""

import pytest
import torch

import gradbook as gb
from gradbook import lab
from gradbook.lab import gpu, own_card
from gradbook.measure import ladder, profiles
from gradbook.measure.results import Results, Row, Run, recorded
from gradbook.measure.workloads import step

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from gradbook.runtime.interpreter import interpret  # noqa: E402

TINY = list(ladder.workloads(tiny=True))


@pytest.fixture
def card(monkeypatch):
    """The launches that reach the GPU, real or not."""
    launches, real = [], torch.cuda.is_available()
    run = gpu._compiled if real else interpret
    monkeypatch.setattr(
        gpu, "_compiled", lambda *args, **kwargs: launches.append(args) or run(*args, **kwargs)
    )
    if not real:
        monkeypatch.setattr(gpu, "DEVICE", "cpu")
        monkeypatch.setattr(gpu, "present", gpu._allowed.get)
        for name, value in {"get_device_name": "GPU", "is_bf16_supported": True}.items():
            monkeypatch.setattr(torch.cuda, name, lambda value=value, **_: value)
        for name in ("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
            monkeypatch.setattr(torch.cuda, name, lambda: 0)
    own_card._measure.cache_clear()
    yield launches
    own_card._measure.cache_clear()


@pytest.fixture
def old_card(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    return card


@triton.jit
def add_to(X, Y, n, stride):
    i = tl.arange(0, 8)
    x, y = tl.load(X + i * stride, i < n).to(tl.float32), tl.load(Y + i * stride, i < n).to(tl.float32)
    tl.store(Y + i * stride, x + y, i < n)


@lab.Exercise
def check_add(n):
    x, y = torch.ones(5), torch.ones(5)
    lab.run_kernel(add_to, (1,), x, y, n, 1)
    lab.expect_close("y", y, 2 * x)


def test_a_kernel_runs_once_from_the_same_inputs_on_views_of_one_storage(card):
    both = torch.arange(10.0).view(5, 2)
    with lab.trace() as traced:
        lab.run_kernel(add_to, (1,), both[:, 0], both[:, 1], 5, 2)
    assert both[:, 1].tolist() == [1, 5, 9, 13, 17] and len(card) == 1
    assert traced.total == 3 * 5 * 4


def test_a_verdict_rests_on_the_gpus_result(card, monkeypatch):
    assert f"passed on your {gpu.name()}" in check_add(5).html
    monkeypatch.setattr(gpu, "_compiled", lambda *args, **kwargs: None)
    assert check_add.fault(5).startswith(f"On your {gpu.name()}: `y` is 0.5 times")
    with pytest.raises(AssertionError, match="on your"):
        lab.gradcheck(gb.swiglu, torch.randn(1, 2, requires_grad=True))


def test_a_kernel_with_a_bad_address_never_reaches_the_gpu(card):
    assert "outside `X`" in check_add.fault(8)
    with pytest.raises(AssertionError, match="outside `X`"):
        lab.run_kernel(add_to, (1,), torch.ones(5), torch.ones(5), 8, 1)
    assert card == []


def test_gradcheck_and_rounding_errors_use_the_gpu(card):
    gate, up = (torch.randn(2, 16, requires_grad=True) for _ in range(2))
    shown = lab.rounding_errors(gb.swiglu, lambda g, u: g * g.sigmoid() * u, gate, up)
    assert "kernel on your GPU" in shown.text and len(card) == 2
    lab.gradcheck(gb.swiglu, gate, up, fast=True)
    assert len(card) > 2


def test_a_card_without_bfloat16_leaves_it_to_the_interpreter(old_card):
    for dtype in (torch.bfloat16, torch.float16):
        x, y = torch.ones(2, 5, dtype=dtype)
        lab.run_kernel(add_to, (1,), x, y, 5, 1)
        assert y.tolist() == [2] * 5
    assert [launch[2].dtype for launch in old_card] == [torch.float16]


def test_a_plot_times_the_card_in_a_dtype_that_it_has(old_card, monkeypatch):
    dtypes = []
    work = TINY[0]._replace(
        shape="16384x4096",
        make=lambda dtype: dtypes.append(dtype) or TINY[0].make(dtype),
        candidates={"gradbook": gb.rms_norm},
    )
    monkeypatch.setattr(own_card, "_workloads", lambda *_: [work._replace(case="rms_norm")])
    picture = lab.plot_copy_rate("rms_norm", shape="16384x4096").svg
    assert "H100" in picture and f"your {gpu.name()}, in fp16" in picture and "gradbook, your GPU" in picture
    assert dtypes == [torch.float16]
    assert "your" not in lab.plot_copy_rate("rms_norm", results=recorded()).svg


def test_a_candidate_that_does_not_fit_is_named(card, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    work = TINY[0]._replace(candidates={"eager": too_large, "gradbook": gb.rms_norm})
    monkeypatch.setattr(own_card, "_workloads", lambda *_: [work])
    rows = Results((Run("ladder", "", {}, "", "", ""),), (Row("ladder", work.case, work.shape, "eager"),))
    failed, timed = own_card.rows_in(own_card.beside(rows))
    assert "does not fit" in failed.failure and timed.ms > 0


def test_every_recorded_layer_and_experiment_can_be_timed_again():
    for row in recorded():
        if row.suite in ("layers", "rows", "ladder") or (row.suite, row.case) == ("head", "default"):
            assert (row.case, row.shape) in [work[:2] for work in own_card._workloads(row.suite, row.shape)]


@pytest.mark.gpu
@pytest.mark.slow
def test_an_old_card_at_full_size(old_card):
    assert "gradbook, your GPU" in lab.plot_head("8192x896x151936").svg
    assert "eager, your GPU" in lab.benchmark_table("layers", "rms_norm", "tiny_rms_norm").text

    def make_inputs(shape):
        return [torch.randn(shape, requires_grad=True) for _ in range(2)]

    shown = lab.check_op(gb.swiglu, lambda gate, up: gate * gate.sigmoid() * up, make_inputs)
    assert "in fp16" in shown.html and "of the copy rate" in shown.html


@pytest.mark.parametrize("rung", ladder.RUNGS)
def test_each_rung_is_rms_norm(rung, kernel_device):
    with kernel_device:
        inputs = ladder.norm_inputs((7, 37), torch.float32)
    for got, want in zip(step(ladder.RUNGS[rung], *inputs), step(TINY[0].eager, *inputs), strict=True):
        torch.testing.assert_close(got, want)


def test_a_trace_is_cut_to_its_last_call_and_can_be_saved(tmp_path):
    def event(cat, name, ts, dur, **args):
        return {"cat": cat, "name": name, "ts": ts, "dur": dur, "args": args}

    raw = [{"ph": "M", "name": "process_name"}]
    for start in (100, 200):
        raw += [
            event("user_annotation", "the call", start, 50),
            event("cpu_op", "outer", start + 1, 20),
            event("cpu_op", "inner", start + 2, 5),
            event("cuda_driver", "cuLaunchKernel", start + 3, 1, correlation=start),
            event("cuda_runtime", "cudaDeviceSynchronize", start + 60, 1, correlation=start + 1),
            event("kernel", "k", start + 9, 30, correlation=start, stream=7),
        ]
    timeline = profiles.Timeline("a card", profiles.last_call(raw))
    assert [op.name for op in timeline.host] == ["outer"] and len(timeline.events) == 4
    assert timeline.kernels == [("kernel", "k", 9, 30, {"correlation": 200})]
    assert timeline.launch_of(timeline.kernels[0]).start == 3
    timeline.save(tmp_path / "trace.json")
    assert profiles.load(tmp_path / "trace.json") == timeline

from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.compiler import make_backend  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402

import gradbook as gb  # noqa: E402
from gradbook.runtime.offline import TARGETS  # noqa: E402
from gradbook.runtime.relaunch import relaunch  # noqa: E402


def scale(X, n, factor, BLOCK: triton.language.constexpr):
    pass


class Recorder:
    """A kernel with Triton's real binder, which notes each launch and the way that it came."""

    pre_run_hooks = ()

    def __init__(self):
        kernel = JITFunction(scale)
        backend = make_backend(TARGETS["sm90"].triton)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        self.device_caches = {0: (None, None, None, None, bind)}
        self.launches = []

    def __getitem__(self, grid):
        def long_way(*args, **kwargs):
            self.launches.append("long")
            return SimpleNamespace(function="f", packed_metadata="m", run=lambda *a: self.launches.append(a))

        return long_way


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: "stream", raising=False)
    return Recorder()


def test_second_launch_goes_the_short_way(kernel):
    x, y = torch.ones(32), torch.ones(64)
    relaunch(kernel, (2,), 0, x, 32, 0.5, BLOCK=16, num_warps=4)
    relaunch(kernel, (4, 3), 0, y, 64, 2.0, BLOCK=16, num_warps=4)
    assert kernel.launches == ["long", (4, 3, 1, "stream", "f", "m", None, None, None, y, 64, 2.0, 16)]


def test_each_new_kind_of_launch_goes_the_long_way(kernel):
    x = torch.ones(32)
    kinds = [
        (x, 32, 16, 4),
        (x[1:], 32, 16, 4),
        (x.half(), 32, 16, 4),
        ((x, 1), 32, 16, 4),
        ((x, 2), 32, 16, 4),
    ]
    kinds += [(x, 31, 16, 4), (x, 1, 16, 4), (x, 2**31, 16, 4), (x, 32, 8, 4), (x, 32, 16, 8)]
    for tensor, n, block, warps in kinds:
        relaunch(kernel, (1,), 0, tensor, n, 0.5, block, num_warps=warps)
    assert kernel.launches == ["long"] * len(kinds)


def test_a_profiler_sees_every_launch(kernel, monkeypatch):
    relaunch(kernel, (1,), 0, torch.ones(1), 1, 0.5, 16)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [print])
    relaunch(kernel, (1,), 0, torch.ones(1), 1, 0.5, 16)
    assert kernel.launches == ["long", "long"]


@pytest.mark.gpu
def test_short_way_uses_the_current_stream():
    x = torch.zeros(4, 64, device="cuda")
    expected = gb.swiglu(x + 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        got = gb.swiglu(x.add_(1))
    torch.cuda.synchronize()
    assert torch.equal(got, expected)

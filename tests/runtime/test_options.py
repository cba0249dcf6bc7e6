"""Triton's default for fusing a multiplication with an addition reaches no kernel, on any way to a launch."""

from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

from gradbook.lab import gpu  # noqa: E402
from gradbook.runtime import launch, offline  # noqa: E402
from gradbook.runtime.relaunch import relaunch  # noqa: E402

CHOICES = pytest.mark.parametrize(("options", "fuses"), [({}, True), ({"enable_fp_fusion": False}, False)])


@triton.jit
def multiply_add(X):
    tl.store(X, tl.load(X) * tl.load(X + 1) + tl.load(X + 2))


@CHOICES
@pytest.mark.parametrize("default", ["0", "1"])
def test_an_offline_build(default, options, fuses, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", default)
    x = torch.ones(3)
    with offline.compile_for("sm90") as launches:
        launch.launch(multiply_add, (1,), x)(x, **options)
    assert ("FFMA" in launches[0].cuobjdump("-sass")) == fuses


class Recorder:
    """A kernel that notes the options of each `kernel[grid](...)`."""

    def __init__(self, pre_run_hooks):
        self.pre_run_hooks = pre_run_hooks
        self.device_caches = defaultdict(lambda: [lambda **options: ({}, [], options)] * 5)
        self.options = []

    def __getitem__(self, grid):
        return lambda **options: self.options.append(options)


@CHOICES
@pytest.mark.parametrize(
    ("way", "hooks"),
    [
        (lambda kernel, options: relaunch(kernel, (1,), 0, **options), []),
        (lambda kernel, options: relaunch(kernel, (1,), 0, **options), [print]),
        (lambda kernel, options: launch._on_device("cuda", kernel[1,], **options), []),
        (lambda kernel, options: gpu._compiled(kernel, (1,), **options), []),
    ],
    ids=["first", "watched", "public", "lesson"],
)
def test_a_launch(way, hooks, options, fuses, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    kernel = Recorder(hooks)
    way(kernel, options)
    assert kernel.options == [{"enable_fp_fusion": fuses}]


@pytest.mark.gpu
@CHOICES
def test_on_a_gpu_a_fused_sum_rounds_once(options, fuses, monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    x = torch.tensor([1 + 2**-13, 1 - 2**-13, -1], device="cuda")
    launch.launch(multiply_add, (1,), x)(x, **options)
    assert x[0].item() == (-(2**-26) if fuses else 0)

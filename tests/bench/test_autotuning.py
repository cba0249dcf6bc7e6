import pytest
import torch

from gradbook.bench import autotuning

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def ones_kernel(y, BLOCK: tl.constexpr):
    tl.store(y + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)


@pytest.mark.gpu
def test_a_choice_made_on_a_shared_gpu_is_not_kept():
    slow, fast = triton.Config({"BLOCK": 1}), triton.Config({"BLOCK": 1024})
    tuner = triton.autotune([slow, fast], key=[], cache_results=True)(ones_kernel)
    y = torch.zeros(2**22, device="cuda")
    call = tuner[lambda settings: (len(y) // settings["BLOCK"],)]

    with autotuning.only_compiling():
        call(y)
    assert y.all() and tuner.best_config == slow

    with autotuning.briefly():
        call(y)
    assert tuner.best_config == fast

"""A real graph beside others who use the GPU."""

import gc
import threading

import pytest
import torch

from gradbook.runtime import graphs
from padded import finding, padded, pair
from tiny_models import error, step, tiny

pytestmark = pytest.mark.gpu


def free_workspaces(model):
    torch._C._cuda_clearCublasWorkspaces()


def generate_with_a_static_cache(model):
    prompt = padded()["input_ids"][:1, :4]
    model.eval().generate(prompt, max_new_tokens=4, min_new_tokens=4, cache_implementation="static")


def end_another_models_graphs(model):
    other, _, patch = pair(pack=True, replay=True)
    for _ in range(3):
        step(other, padded())
    patch.undo()


@pytest.mark.parametrize(
    "disturb", [free_workspaces, generate_with_a_static_cache, end_another_models_graphs]
)
def test_a_replay_outlives_whoever_frees_cublas_workspaces(disturb):
    """Long, thin matmuls, for which cuBLAS uses its workspace."""
    model = tiny("llama", hidden_size=128, intermediate_size=128, max_position_embeddings=2048).bfloat16()
    model, stock, patch = pair(model, pack=True, replay=True)
    inputs = padded((2000, 2048, 1900, 2040), 2048)
    for _ in range(3):
        expected = {name: x.clone() for name, x in step(model, inputs).items()}
    disturb(stock)
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(2**23, device="cuda") for _ in range(8)]  # they would take the freed addresses
    assert error(step(model, inputs), expected) < 1e-2
    assert finding(patch, "replay").fused and all((x == 1).all() for x in bystanders)


def test_another_thread_may_read_the_gpu_during_a_capture():
    x, read = torch.ones(4, device="cuda"), []

    def work():
        thread = threading.Thread(target=lambda: read.append(x[0].item()))
        thread.start()
        thread.join()
        x.mul_(2)

    graphs.pool_for(x.device).capture(work)()
    assert read == [1] and x.tolist() == [2] * 4

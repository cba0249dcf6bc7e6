"""A model in FP8 under DDP and FSDP2, against the same model in one process."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

import gradbook.hf
from tiny_models import assert_same, batch, tiny
from two_ranks import pair, whole  # noqa: F401

# ruff: noqa: F811


def has_the_mean_of_both_ranks_gradients(mesh, layout, order):
    model = tiny("llama")
    alone = copy.deepcopy(model)
    gradbook.hf.patch(alone, fp8=True)
    for module in alone.model.modules() if layout == "every linear" else ():
        if isinstance(module, torch.nn.Linear):  # as under FSDP's hooks, each layer casts its own gradient
            module.register_forward_hook(lambda *_: None)
    if order == "before":
        patch = gradbook.hf.patch(model, fp8=True)
    if layout == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        linears = [m for m in model.model.modules() if isinstance(m, torch.nn.Linear)]
        for unit in [*(linears if layout == "every linear" else []), *model.model.layers, model]:
            wrapped = fully_shard(unit, mesh=mesh)
    if order == "after":
        patch = gradbook.hf.patch(wrapped, fp8=True)
    for step in range(2):
        for rank in range(2):
            (alone(**batch(seed=2 * step + rank)).loss / 2).backward()
        wrapped(**batch(seed=2 * step + mesh.get_local_rank())).loss.backward()
        got, wanted = ({name: whole(p.grad) for name, p in m.named_parameters()} for m in (model, alone))
        assert patch.calls["fp8"] == 14 * (step + 1), str(patch)
        assert_same(got, wanted)
        with torch.no_grad():  # the next step must see the new weights
            for weight in [*model.parameters(), *alone.parameters()]:
                weight.mul_(0.75)
                weight.grad = None


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("layout", ["ddp", "layers", "every linear"])
def test_it_has_the_mean_of_both_ranks_gradients(pair, layout, order):
    pair(has_the_mean_of_both_ranks_gradients, layout, order)

"""A patched model under DDP and FSDP2 on two processes, against the unpatched model in one."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

import peft

import gradbook.hf
from tiny_models import assert_same, batch, counting, error, tiny
from two_ranks import pair, whole  # noqa: F401

# ruff: noqa: F811


def shard(model, mesh, layout, **options):
    if layout == "ddp":
        return DistributedDataParallel(model)
    body, head = model.model, model.lm_head
    units = {
        "layers": [],
        "head": [head],
        "head and embedding": [[body.embed_tokens, head]],
        "norm and head": [body.embed_tokens, [body.norm, head]],
        "every module": [m for m in model.modules() if next(m.parameters(recurse=False), None) is not None],
    }[layout]
    for unit in [*units, *body.layers, model]:
        fully_shard(unit, mesh=mesh, **options)
    return model


def train(model, mesh=None):
    """Two steps of SGD, each of two micro-batches. Returns the last loss and gradients, and the weights.

    Ranks hold different numbers of labels, so each divides by its share of the step's total.
    """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rank, ranks = (mesh.get_local_rank(), 2) if mesh else (0, 1)
    for step in range(2):
        optimizer.zero_grad()
        parts = [batch(rows=4, seed=2 * step + i) for i in range(2)]
        count = sum((part["labels"][:, 1:] != -100).sum() for part in parts)
        for part in parts:
            mine = {name: x.chunk(ranks)[rank] for name, x in part.items()}
            loss = model(**mine, num_items_in_batch=count / ranks).loss
            loss.backward()
        optimizer.step()
    results = {"loss": loss.detach().float() / ranks}
    if mesh:
        dist.all_reduce(results["loss"])
    for name, parameter in getattr(model, "module", model).named_parameters():
        if parameter.requires_grad:
            results |= {name: whole(parameter.detach()), f"{name}.grad": whole(parameter.grad)}
    return results


def trains_alike(mesh, family, layout, tied, order):
    model = tiny(family, tie_word_embeddings=tied)
    wanted = train(copy.deepcopy(model))
    if order == "before":
        gradbook.hf.patch(model)
    model = shard(model, mesh, layout)
    if order == "after":
        gradbook.hf.patch(model)
    with counting() as counts:
        got = train(model, mesh)
    assert_same(got, wanted)
    assert counts["head"] == 4, counts
    mlp = "glu" if layout == "every module" else "mlp"  # a projection with FSDP's hooks must itself be called
    assert counts["rope"] == counts[mlp] + counts["experts"] == 8, counts
    assert counts["norm"] >= 20, counts


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "layout", "tied"),
    [
        pytest.param("llama", "ddp", False, marks=pytest.mark.slow),
        ("llama", "ddp", True),
        pytest.param("llama", "layers", False, marks=pytest.mark.slow),
        ("llama", "layers", True),
        ("llama", "head", False),
        ("llama", "head and embedding", True),
        ("llama", "norm and head", False),
        pytest.param("llama", "every module", False, marks=pytest.mark.slow),
        pytest.param("gemma2", "head", False, marks=pytest.mark.slow),
    ],
)
def test_a_patched_model_trains_like_the_unpatched_one(pair, family, layout, tied, order):
    pair(trains_alike, family, layout, tied, order)


def adapters_train_alike(mesh, layout):
    model = tiny("llama", tie_word_embeddings=False)
    targets = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=targets, init_lora_weights=False), model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    wanted, patch = train(copy.deepcopy(model)), gradbook.hf.patch(model, strict=True)
    assert_same(train(shard(model, mesh, layout), mesh), wanted)
    assert patch.calls["adapter"] == 4 * (2 * 14 + 1)  # each layer runs twice
    assert all(finding.fused for finding in patch.findings), patch


@pytest.mark.parametrize("layout", ["ddp", "layers", "head"])
def test_lora_trains_like_pefts_own(pair, layout):
    pair(adapters_train_alike, layout)


def trains_alike_on_a_budget(mesh, layout, order):
    model = tiny("llama", num_hidden_layers=3, tie_word_embeddings=False)
    model.gradient_checkpointing_enable()
    wanted, patch = train(copy.deepcopy(model)), gradbook.hf.patch(model, activation_bytes=27_000)
    if order == "after":
        patch.undo()
    model = shard(model, mesh, layout)
    if order != "before":
        patch = gradbook.hf.patch(model, activation_bytes=27_000)
    assert_same(train(model, mesh), wanted)
    assert len(set(patch.memory.recomputed)) > 1 and patch.memory.kept <= 27_000, patch


@pytest.mark.parametrize(
    ("layout", "order"),
    [
        ("ddp", "after"),
        ("layers", "before"),
        pytest.param("layers", "after", marks=pytest.mark.slow),
        ("layers", "both"),
    ],
)
def test_a_budget_changes_no_gradient(pair, layout, order):
    pair(trains_alike_on_a_budget, layout, order)


def mixed_precision(mesh):
    model = tiny("llama", tie_word_embeddings=False)
    exact = train(copy.deepcopy(model))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    stock = train(shard(copy.deepcopy(model), mesh, "head", mp_policy=policy), mesh)
    model.gradient_checkpointing_enable()
    gradbook.hf.patch(shard(model, mesh, "head", mp_policy=policy))
    with counting() as counts:
        patched = train(model, mesh)
    assert counts["head"] == 4, counts
    assert error(patched, exact) < 1.5 * error(stock, exact)


def test_fsdp_with_bfloat16_and_checkpointing(pair):
    pair(mixed_precision)

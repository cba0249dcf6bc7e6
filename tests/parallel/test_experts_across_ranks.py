"""Patched experts on two processes, against the unpatched model in one."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytest.importorskip("transformers")

import transformers

import gradbook.hf
from tiny_experts import experts_of, with_expert_lora
from tiny_models import assert_same, batch, step, tiny
from two_ranks import pair, whole  # noqa: F401

# ruff: noqa: F811


def gradients(model, mesh=None):
    """Of the mean loss of four rows, which the ranks share."""
    rank, ranks = (mesh.get_local_rank(), 2) if mesh else (0, 1)
    ids = batch(rows=4)["input_ids"].chunk(ranks)[rank]
    for _ in range(2):
        model(input_ids=ids, labels=ids).loss.backward()
    named = getattr(model, "module", model).named_parameters()
    return {name: whole(x.grad) for name, x in named if x.requires_grad}


def shard(model, mesh, layout, **options):
    if layout == "ddp":
        return DistributedDataParallel(model)
    layers = model.get_decoder().layers
    inner = [layer.mlp.experts for layer in layers] if layout == "fsdp, experts apart" else []
    for unit in [*inner, *layers, model]:
        fully_shard(unit, mesh=mesh, **options)
    return model


def trains_alike(mesh, layout, lora, order):
    model = with_expert_lora("gpt_oss") if lora else tiny("gpt_oss")
    wanted = gradients(copy.deepcopy(model))
    patch = gradbook.hf.patch(model) if order == "before" else None
    model = shard(model, mesh, layout)
    patch = patch or gradbook.hf.patch(model)
    assert_same(gradients(model, mesh), wanted)
    assert (patch.calls["experts"], patch.calls["adapter"]) == (4, 12 * lora), str(patch)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("layout", "order"), [("ddp", "before"), ("fsdp", "before"), ("fsdp, experts apart", "after")]
)
def test_data_parallel(pair, layout, lora, order):
    pair(trains_alike, layout, lora, order)


def trains_in_4_bits(mesh, folder, layout):
    model = with_expert_lora(gradbook.hf.load_in_4bit(folder, dtype=torch.float32))
    wanted = gradients(copy.deepcopy(model))
    patch = gradbook.hf.patch(model)
    if layout == "fsdp":
        with pytest.raises(RuntimeError, match="ignored_params"):
            fully_shard(copy.deepcopy(experts_of(model)[0]), mesh=mesh)
    frozen = {x for x in model.parameters() if not x.requires_grad}
    assert_same(gradients(shard(model, mesh, layout, ignored_params=frozen), mesh), wanted)
    assert patch.calls["experts"] == 4 and "in nf4" in str(patch)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_4_bit_experts(pair, tmp_path, layout):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    pair(trains_in_4_bits, tmp_path, layout)


def shares_the_experts(mesh, folder):
    def loaded():
        config = transformers.distributed.DistributedConfig(tp_size=2, enable_expert_parallel=True)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()

    def results(model):
        return {name: whole(x) for name, x in step(model).items()}

    wanted = results(loaded())
    model = loaded()
    assert experts_of(model)[0].num_experts == model.config.num_experts // dist.get_world_size()
    patch = gradbook.hf.patch(model, norm=False, rope=False, head=False, strict=True)
    assert_same(results(model), wanted)
    assert patch.calls["experts"] == 2, str(patch)


def test_transformers_expert_parallelism(pair, tmp_path):
    tiny("qwen3_moe", num_key_value_heads=2).save_pretrained(tmp_path)
    pair(shares_the_experts, tmp_path)

"""A budget on two ranks whose own plans would differ, against the unpatched model in one process."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

pytest.importorskip("transformers")

import gradbook.hf
from gradbook.hf.memory.budget import Budget
from tiny_models import assert_same, batch, step, tiny
from two_ranks import pair, whole  # noqa: F401

# ruff: noqa: F811

INPUTS, AMPLE = batch(2, 16), 2**30
CAUSE = "exchanges data with other ranks"


def llama():
    return tiny("llama", num_hidden_layers=3, num_key_value_heads=2, tie_word_embeddings=False)


def tensor_parallel(model, mesh):
    by_column = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    for layer in model.model.layers:
        styles = {name: ColwiseParallel() for name in by_column}
        styles |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        parallelize_module(layer, mesh, styles)


def units_inside_layers(model, mesh):
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)


class Average(torch.autograd.Function):
    """The mean over a group, in both passes. It changes nothing while the ranks hold the same values."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group, mean = group, x / 2
        dist.all_reduce(mean, group=group)
        return mean

    @staticmethod
    def backward(ctx, dy):
        return Average.apply(dy, ctx.group), None


def average_attention(layer, group):
    layer.self_attn.o_proj.register_forward_hook(lambda _, x, y: Average.apply(y, group))


def own_collectives(model, mesh):
    """No weight is sharded, and the group is not the default one."""
    group = dist.new_group()
    for layer in model.model.layers:
        average_attention(layer, group)


LAYOUTS = {layout.__name__: layout for layout in (tensor_parallel, units_inside_layers, own_collectives)}


def step_with_room(model, rooms):
    """A step in which "auto" finds that much room on each rank. Returns its results and its warnings."""
    room = mock.patch.object(Budget, "room", return_value=(rooms[dist.get_rank()], 0))
    with room, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = {name: whole(x) for name, x in step(model, INPUTS).items()}
    return results, [warning for warning in caught if CAUSE in str(warning.message)]


def with_unequal_room(mesh, layout):
    model = llama()
    expected = step(copy.deepcopy(model), INPUTS)
    LAYOUTS[layout](model, mesh)
    patch = gradbook.hf.patch(model, activation_bytes="auto")
    for warning_count in 1, 0:
        got, caught = step_with_room(model, [AMPLE, 0])
        assert_same(got, expected)
        assert patch.memory.recomputed == ("layer",) * 3
        assert len(caught) == warning_count and CAUSE in str(patch)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_with_unequal_room_recompute_the_same_layers(pair, layout):
    pair(with_unequal_room, layout)


def with_uneven_shards(mesh):
    """One budget, and layers that save more on rank 0."""
    model = tiny("llama", num_hidden_layers=3, intermediate_size=[256, 16][dist.get_rank()])
    for layer in model.model.layers:
        average_attention(layer, None)
    expected = step(model, INPUTS)
    patch = gradbook.hf.patch(model, activation_bytes=120_000)
    with pytest.warns(gradbook.hf.FusionLostWarning, match=CAUSE):
        assert_same(step(model, INPUTS), expected)
    assert patch.memory.recomputed == ("layer",) * 3 and patch.memory.kept <= 120_000


def test_one_number_for_uneven_shards(pair):
    pair(with_uneven_shards)


def communicating_later(mesh):
    model = llama()
    expected = step(model, INPUTS)
    patch = gradbook.hf.patch(model, activation_bytes="auto")
    for rooms in [AMPLE, AMPLE], [AMPLE, 0]:
        got, caught = step_with_room(model, rooms)
        assert_same(got, expected)
        assert not caught
    assert set(patch.memory.recomputed) == {["nothing", "layer"][dist.get_rank()]}

    average_attention(model.model.layers[1], None)
    got, caught = step_with_room(model, [AMPLE, 0])
    assert_same(got, expected)
    assert len(caught) == 1
    assert patch.memory.recomputed == [("nothing", "layer", "nothing"), ("layer",) * 3][dist.get_rank()]


def test_each_rank_keeps_its_own_plan_until_a_layer_communicates(pair):
    pair(communicating_later)


def strictly(mesh):
    model = llama()
    own_collectives(model, mesh)
    gradbook.hf.patch(model, activation_bytes="auto", strict=True)
    with pytest.raises(gradbook.hf.FusionLostError, match=CAUSE):
        step(model, INPUTS)


def test_strict_refuses_on_every_rank(pair):
    pair(strictly)

"""AdamW on two processes: DDP, and FSDP2 with `torch.distributed.checkpoint`."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradbook as gb
from gradbook.backends import HAS_TRITON
from optimizers import assert_same_bits, each_form, through_a_file
from two_ranks import pair, whole  # noqa: F401

# ruff: noqa: F811

EVEN, UNEVEN = (128, 16, 32), (37, 5, 1)  # the last leaves one rank with empty shards


def build(widths, bits, mesh=None, seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    bias = widths != EVEN
    model = nn.Sequential(nn.Linear(*widths[:2], bias), nn.Tanh(), nn.Linear(*widths[1:], bias)).to(dtype)
    if mesh is not None:
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model, gb.optim.AdamW(model.parameters(), 1e-3, eps=1e-3, moment_bits=bits, max_grad_norm=0.1)


def train(model, optimizer, steps, rank=0):
    first = next(model.parameters())
    for step in steps:
        x = torch.randn(8, first.shape[1], generator=torch.Generator().manual_seed(step + 100 * rank))
        optimizer.zero_grad()
        model(x.to(first.dtype)).square().mean().backward()
        optimizer.step()


def values(model, optimizer):
    read = [(optimizer.master_weight(p), *optimizer.moments(p)) for p in model.parameters()]
    return [torch.cat([whole(x).flatten() for x in same]) for same in zip(*read, strict=True)]


def replicas_stay_identical(mesh, layout, bits):
    rank = mesh.get_local_rank()
    if layout == "ddp":
        model, optimizer = build(UNEVEN, bits, seed=rank)
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        replicated = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
        model, optimizer = build(UNEVEN, bits, replicated)
    torch.manual_seed(rank)
    train(model, optimizer, range(5), rank)
    grads = [whole(p.grad).float() for p in model.parameters()]
    torch.testing.assert_close(optimizer.grad_norm, nn.utils.get_total_norm(grads))
    dist.all_gather_object(both := [None, None], values(model, optimizer))
    assert_same_bits(*both)


@each_form
@pytest.mark.parametrize("layout", ["ddp", "hsdp"])
def test_replicas_stay_identical(pair, layout, bits):
    pair(replicas_stay_identical, layout, bits)


def shards_train_as_the_whole_does(mesh, widths, bits, backend):
    sharded, plain = build(widths, bits, mesh), build(widths, bits)
    start = values(*plain)[0]
    for model, optimizer in sharded, plain:
        with gb.backend(backend) if model is sharded[0] else nullcontext():
            train(model, optimizer, range(1))
    torch.testing.assert_close(sharded[1].grad_norm, plain[1].grad_norm)
    for model, optimizer in sharded, plain:
        train(model, optimizer, range(1, 4))
    ours, wanted = values(*sharded)[0], values(*plain)[0]
    assert (ours - wanted).norm() < 0.03 * (wanted - start).norm()


@each_form
@pytest.mark.parametrize(
    ("widths", "backend"), [(EVEN, "auto"), (UNEVEN, "interpret" if HAS_TRITON else "auto")]
)
def test_shards_train_as_the_whole_does(pair, widths, bits, backend):
    pair(shards_train_as_the_whole_does, widths, bits, backend)


def shards_round_apart(mesh):
    model, optimizer = build(EVEN, 16, mesh)
    p = model[0].weight
    p.detach().fill_(1)
    p.grad = torch.ones_like(p)
    version = p._version
    optimizer.step()
    assert p._version > version
    assert not torch.equal(*whole(optimizer.master_weight(p)).chunk(2))


def test_shards_round_apart(pair):
    pair(shards_round_apart)


def save(model, optimizer, folder):
    dcp.save(dict(enumerate(states.get_state_dict(model, optimizer))), checkpoint_id=folder)


def load(model, optimizer, folder):
    saved = dict(enumerate(states.get_state_dict(model, optimizer)))
    dcp.load(saved, checkpoint_id=folder)
    states.set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1])


def resumes(mesh, widths, bits, how, folder):
    unbroken, resumed = build(widths, bits, mesh), build(widths, bits, mesh, seed=5)
    train(*unbroken, range(2), mesh.get_local_rank())
    if how == "shards":
        save(*unbroken, folder)
        load(*resumed, folder)
    else:
        options = states.StateDictOptions(full_state_dict=True)
        weights, state = through_a_file(states.get_state_dict(*unbroken, options=options))
        states.set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state, options=options)
    for model, optimizer in unbroken, resumed:
        train(model, optimizer, range(2, 4), mesh.get_local_rank())
    assert_same_bits(values(*resumed), values(*unbroken))


@each_form
@pytest.mark.parametrize("how", ["shards", "gathered"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(pair, how, bits, tmp_path):
    pair(resumes, UNEVEN, bits, how, tmp_path)


def saves(mesh, widths, bits, folder):
    model, optimizer = build(widths, bits, mesh)
    train(model, optimizer, range(2))
    save(model, optimizer, folder)
    torch.save(values(model, optimizer), folder / f"values-{mesh.get_local_rank()}.pt")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("widths", "bits"), [(UNEVEN, 16), (EVEN, 8)])
def test_a_checkpoint_loads_on_another_number_of_ranks(pair, widths, bits, tmp_path):
    pair(saves, widths, bits, tmp_path)
    load(*(alone := build(widths, bits, seed=5)), tmp_path)
    assert_same_bits(values(*alone), torch.load(tmp_path / "values-0.pt"))


def refuses_other_blocks(mesh):
    model, optimizer = build((48, 4, 1), 8, mesh)  # two blocks either way, but cut at 96 and not at 128
    train(model, optimizer, range(1))
    state = states.get_optimizer_state_dict(model, optimizer, options=states.StateDictOptions(True))
    with pytest.raises(ValueError, match=r"parameter 0\.weight: .* another number of ranks"):
        states.set_optimizer_state_dict(*build((48, 4, 1), 8), state)


def test_blocks_that_were_cut_for_other_ranks_are_refused(pair):
    pair(refuses_other_blocks)

"""The plans, and that the head keeps to them in memory and in work."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbook as gb
from gradbook.backends import HAS_TRITON
from gradbook.head import loops, objectives
from gradbook.measure.memory import measure, shapes_only
from gradbook.runtime import matmul
from gradbook_reference.planner import Problem, plan, statistics_step

MIB = 2**20
LLAMA = Problem(8192, 4096, 128_256)


def test_llama_3():
    assert plan(LLAMA)[:2] == ("precompute", 2048)
    assert plan(LLAMA._replace(tokens=16_384))[:2] == ("precompute", 4096)
    assert plan(LLAMA._replace(tokens=65_536))[:2] == ("precompute", 8192)
    assert plan(LLAMA, 128 * MIB)[:2] == ("recompute", 8192)
    assert plan(LLAMA._replace(partial_sums=None), 256 * MIB).schedule == "precompute"
    endless = plan(LLAMA._replace(tokens=2**20))
    assert endless.fp32_dw
    assert endless.scratch_bytes == plan(LLAMA._replace(tokens=2**22)).scratch_bytes


def test_few_classes_take_few_chunks():
    assert plan(Problem(65_536, 256, 259)).step == 65_536
    assert plan(Problem(65_536, 256, 4096)).step == 13_184


@settings(max_examples=400)
@given(
    problem=st.builds(
        Problem,
        tokens=st.integers(0, 200_000),
        hidden=st.integers(1, 8192),
        vocab=st.integers(1, 300_000),
        logit_bytes=st.sampled_from([2, 4, 8]),
        partial_sums=st.sampled_from([None, 1, 8]),
        fast=st.booleans(),
        on_cpu=st.booleans(),
    ),
    workspace=st.none() | st.integers(0, 34).map(lambda n: 3 * 2**n),
    schedule=st.sampled_from(["auto", "precompute", "recompute"]),
)
def test_a_plan_keeps_its_promises(problem, workspace, schedule):
    try:
        chosen = plan(problem, workspace, schedule)
    except ValueError as error:
        workspace = int(str(error).split()[-1])
        with pytest.raises(ValueError, match="at least"):
            plan(problem, workspace - 1, schedule)
        chosen = plan(problem, workspace, schedule)
    assert schedule in ("auto", chosen.schedule)
    assert workspace is None or chosen.scratch_bytes <= workspace
    if chosen.schedule == "recompute":
        assert chosen.step % 16 == 0
        assert statistics_step(problem, chosen) >= chosen.step > 0
    elif problem.tokens and problem.partial_sums and not chosen.fp32_dw:
        assert chosen.step * problem.partial_sums >= problem.tokens


def scratch(op, tokens=8192, frozen=False, **keywords):
    """The MiB above the gradients that the kernels' path takes at Llama 3's size."""
    with gb.backend("interpret"), shapes_only():
        x = torch.empty(tokens, 4096, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.empty(128_256, 4096, dtype=torch.bfloat16, requires_grad=not frozen)
        memory = measure(op, x, weight, torch.empty(tokens, dtype=torch.int64), **keywords)
    assert memory.gradients == x.nbytes + (0 if frozen else weight.nbytes)
    return (memory.peak - memory.gradients) / MIB


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_memory_at_llama_3s_size():
    logits, wide_dx = 8192 * 128_256 * 2 / MIB, 8192 * 4096 * 4 / MIB
    assert logits / 4 < scratch(gb.linear_cross_entropy) < 0.3 * logits
    assert scratch(gb.linear_cross_entropy, frozen=True) < 0.3 * logits
    assert scratch(gb.linear_cross_entropy, workspace_bytes=128 * MIB) <= 128 + wide_dx
    assert (
        scratch(gb.linear_cross_entropy, workspace_bytes=1024 * MIB, accumulate_fp32=True) <= 1024 + wide_dx
    )
    assert scratch(gb.linear_logprobs) <= 128 + wide_dx


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
def test_the_reference_keeps_to_its_workspace(dtype, schedule):
    x, weight = (torch.randn(n, 8, dtype=dtype, requires_grad=True) for n in (256, 40_000))
    how = {"workspace_bytes": 6 * MIB, "schedule": schedule}
    memory = measure(gb.linear_cross_entropy, x, weight, torch.zeros(256, dtype=torch.int64), **how)
    assert memory.peak - memory.gradients < (6 + 4) * MIB  # the logits are 39 MiB; a slab's temporaries, 4


@pytest.mark.parametrize("schedule", ["precompute", "recompute"])
@pytest.mark.parametrize(("skip", "rows"), [(True, 3), (False, 10)])
def test_ignored_tokens_cost_no_product_work(device, monkeypatch, schedule, skip, rows):
    work = []

    def counting(function):
        def counted(a, b, *rest, **keywords):
            work.append(a.numel() * b.numel() // a.shape[1])
            return function(a, b, *rest, **keywords)

        return counted

    monkeypatch.setattr(loops, "matmul", counting(matmul.matmul))
    monkeypatch.setattr(objectives, "logits", counting(matmul.logits))
    x, weight = (torch.randn(n, 8, device=device, requires_grad=True) for n in (10, 20))
    target = torch.tensor([-100, 1, -100, -100, 2, -100, -100, -100, 3, -100], device=device)
    gb.linear_cross_entropy(x, weight, target, skip_ignored=skip, schedule=schedule).backward()
    assert sum(work) == (3 if schedule == "precompute" else 4) * rows * 8 * 20


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_the_fast_path_skips_ignored_tokens_before_the_host_knows_their_number():
    from gradbook.runtime.interpreter import watch

    x, weight = torch.randn(512, 8, requires_grad=True), torch.randn(20, 8)
    target = torch.zeros(512, dtype=torch.int64).index_fill_(0, torch.arange(509), -100)
    accesses = []
    with gb.backend("interpret"), watch(accesses.append):
        gb.linear_cross_entropy(x, weight, target, path="fast")
    assert {a.program for a in accesses if a.kernel == "exp_tiles_kernel" and a.kind == "store"} == {
        (0, 0, 0)
    }


@pytest.mark.parametrize(("accumulate_fp32", "roundings"), [(False, 8), (True, 1)])
def test_how_often_a_16_bit_dw_is_rounded(monkeypatch, accumulate_fp32, roundings):
    outs = []
    monkeypatch.setattr(
        loops,
        "matmul",
        lambda a, b, out, **k: (outs.append(out.dtype), matmul.matmul(a, b, out, **k))[1],
    )
    x, weight = torch.randn(2500, 512).bfloat16(), torch.randn(64, 512).bfloat16().requires_grad_()
    gb.linear_cross_entropy(x, weight, torch.zeros(2500, dtype=torch.int64), accumulate_fp32=accumulate_fp32)
    assert outs
    assert outs.count(torch.bfloat16) <= roundings

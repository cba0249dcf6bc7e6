import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from gradbook.measure.memory import MemoryMeter, measure, shapes_only

N, H = 64, 256
BLOCK = N * H * 4


def swiglu(gate, up):
    return F.silu(gate) * up


def shared_input(x, w):
    return x.sin() * x.cos() + x * w


def head(hidden, weight):
    return F.cross_entropy(hidden @ weight.T, torch.zeros(len(hidden), dtype=torch.long))


def leaves(rows=N):
    return [torch.randn(rows, H, requires_grad=True) for _ in range(2)]


def profiled_peak(function, inputs):
    upstream = torch.ones_like(function(*inputs))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        y = function(*inputs)
        torch.autograd.grad(y, inputs, upstream)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize("function", [swiglu, shared_input, head, lambda x, w: (x * x) + w])
def test_peak_is_the_profilers(function):
    inputs = leaves()
    assert measure(function, *inputs).peak == profiled_peak(function, inputs)


@pytest.mark.parametrize("function", [swiglu, shared_input, head])
def test_fake_tensors_measure_as_real_ones_do(function):
    with shapes_only():
        fake = measure(function, *leaves())
    assert fake == measure(function, *leaves())


def test_tensors_from_an_earlier_block_and_real_weights_are_not_counted():
    layer = torch.nn.Linear(H, H, bias=False)
    with shapes_only():
        inputs = leaves()
    with shapes_only():
        later = measure(swiglu, *inputs)
        held = measure(layer, inputs[0]).held
    assert later == measure(swiglu, *leaves())
    assert held == 0


def test_every_figure_of_swiglu():
    inputs = leaves()
    memory = measure(swiglu, *inputs)
    assert sorted((s.name, s.kind) for s in memory.saved) == [
        ("gate", "input"),
        ("silu", "intermediate"),
        ("up", "input"),
    ]
    figures = memory.saved_bytes, memory.held, memory.outputs, memory.gradients
    assert figures == (3 * BLOCK, BLOCK, BLOCK, 2 * BLOCK)
    assert [s.phase for s in memory.timeline] == ["forward"] * 2 + ["backward"] * 3
    assert all(x.grad is None for x in inputs)


def test_a_dead_branch_saves_nothing_and_a_saved_output_is_named():
    memory = measure(lambda x: (x.sin().cos(), x.exp())[1], leaves()[0])
    assert [(s.name, s.kind) for s in memory.saved] == [("exp", "output")]
    assert memory.held == 0


def test_parameters_get_gradients():
    memory = measure(torch.nn.Linear(H, H, bias=False), leaves()[0])
    assert {s.kind for s in memory.saved} == {"input", "parameter"}
    assert memory.gradients == BLOCK + H * H * 4


def test_checkpointing_holds_nothing():
    assert measure(lambda g, u: checkpoint(swiglu, g, u, use_reentrant=False), *leaves()).held == 0


def test_views_and_inplace_ops_are_free_and_a_resize_is_not():
    x = torch.ones(N, H)
    with MemoryMeter() as meter:
        x.mul_(2).T[3:]
        assert meter.peak == 0
        out = torch.exp(x, out=torch.empty(0))
        view = out[0]
        del out
        assert meter.live == BLOCK
        del view
    assert (meter.live, meter.peak) == (0, BLOCK)


def test_the_meter_needs_only_torch():
    code = (
        "import sys, gradbook.measure.memory; assert not {'matplotlib', 'IPython', 'triton'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_fake_tensors_from_an_earlier_block_are_not_new():
    with shapes_only():
        x = torch.empty(1000, requires_grad=True)
        together = measure(torch.sin, x)
    with shapes_only():
        assert measure(torch.sin, x).peak == together.peak

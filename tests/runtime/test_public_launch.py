"""`gb.launch` runs a user's kernel wherever its tensors are."""

import pytest
import torch

import gradbook as gb

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def scale(X, Y, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y[0] + i * Y[1], factor * tl.load(X + i, i < n), i < n)


def scaled(x, n=None):
    y, n = torch.empty_like(x), n or len(x)
    gb.launch(scale, (triton.cdiv(n, 4),), x, (y, 1), n, factor=0.1, BLOCK=4, num_warps=1)
    return y


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [0, 5])
def test_it_runs_with_floats_as_exact_as_the_tensors(kernel_device, dtype, n):
    x = torch.randn(n, dtype=dtype, device=kernel_device)
    assert torch.equal(scaled(x), 0.1 * x)


def test_nothing_runs_on_meta_tensors():
    assert scaled(torch.empty(2**40, device="meta")).is_meta


def test_on_the_cpu_it_stops_before_a_bad_address():
    with pytest.raises(AssertionError, match="Program 1 loads 3 of its 4 elements outside `X`, which has 5"):
        scaled(torch.ones(5), n=8)


def test_torch_compile_runs_it_outside_the_graph(kernel_device):
    x = torch.randn(5, device=kernel_device)
    assert torch.equal(torch.compile(lambda x: scaled(x + 1) + 1, backend="eager")(x), 0.1 * (x + 1) + 1)


@pytest.mark.parametrize("grid", [2, (), (2.0,), (-1,), (1, 1, 1, 1), lambda meta: (1,)])
def test_a_bad_grid_is_named(grid):
    with pytest.raises(TypeError, match="must be a tuple of one to three counts"):
        gb.launch(scale, grid, torch.ones(1))


def test_a_bad_kernel_and_bad_devices_are_named():
    x = torch.ones(1)
    with pytest.raises(TypeError, match=r"is a function, but must be decorated with @triton\.jit"):
        gb.launch(scale.fn, (1,), x)
    with pytest.raises(ValueError, match="no argument is a tensor"):
        gb.launch(scale, (1,), 1)
    with pytest.raises(ValueError, match="X is on cpu, Y is on meta"):
        gb.launch(scale, (1,), x, (x.to("meta"), 1))

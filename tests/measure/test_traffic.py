import pytest
import torch
import torch.nn.functional as F

import gradbook as gb
from gradbook import lab
from gradbook.backends import HAS_TRITON

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")

if HAS_TRITON:
    import triton
    import triton.language as tl

    @triton.jit
    def scale_kernel(x_ptr, w_ptr, y_ptr, n, BLOCK: tl.constexpr):
        i = (tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y_ptr + i, tl.load(x_ptr + i, i < n) * tl.load(w_ptr), i < n)


@pytest.mark.parametrize(
    ("op", "loaded", "stored"),
    [
        (lambda x, i: x.T[1:].unsqueeze(0).detach(), 0, 0),
        (lambda x, i: x.unsqueeze_(0), 0, 0),
        (lambda x, i: torch.empty_like(x), 0, 0),
        (lambda x, i: torch.zeros_like(x), 0, 128),
        (lambda x, i: x * x, 128, 128),
        (lambda x, i: x + x[0].expand(4, 8), 128 + 32, 128),
        (lambda x, i: x.bfloat16(), 128, 64),
        (lambda x, i: x.mul_(2), 128, 128),
        (lambda x, i: x[0].copy_(x[1]), 32, 32),
        (lambda x, i: torch.exp(x[0], out=x[1]), 32, 32),
        (lambda x, i: x.sum(1), 128, 16),
        (lambda x, i: x.gather(1, i[:, None]), 16 + 32, 16),
        (lambda x, i: x.scatter_(1, i[:, None], 1.0), 32, 16),
        (lambda x, i: F.nll_loss(x, i), 16 + 32, 8),
    ],
)
def test_bytes_of_an_eager_op(op, loaded, stored):
    x, i = torch.ones(4, 8), torch.arange(4)
    with lab.trace() as traffic:
        op(x, i)
    assert (traffic.loads.total(), traffic.stores.total()) == (loaded, stored)


def test_eager_swiglu_makes_fourteen_passes_at_any_size():
    with lab.shapes_only():
        gate, up, dh = (torch.empty(2**15, 2**15, requires_grad=True) for _ in range(3))
        with lab.trace(gate=gate, up=up, dh=dh) as traffic:
            torch.autograd.grad(F.silu(gate) * up, (gate, up), dh)
    assert traffic.total == 14 * 2**32
    assert traffic.loads["gate"] == traffic.loads["up"] == traffic.loads["dh"] == 2 * 2**32


@needs_triton
def test_a_kernel_is_counted_by_tensor_and_by_program():
    x, w, y = torch.ones(14), torch.full((1,), 3.0), torch.empty(14, dtype=torch.float16)
    with lab.trace() as traffic:
        step = lab.run_kernel(scale_kernel, (2, 2), x, w, y_ptr=y, n=14, BLOCK=4)
    assert traffic.steps == traffic.kernels == [step] and y.eq(3).all()
    assert (step.loads, step.stores) == ({"x": 56, "w": 16}, {"y": 28})
    assert step.by_program() == {0: 28, 1: 28, 2: 28, 3: 16}


@needs_triton
def test_an_update_in_place_loads_the_input_and_stores_the_output():
    x = torch.ones(4)
    step = lab.run_kernel(scale_kernel, (1,), x, torch.ones(1), x, 4, BLOCK=4)
    assert (set(step.loads), set(step.stores)) == ({"x", "w"}, {"y"})


@needs_triton
def test_a_store_out_of_bounds_is_stopped_before_it_happens():
    y = torch.zeros(6)
    with pytest.raises(AssertionError, match="Program 1 stores 2 of its 4 elements outside `y`"):
        lab.run_kernel(scale_kernel, (2,), torch.ones(8), torch.ones(1), y, 8, BLOCK=4)
    assert y.tolist() == [1, 1, 1, 1, 0, 0]


@needs_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_halves_of_a_packed_tensor_are_told_apart(dtype):
    packed, dh = torch.randn(3, 20, dtype=dtype, requires_grad=True), torch.randn(3, 10, dtype=dtype)
    with gb.backend("interpret"), lab.trace() as traffic:
        h = gb.swiglu(packed)
        torch.autograd.grad(h, packed, dh)
    assert traffic.total == 8 * dh.nbytes
    assert list(traffic.kernels[0].loads.values()) == [dh.nbytes] * 2
    torch.testing.assert_close(h, gb.swiglu(packed))


@needs_triton
def test_a_kernel_cannot_be_traced_on_fake_tensors():
    with lab.shapes_only(), gb.backend("interpret"), lab.trace(), pytest.raises(ValueError, match="real CPU"):
        gb.swiglu(torch.empty(2, 4))


@needs_triton
def test_the_meter_charges_a_kernel_the_same_whether_it_runs_or_not():
    def measured():
        with gb.backend("interpret"):
            return lab.measure(gb.swiglu, *[torch.ones(4, 8, requires_grad=True) for _ in range(2)])

    with lab.shapes_only():
        fake = measured()
    assert measured() == fake
    assert (fake.peak, fake.held, fake.saved_bytes) == (3 * 128, 0, 2 * 128)

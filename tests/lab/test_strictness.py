"""An exercise refuses a kernel that is right in the interpreter and wrong on a GPU."""

import pytest
import torch

from gradbook import lab

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

PYTHON_GLOBAL = 1.0


@triton.jit
def reduce(X, Y, HOW: tl.constexpr, OTHER: tl.constexpr):
    i = tl.arange(0, 8)
    x = tl.load(X + i, i < 5, OTHER).to(tl.float32)
    tl.store(Y, tl.sum(x) if HOW == "sum" else tl.max(x) if HOW == "max" else tl.min(x))


@triton.jit
def copy(X, Y):
    i = tl.arange(0, 8)
    tl.store(Y + i, tl.load(X + i, i < 5), i < 5)


@triton.jit
def reads_a_global(X, Y):
    i = tl.arange(0, 8)
    tl.store(Y + i, tl.load(X + i, i < 5) * PYTHON_GLOBAL, i < 5)


@triton.jit
def calls_it(X, Y):
    reads_a_global(X, Y)


@triton.jit
def breaks_out(X, Y):
    for _ in range(2):
        copy(X, Y)
        break


@lab.Exercise
def check_reduce(how, other, dtype):
    x, y = torch.arange(-2, 3).to(dtype), torch.zeros(())
    lab.run_kernel(reduce, (1,), x, y, how, other)
    lab.expect_close("y", y, getattr(x.float(), how)())


@lab.Exercise
def check_copy(kernel):
    x, y = torch.randn(5), torch.zeros(5)
    lab.run_kernel(kernel, (1,), x, y)
    lab.expect_close("y", y, x)


@pytest.mark.parametrize(
    ("how", "dtype"),
    [("sum", torch.bfloat16), ("sum", torch.int32), ("max", torch.float32), ("min", torch.float32)],
)
def test_a_reduction_needs_other(how, dtype):
    assert "undefined on a GPU" in check_reduce.fault(how, None, dtype)
    assert check_reduce.fault(how, 0, dtype) is None


def test_masked_lanes_that_are_never_used_need_no_other():
    assert check_copy.fault(copy) is None


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [(reads_a_global, "global `PYTHON_GLOBAL`"), (calls_it, "global `PYTHON_GLOBAL`"), (breaks_out, "Break")],
    ids=["global", "global in a helper", "break"],
)
def test_an_answer_must_compile(kernel, cause):
    fault = check_copy.fault(kernel)
    assert "does not compile for a GPU" in fault and cause in fault

"""Every load and store stays inside a tensor that the kernel was given. The interpreter shows each one."""

from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import gradbook as gb
from every_op import OTHER_PATHS, Size, assert_same_bits, every_op, run

pytest.importorskip("triton")

from gradbook.fused import scaling
from gradbook.runtime import interpreter
from gradbook.runtime.launch import launch


def tensors_in(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from tensors_in(argument)
        elif isinstance(x := getattr(argument, "base", argument), torch.Tensor):  # a descriptor has a base
            yield x


def extent(x):
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize * (x.numel() > 0)


@pytest.fixture
def guarded(monkeypatch):
    """The interpret backend, in which a stray access fails the test before it is made."""
    interpret, accesses = interpreter.interpret, []

    def checked(kernel, grid, *args, **kwargs):
        extents, strays = [extent(x) for x in tensors_in(args)], []

        def check(access):
            accesses.append(access.kind)
            inside = [(start <= access.addresses) & (access.addresses < end) for start, end in extents]
            if not np.any(inside, 0).all():
                strays.append(
                    f"{access.kernel}: a {access.kind} of program {access.program} is out of bounds"
                )
                raise IndexError

        try:
            with interpreter.watch(check):
                interpret(kernel, grid, *args, **kwargs)
        finally:  # Triton wraps what a kernel raises
            assert not strays

    monkeypatch.setattr(interpreter, "interpret", checked)
    with gb.backend("interpret"):
        yield
    assert accesses


@every_op
def test_ragged_shapes(guarded, op):
    results = run(op, op.make("cpu", torch.bfloat16, tokens=3, size=Size(24, 131, 3), batch=3))
    assert all(x.isfinite().all() for x in results)


@pytest.mark.parametrize(("op", "size"), OTHER_PATHS, ids=lambda x: getattr(x, "name", None))
def test_ragged_wide_and_long_rows(guarded, op, size):
    assert all(x.isfinite().all() for x in run(op, op.make("cpu", torch.bfloat16, 3, size)))


def far_apart(x):
    """A copy of `x` whose last slice starts past element 2³¹. Untouched pages cost no memory."""
    if x.dim() < 2 or len(x) < 3 or not x.requires_grad:
        return x
    step = -(-(2**27) // (len(x) - 1)) * 16
    room = x.new_empty(step * (len(x) - 1) + x[0].numel())
    return room.as_strided(x.shape, (step, *x.stride()[1:])).copy_(x.detach()).requires_grad_()


@every_op
def test_offsets_past_32_bits(guarded, op):
    # With one token for each sample, the ops take their rows as they lie. The shift of labels needs two.
    inputs = op.make("cpu", torch.bfloat16, tokens=1 + (op.name == "causal_lm_loss"), batch=3)
    if op.inputs[1:3] == ("weight", "target"):
        inputs[2][-1] = len(inputs[1]) - 1
    assert_same_bits(run(op, [far_apart(x) for x in inputs]), run(op, inputs))


def test_a_gradient_of_just_under_2_to_the_31_elements_is_scaled():
    # Counting its blocks as (size + block - 1) // block overflows, and then no block is scaled.
    x = torch.empty(2**19 - 1, 4096, dtype=torch.bfloat16)
    x[0, 0] = 1

    def stop_after_the_first_block(access):
        if x[0, 0] != 1:
            raise InterruptedError

    with interpreter.watch(stop_after_the_first_block), pytest.raises(Exception, match="InterruptedError"):
        scaling.scale_in_place(x, torch.tensor(3.0))
    assert x[0, 0] == 3


def test_a_kernel_is_launched_on_the_device_of_its_tensors(monkeypatch):
    """With mocks of two GPUs. `test_on_a_gpu.py` does the same where there are real ones."""
    calls, x = MagicMock(), MagicMock(is_cuda=True, device=torch.device("cuda:1"), get_device=lambda: 1)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr("gradbook.runtime.launch.can_relaunch", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", calls.device)
    launch({(1,): calls.kernel}, (1,), x)("argument")
    names = [name for name, *_ in calls.mock_calls]
    assert names == ["device", "device().__enter__", "kernel", "device().__exit__"]
    calls.device.assert_called_once_with(x.device)

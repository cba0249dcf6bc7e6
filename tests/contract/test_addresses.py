"""Every load and store stays inside a tensor that the kernel was given. The interpreter shows each one."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import gradbook as gb
from every_op import OTHER_PATHS, Size, assert_same_bits, every_op, run
from gradbook_reference.dropout import Dropout
from gradbook_reference.four_bit import FourBit, Nested
from gradbook_reference.fp8 import E5M2, empty, padded

pytest.importorskip("triton")

from gradbook.fused import dropout, four_bit, fp8, fp8_norm, routing, scaling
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
    """The interpret backend, in which a stray access fails the test before it is made.

    It gives the names of the `kernels` that ran, and a list for the tensors that they reach `by_address`.
    """
    interpret, seen = interpreter.interpret, SimpleNamespace(kernels=set(), by_address=[])

    def checked(kernel, grid, *args, **kwargs):
        extents, strays = [extent(x) for x in (*tensors_in(args), *seen.by_address)], []

        def check(access):
            seen.kernels.add(access.kernel)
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
        yield seen
    assert seen.kernels


@every_op
def test_ragged_shapes(guarded, op):
    results = run(op, op.make("cpu", torch.bfloat16, tokens=3, size=Size(24, 131, 3), batch=3))
    assert all(x.isfinite().all() for x in results)


@pytest.mark.parametrize(("op", "size"), OTHER_PATHS, ids=lambda x: getattr(x, "name", None))
def test_ragged_wide_and_long_rows(guarded, op, size):
    assert all(x.isfinite().all() for x in run(op, op.make("cpu", torch.bfloat16, 3, size)))


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_optimizer_on_ragged_weights(guarded, dtype, bits):
    weights = [torch.randn(size, dtype=dtype).requires_grad_() for size in (1, 131, 4096, 70_001)]
    optimizer = gb.optim.AdamW(weights, moment_bits=bits, max_grad_norm=1.0)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    with gb.backend("reference"):
        optimizer.step()  # makes the state
    for weight in weights:
        guarded.by_address += tensors_in((weight, weight.grad, *optimizer.state[weight].values()))
    optimizer.step()
    assert guarded.kernels == {"squares_kernel", "count_step_kernel", "adamw_kernel"}


def test_a_ragged_4_bit_weight(guarded):
    packed, scales = (torch.randint(256, (n,), dtype=torch.uint8) for n in (5 * 96, 15))
    nested = Nested(torch.rand(256), torch.rand(4), torch.tensor(0.01), 4)
    weight = FourBit(packed, torch.rand(16), scales, 64, (5, 192), nested)
    four_bit.dequantise(weight._replace(packed=packed[:459], shape=(7, 131)), torch.bfloat16)
    cast = empty(scales, 5, 192)
    fp8.cast_four_bit(weight, cast)
    fp8.transpose_four_bit(weight, cast.scales, cast.values.new_empty(192, padded(5)))
    assert guarded.kernels == {"dequantise_kernel", "cast_four_bit_kernel", "transpose_four_bit_kernel"}


def test_the_casts_that_only_a_patched_model_makes(guarded):
    x = torch.randn(5, 131, dtype=torch.bfloat16)
    fp8.cast([x, x[:, :7].clone()], empty(x, 5, padded(131) + padded(7)))
    fp8_norm.forward(x, x[0].clone(), 1e-6, 0.0, False, None, empty(x, 5, padded(131)))
    both = [torch.empty(shape, dtype=E5M2) for shape in ((5, padded(131)), (131, padded(5)))]
    fp8.cast_both_ways(x, torch.ones(5), *both)
    assert guarded.kernels == {"cast_parts_kernel", "norm_and_cast_kernel", "both_ways_kernel"}


def test_dropout_on_a_ragged_matrix(guarded):
    dropout.forward(torch.randn(5, 131), Dropout(0.5, torch.tensor([1, 2])))
    assert guarded.kernels == {"dropout_kernel"}


def test_spreading_ragged_rows_to_their_experts(guarded):
    routes, _ = routing.route(torch.randint(3, (5, 2)), torch.rand(5, 2), 3)
    routing.spread(torch.randn(5, 131), routes)
    assert "spread_kernel" in guarded.kernels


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

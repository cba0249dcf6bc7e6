"""Every op under torch.compile."""

from typing import NamedTuple

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import gradbook as gb
from every_op import assert_same_bits, every_op, run, sampled_ops
from gradbook.ops.core.binding import Op


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@every_op
def test_opcheck(kernel_device, op):
    inputs, calls = op.make(kernel_device, torch.bfloat16), []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "gradbook":
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    Recorder(make_fx(op, tracing_mode="fake")(*inputs)).run(*inputs)
    ((target, args),) = calls
    args = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in args]
    # The remaining check compiles the op and compares, which the next test does bit for bit.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    assert set(torch.library.opcheck(target, args, test_utils=checks).values()) == {"SUCCESS"}


def check_compiled(op, device, backend):
    call = type(op).__call__  # torch 2.10 cannot trace the call of a NamedTuple
    compiled = torch.compile(lambda *inputs: call(op, *inputs), fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in (7, "default"), (3, "fail_on_recompile"), (19, "fail_on_recompile"):
        inputs = op.make(device, torch.bfloat16, tokens)
        with torch.compiler.set_stance(stance):
            got = run(compiled, inputs)
        assert_same_bits(got, run(op, inputs))


@sampled_ops
def test_one_graph_serves_every_length_with_the_same_bits(kernel_device, op):
    check_compiled(op, kernel_device, "inductor" if kernel_device.type == "cuda" else "aot_eager")


@pytest.mark.slow
@every_op
def test_inductor_on_both_backends(device, op):
    check_compiled(op, device, "inductor")


@pytest.mark.parametrize("trains", [True, False])
def test_every_head_takes_a_workspace(trains):
    def losses(x, weight, ids):
        room, probs = {"workspace_bytes": 2**20}, torch.ones(ids.shape)
        return (
            gb.linear_cross_entropy(x, weight, ids[:, 0], **room)
            + gb.linear_logprobs(x, weight, ids[:, 0], **room).sum()
            + gb.linear_soft_cross_entropy(x, weight, ids, probs, **room)
            + gb.linear_divergence(x, weight, x.detach() * 2, weight.detach(), **room)
        )

    inputs = torch.randn(4, 8, requires_grad=trains), torch.randn(16, 8), torch.arange(8).view(4, 2)
    compiled = torch.compile(losses, fullgraph=True, dynamic=True, backend="eager")
    assert_same_bits(compiled(*inputs), losses(*inputs))


def test_the_only_output_in_use_needs_no_gradient():
    q, k, table = torch.ones(1, 1, 2, 4, requires_grad=True), torch.ones(1, 1, 2, 4), torch.ones(2, 4)

    def keys(q):
        return gb.rope(q, k, table, table)[1] + q

    torch.compile(keys, fullgraph=True, backend="aot_eager")(q).sum().backward()
    assert q.grad.unique().tolist() == [1]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_floats_and_a_workspace_as_arguments(device, backend):
    def loss(x, weight, target, cap, workspace_bytes):
        x = gb.situ_glu(x, x, gate_cap=cap)
        return gb.linear_cross_entropy(x, weight, target, softcap=cap, workspace_bytes=workspace_bytes)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=backend)
    weight = torch.randn(300, 8, device=device, requires_grad=True)
    for tokens, *options in (5, 2.0, 2**20), (9, 3.0, 2**10):  # precompute, then recompute
        x = torch.randn(tokens, 8, device=device, requires_grad=True)
        inputs = x, weight, torch.arange(tokens, device=device), *options
        got, want = ((y := f(*inputs), *torch.autograd.grad(y, (x, weight))) for f in (compiled, loss))
        assert_same_bits(got, want)


class Fused(NamedTuple):
    fused: bool


class Values(NamedTuple):
    x: torch.Tensor


class Packed(NamedTuple):
    y: torch.Tensor
    signs: torch.Tensor
    absent: torch.Tensor | None


class _WithBytes(Op[Fused, Values, Packed, Values]):
    def forward(self, s, inputs):
        return Packed(inputs.x.abs(), (inputs.x < 0).to(torch.uint8), None)

    def save(self, inputs, outputs):
        return Values(outputs.signs)

    def backward(self, s, needs, saved, grad):
        return (grad.y * (1 - 2.0 * saved.x),)


WITH_BYTES = _WithBytes("test_with_bytes", Fused, Values, Packed, Values)


@pytest.mark.parametrize("values", [[-1.0, 2.0], []], ids=["some", "none"])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_uint8_output_is_not_taken_for_none(values, backend):
    x = torch.tensor(values, requires_grad=True)
    compiled = torch.compile(lambda x: WITH_BYTES(Fused(False), Values(x)), fullgraph=True, backend=backend)
    y, signs, absent = compiled(x)
    y.sum().backward()
    assert absent is None and signs.tolist() == [1, 0][: len(x)] and x.grad.tolist() == [-1, 1][: len(x)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_adapter_with_dropout_under_autocast_and_changing_floats(device, dtype):
    def layer(x, weight, a, b, scale, dropout):
        with torch.autocast(device.type, dtype):
            return gb.lora_linear(x, weight, a, b, scale=scale, dropout=dropout)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    shapes = (2, 5, 32), (24, 32), (4, 32), (24, 4)
    x, weight, a, b = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    for floats in (2.0, 0.25), (0.5, 0.5), (0.5, 0.0):
        results = []
        for function in compiled, layer:
            torch.manual_seed(1)
            y = function(x, weight.detach(), a, b, *floats)
            results.append((y, *torch.autograd.grad(y.sum(), (x, a, b))))
        assert_same_bits(*results)

"""What every op promises autograd and its caller."""

import itertools
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import gradbook as gb
from every_op import assert_same_bits, every_op, leaves, run, sampled_ops, upstream_for
from gradbook import backends

BF16 = torch.bfloat16


@every_op
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, BF16, torch.float16], ids=str)
def test_the_kernel_agrees_with_the_reference_and_writes_all_its_outputs(kernel_device, op, dtype):
    inputs = op.make(kernel_device, dtype)
    with gb.backend("reference"):
        want = run(op, inputs)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills each new tensor with NaN
    try:
        got = run(op, inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    results = torch.promote_types(dtype, torch.float32) if op.is_loss else dtype
    n = len(got) - len(leaves(inputs))
    assert [x.dtype for x in got] == [results] * n + [dtype] * len(leaves(inputs))
    # Each backend is within a few roundings of the truth, and sharper tests hold each to that.
    rounding = max(torch.finfo(dtype).eps, 1e-6 if dtype == torch.float32 else 1e-13)
    if op.name == "fp8_linear" and kernel_device.type == "cuda" and dtype != torch.float64:
        rounding = max(rounding, 2**-12)  # FP8's tensor cores keep about 14 bits of their sums
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=4 * rounding * theirs.abs().max().item())


@every_op
def test_nothing_is_overwritten_and_every_run_has_the_same_bits(device, op):
    inputs = op.make(device, BF16)
    outputs = op(*inputs)
    upstream = upstream_for(outputs)
    given = [*inputs, *upstream, *outputs]
    before = [x.detach().clone() for x in given]
    first = torch.autograd.grad(outputs, leaves(inputs), upstream, retain_graph=True)
    kept = [x.clone() for x in first]
    second = torch.autograd.grad(outputs, leaves(inputs), upstream)
    assert_same_bits(given, before)
    assert_same_bits(first, kept)
    assert_same_bits(second, kept)
    assert_same_bits(run(op, inputs), [*outputs, *kept])


@every_op
def test_strides(device, op):
    inputs = op.make(device, torch.float64)
    views = [x.detach().repeat_interleave(2, -1)[..., ::2].requires_grad_(x.requires_grad) for x in inputs]
    ones = [torch.ones_like(y) for y in op(*inputs)]
    stride_0 = [y.new_ones(()).expand(y.shape) for y in ones]  # as from `.sum().backward()`
    torch.testing.assert_close(run(op, views, stride_0), run(op, inputs, ones), rtol=1e-12, atol=1e-12)


@sampled_ops
def test_a_gradient_that_is_zero_and_has_no_memory(kernel_device, op):
    inputs = op.make(kernel_device)
    gradients = torch.autograd.grad([y.sgn().sum() for y in op(*inputs)], leaves(inputs))
    assert not any(x.any() for x in gradients)


@sampled_ops
def test_results_of_collectives_as_inputs_and_gradients(kernel_device, op):
    pending = pytest.importorskip("torch.distributed._functional_collectives").AsyncCollectiveTensor
    inputs = op.make(kernel_device)
    want = run(op, inputs)
    upstream = [pending(dy) for dy in upstream_for(want[: -len(leaves(inputs))])]
    x = pending(inputs[0].detach()).requires_grad_()
    assert_same_bits(run(op, [x, *inputs[1:]], upstream), want)


@every_op
@pytest.mark.parametrize("empty", [{"tokens": 0}, {"batch": 0}], ids=["tokens", "batch"])
def test_no_tokens(device, op, empty):
    inputs = op.make(device, BF16, **empty)
    results = run(op, inputs)
    assert not any(x.any() for x in results)
    assert [x.shape for x in results[-len(leaves(inputs)) :]] == [x.shape for x in leaves(inputs)]


@every_op
def test_each_gradient_alone(device, op):
    inputs = op.make(device, torch.float64)
    upstream = upstream_for(op(*inputs))
    for leaf, want in zip(leaves(inputs), run(op, inputs)[len(upstream) :], strict=True):
        outputs = op(*[x if x is leaf else x.detach() for x in inputs])
        used = [(y, dy) for y, dy in zip(outputs, upstream, strict=True) if y.requires_grad]
        (got,) = torch.autograd.grad([y for y, _ in used], leaf, [dy for _, dy in used])
        torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-12)


@contextmanager
def gradients_asked_for_in_inference_mode():
    with torch.inference_mode(), torch.enable_grad():
        yield


@sampled_ops
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, gradients_asked_for_in_inference_mode])
def test_without_gradients(device, op, mode):
    inputs = op.make(device)
    with mode():
        outputs = op(*inputs)
    assert not any(y.requires_grad for y in outputs)
    torch.testing.assert_close(outputs, op(*inputs))


@every_op
def test_other_derivatives_raise(op):
    inputs = op.make("cpu")
    outputs = op(*inputs)
    upstream = [dy.requires_grad_(op.name == "rope") for dy in upstream_for(outputs)]  # RoPE is linear
    first = torch.autograd.grad(outputs, inputs[0], upstream, create_graph=True)[0]
    assert_same_bits(first, run(op, inputs)[len(outputs)])
    with pytest.raises(RuntimeError, match="no second derivative"):
        (first.square().sum() + inputs[0].sum()).backward(retain_graph=True)
    if op.name != "rope":  # its gradient does not depend on its input
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(first.square().sum() + inputs[0].sum(), inputs[0])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"gradbook.*\(jvp\)"):
        x, *others = (x.detach() for x in inputs)
        op(forward_ad.make_dual(x, torch.ones_like(x)), *others)


@every_op
def test_torch_func_and_batched_gradients_are_refused_by_name(kernel_device, op):
    x, *others = op.make(kernel_device)
    for transform in torch.func.grad, torch.func.jacrev, torch.func.jacfwd:
        with pytest.raises(NotImplementedError, match=r"gradbook's \w+ does not support torch\.func"):
            transform(lambda x: op(x, *others)[0].sum())(x)
    with pytest.raises(NotImplementedError, match=r"does not support torch\.func"):
        torch.vmap(lambda x: op(x, *others))(x[None])
    y = op(x, *others)[0]
    backward, batch = partial(torch.autograd.grad, y, x, retain_graph=True), y.new_ones(2, *y.shape)
    for batched in partial(backward, is_grads_batched=True), torch.vmap(backward):
        with pytest.raises(NotImplementedError, match="does not support batched gradients"):
            batched(batch)


@every_op
def test_autocast(device, op):
    inputs = op.make(device)
    with torch.autocast(device.type, BF16):
        got = run(op, inputs)
    n = len(got) - len(leaves(inputs))
    assert all(x.dtype == torch.float32 for x in got[n:])
    if not op.has_products:
        assert_same_bits(got, run(op, inputs))
    elif op.is_loss:
        operands = [x.requires_grad or "teacher" in kind for x, kind in zip(inputs, op.inputs, strict=True)]

        def by_hand(*xs):
            return op(*[x.to(BF16) if cast else x for x, cast in zip(xs, operands, strict=True)])

        assert_same_bits(got, run(by_hand, inputs))
    else:
        assert got[0].dtype == BF16


@sampled_ops
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kernel_device, op, reentrant):
    inputs = op.make(kernel_device, BF16)
    want = run(op, inputs)
    outputs = checkpoint(lambda *xs: tuple(op(*xs)), *inputs, use_reentrant=reentrant)
    torch.autograd.backward(outputs, upstream_for(outputs))
    assert_same_bits([x.grad for x in leaves(inputs)], want[len(outputs) :])


@sampled_ops
@pytest.mark.parametrize("mutation", [False, True])
def test_selective_checkpointing_that_keeps_every_matmul(device, op, mutation):
    def policy(ctx, function, *args, **kwargs):
        keeps = function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    def region(*xs):  # its backward needs the op's outputs
        return [y.tanh() for y in op(*xs)]

    inputs = op.make(device)
    contexts = partial(create_selective_checkpoint_contexts, policy, allow_cache_entry_mutation=mutation)
    got = run(partial(checkpoint, region, use_reentrant=False, context_fn=contexts), inputs)
    assert_same_bits(got, run(region, inputs))


@sampled_ops
@pytest.mark.parametrize("layout", ["stepped", "reversed"])
def test_a_saved_tensor_hook_may_return_other_strides(device, op, layout):
    def unpack(x):
        if layout == "stepped":
            return torch.stack([x, torch.full_like(x, 7)], -1)[..., 0]
        backwards = list(reversed(range(x.ndim)))
        return x.permute(backwards).contiguous().permute(backwards)

    inputs = op.make(device, torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        outputs = op(*inputs)
    upstream = upstream_for(outputs)
    got = torch.autograd.grad(outputs, leaves(inputs), upstream)
    torch.testing.assert_close(got, run(op, inputs)[len(outputs) :], rtol=1e-12, atol=1e-12)


@every_op
def test_backward_keeps_forwards_backend(kernel_device, op):
    from gradbook.runtime import interpreter, launch

    inputs, launches = op.make(kernel_device, BF16), []
    fused = op(*inputs)
    with gb.backend("reference"):
        plain = op(*inputs)

    def spy(kernel, grid, *args, **kwargs):
        launches.append(kernel)
        (kernel[grid] if inputs[0].is_cuda else partial(interpreter.interpret, kernel, grid))(*args, **kwargs)

    with launch.redirect(launch.card(inputs[0]), spy):
        torch.autograd.backward(plain, upstream_for(plain))
        assert not launches
        with gb.backend("reference"):
            torch.autograd.backward(fused, upstream_for(fused))
        assert launches


@every_op
def test_an_output_can_be_changed_in_place(op):
    inputs = op.make("cpu")
    want = run(op, inputs)
    outputs = op(*inputs)
    outputs[0] += 1
    if op.name.startswith("attention"):  # it saves its output, as PyTorch's attention does
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(outputs, leaves(inputs), upstream_for(outputs))
        return
    assert_same_bits(
        torch.autograd.grad(outputs, leaves(inputs), upstream_for(outputs)), want[len(outputs) :]
    )


@every_op
def test_wrong_devices_and_dtypes_are_named(op):
    inputs = op.make("cpu")
    for i, x in itertools.islice(enumerate(inputs), 1, None):
        with pytest.raises(ValueError, match="is on device meta"):
            op(*inputs[:i], x.to("meta"), *inputs[i + 1 :])
    with pytest.raises(TypeError, match=r"has dtype torch\.int64"):
        op(inputs[0].long(), *inputs[1:])
    with gb.backend("triton"), pytest.raises(ValueError, match="backend 'triton' needs"):
        op(*inputs)


def test_backends(monkeypatch):
    x = torch.ones(2)
    with pytest.raises(ValueError, match="name is 'cuda'"), gb.backend("cuda"):
        pass
    monkeypatch.setattr(backends, "HAS_TRITON", True)
    with gb.backend("interpret"):
        with pytest.raises(KeyError), gb.backend("reference"):
            assert not backends.use_triton(x)
            raise KeyError
        assert backends.use_triton(x)
        monkeypatch.setattr(backends, "HAS_TRITON", False)
        with pytest.raises(ValueError, match="needs Triton, which is not installed"):
            gb.logsumexp(x)
    assert not backends.use_triton(x)

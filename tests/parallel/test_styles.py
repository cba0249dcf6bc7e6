"""The two styles on two processes, against float64 autograd on the definition in one."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import gradbook as gb
from gradbook.backends import HAS_TRITON
from gradbook.parallel import LinearLossParallel, VocabParallelLoss
from gradbook_reference.linear_cross_entropy import definition
from two_ranks import pair, whole  # noqa: F401

# ruff: noqa: F811

STYLES = {"tokens": LinearLossParallel, "vocab": VocabParallelLoss}
PLACEMENTS = {  # of hidden, weight, bias and target
    "tokens": (Shard(1), Replicate(), Replicate(), Shard(1)),
    "vocab": (Replicate(), Shard(0), Shard(0), Replicate()),
}
HOW = ("schedule", "path", "workspace_bytes", "skip_ignored", "accumulate_fp32", "return_stats")
EVERYTHING = {
    "label_smoothing": 0.1,
    "class_weights": True,
    "token_weights": True,
    "logit_scale": 0.7,
    "softcap": 3.0,
    "z_loss": 0.01,
    "excluded_class": 9,
    "return_stats": True,
}
OPTIONS = [{}, *({name: value} for name, value in EVERYTHING.items()), {"l2warp": 0.3}, EVERYTHING]
styles = pytest.mark.parametrize("style", STYLES)


def batch(length=5, vocab=11, width=8, dtype=torch.float64, device="cpu"):
    """Shards of 3 and 2 positions, or 6 and 5 classes. The counted tokens fall 5 to 2."""
    floats = [
        torch.randn(shape).to(device, dtype) for shape in ((2, length, width), (vocab, width), (vocab,))
    ]
    target = torch.tensor([[0, 10, 5, -100, 6], [-100, 7, 3, 10, -100]], device=device)[:, :length]
    return *floats, target.clamp(max=vocab - 1)


def with_tensors(options, weight, target):
    options = dict(options)
    if options.get("class_weights") is True:
        options["class_weights"] = torch.rand(len(weight)).to(weight) + 0.1
    if options.get("token_weights") is True:
        options["token_weights"] = torch.randn(target.shape).to(weight)
    return options


def spread(mesh, style, **options):
    return parallelize_module(gb.nn.LinearCrossEntropyLoss(**options), mesh, STYLES[style]())


def expected(inputs, options, upstream):
    hidden, weight, bias = leaves = [x.detach().double().requires_grad_() for x in inputs[:3]]
    formula = {name: value for name, value in options.items() if name not in HOW}
    loss = definition(hidden, weight, inputs[3], bias=bias, **formula)
    return loss.detach(), *torch.autograd.grad(loss, leaves, upstream)


def close(got, wanted, tolerance=1e-11):
    torch.testing.assert_close(whole(got).to(wanted.dtype), wanted, rtol=tolerance, atol=tolerance)


def compare(
    mesh, style, options, inputs=None, placements=None, needs=(True,) * 3, wrap=None, tolerance=1e-11
):
    """A step on DTensors: the loss, the report, and the gradients with their placements."""
    inputs = inputs or batch()
    options = with_tensors(options, inputs[1], inputs[3])
    placed = [
        distribute_tensor(x, mesh, [p]) for x, p in zip(inputs, placements or PLACEMENTS[style], strict=True)
    ]
    hidden, weight, bias = leaves = [x.requires_grad_(n) for x, n in zip(placed[:3], needs, strict=True)]
    module = spread(mesh, style, **options)
    loss = (wrap(module) if wrap else module)(hidden, weight, placed[3], bias)
    if options.get("return_stats"):
        loss, stats = loss
        alone = gb.linear_cross_entropy(*inputs[:2], inputs[3], bias=inputs[2], **options)[1]
        for got, wanted in zip(stats, alone, strict=True):
            assert got.dtype == wanted.dtype
            close(got, wanted, tolerance)
    assert isinstance(loss, DTensor) == (style == "tokens" and options.get("reduction") == "none")
    upstream = torch.randn(loss.shape, dtype=torch.float32).to(loss.device, torch.float64)
    value, *gradients = expected(inputs, options, upstream)
    close(loss, value, tolerance)
    if any(needs):
        whole(loss).backward(upstream.to(loss.dtype))
    for leaf, wanted in zip(leaves, gradients, strict=True):
        if leaf.requires_grad:
            assert (leaf.grad.placements, leaf.grad.dtype) == (leaf.placements, leaf.dtype)
            close(leaf.grad, wanted, tolerance)
        else:
            assert leaf.grad is None


@styles
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_option(pair, style, reduction):
    for options in OPTIONS:
        if reduction != "none" or "l2warp" not in options:
            pair(compare, style, options | {"reduction": reduction})


@styles
@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "recompute", "l2warp": 0.3} | EVERYTHING,
        {"skip_ignored": False},
        {"accumulate_fp32": True},
        {"path": "fast", "z_loss": 0.01, "softcap": 3.0},
        {"workspace_bytes": 2000},
    ],
)
def test_every_way_to_run(pair, style, options):
    pair(compare, style, options)


def interpreted(mesh, style):
    with gb.backend("interpret"):
        compare(mesh, style, EVERYTHING | {"l2warp": 0.3})
        compare(mesh, style, {"path": "fast", "z_loss": 0.01})


@styles
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_the_kernels(pair, style):
    pair(interpreted, style)


def frozen(mesh, style):
    for needs in itertools.product([False, True], repeat=3):
        compare(mesh, style, {}, needs=needs)


@styles
def test_any_inputs_may_be_frozen(pair, style):
    pair(frozen, style)


def short_of_work(mesh, style):
    hidden, weight, bias, target = batch()
    on_one_rank = target.masked_fill(torch.arange(5) >= 3, -100)
    masked = bias.masked_fill(torch.arange(11) >= 6, -math.inf)
    for options in {}, EVERYTHING | {"l2warp": 0.3}, {"reduction": "none"}:
        compare(mesh, style, options, (hidden, weight, bias, on_one_rank))
        compare(mesh, style, options, (hidden, weight, bias, torch.full_like(target, -100)))
        compare(mesh, style, options, batch(length=1))  # rank 1 has no token
        compare(mesh, style, options, batch(length=0))
    compare(mesh, style, {"z_loss": 0.1, "return_stats": True}, batch(vocab=1))  # rank 1 has no class
    compare(mesh, style, {}, (hidden, weight, masked, target.clamp(max=5)))  # its logits are all −∞
    only_excluded = {"excluded_class": 2, "label_smoothing": 0.1, "l2warp": 0.3, "return_stats": True}
    compare(mesh, style, only_excluded, (*batch(vocab=3)[:3], target.clamp(max=1)))
    tied = torch.zeros_like(weight), torch.ones_like(bias)  # the first of equal maxima is on rank 0
    compare(mesh, style, {"l2warp": 0.3, "return_stats": True}, (hidden, *tied, target))


@styles
def test_a_rank_with_nothing_to_do(pair, style):
    pair(short_of_work, style)


def misplaced(mesh, style):
    compare(mesh, style, EVERYTHING, placements=[Replicate()] * 4)
    compare(mesh, style, EVERYTHING, placements=[Shard(0)] * 4)
    compare(mesh, style, {}, placements=[Shard(1), Shard(0), Shard(0), Replicate()])
    compare(mesh, style, {}, placements=[Shard(2), Shard(1), Replicate(), Shard(1)])

    inputs = batch()
    half = (inputs[0] / 2).requires_grad_()
    weight, bias = [distribute_tensor(x, mesh, [Shard(0)]) for x in inputs[1:3]]
    options = with_tensors({"class_weights": True, "token_weights": True}, inputs[1], inputs[3])
    module = spread(mesh, style, class_weights=distribute_tensor(options["class_weights"], mesh, [Shard(0)]))
    token_weights = distribute_tensor(options["token_weights"], mesh, [Shard(1)])
    loss = module(
        DTensor.from_local(half, mesh, [Partial()]), weight, inputs[3], bias, token_weights=token_weights
    )
    loss.backward()
    value, dx, *_ = expected(inputs, options, None)
    close(loss, value)
    close(half.grad, dx)


@styles
def test_other_placements_are_redistributed(pair, style):
    pair(misplaced, style)


def plain(mesh, style, cut, whole_target, reduction):
    """Rank 0 has the first `cut` positions or classes, and rank 1 the others."""
    mine = slice(cut, None) if mesh.get_local_rank() else slice(cut)
    tokens, classes = ((slice(None), mine), slice(None)) if style == "tokens" else (slice(None), mine)
    inputs = batch()
    options = EVERYTHING | {
        "reduction": reduction,
        "return_stats": False,
        "l2warp": 0.3 * (reduction != "none"),
    }
    options = with_tensors(options, inputs[1], inputs[3])
    upstream = torch.randn(inputs[3].shape if reduction == "none" else (), dtype=torch.float64)
    value, *gradients = expected(inputs, options, upstream)
    if reduction == "none":
        value, upstream = value[tokens], upstream[tokens]
    parts = tokens, classes, classes
    hidden, weight, bias = leaves = [
        x[at].clone().requires_grad_() for x, at in zip(inputs[:3], parts, strict=True)
    ]
    labelled = slice(None) if whole_target else tokens
    token_weights = options.pop("token_weights")[labelled]
    module = copy.deepcopy(spread(mesh, style, **options))
    loss = module(hidden, weight, inputs[3][labelled], bias=bias, token_weights=token_weights)
    loss += 0  # as a model adds an auxiliary loss
    close(loss, value)
    for _ in range(2):
        got = torch.autograd.grad(loss, leaves, upstream, retain_graph=True)
        for gradient, wanted, at in zip(got, gradients, parts, strict=True):
            assert type(gradient) is torch.Tensor
            close(gradient, wanted[at])


@pytest.mark.parametrize(
    ("style", "whole_target", "cuts"),
    [("tokens", False, [0, 1, 5]), ("tokens", True, [0, 1, 5]), ("vocab", True, [0, 2, 11])],
)
def test_plain_tensors_cut_anywhere(pair, style, whole_target, cuts):
    for cut, reduction in itertools.product(cuts, ["mean", "none"]):
        pair(plain, style, cut, whole_target, reduction)


def flat_tokens(mesh):
    hidden, weight, bias, target = batch()
    inputs = hidden.flatten(0, 1), weight, bias, target.flatten()
    sharded = distribute_tensor(inputs[0], mesh, [Shard(0)])
    style = LinearLossParallel(sequence_dim=-2, use_local_output=True)
    module = parallelize_module(gb.nn.LinearCrossEntropyLoss(reduction="none"), mesh, style)
    value = expected(inputs, {"reduction": "none"}, torch.ones(10))[0]
    close(module(sharded, weight, inputs[3], bias), value.chunk(2)[mesh.get_local_rank()])


def test_another_dimension_and_local_output(pair):
    pair(flat_tokens)


def after_a_rowwise_layer(mesh, style):
    x, weight, bias, target = batch(length=4)
    layer = torch.nn.Linear(8, 8, dtype=torch.float64)
    wanted = definition(layer(x), weight, target, bias=bias)
    (gradient,) = torch.autograd.grad(wanted, layer.weight)
    layouts = {"input_layouts": Replicate(), "output_layouts": PLACEMENTS[style][0]}
    parallelize_module(layer, mesh, RowwiseParallel(**layouts))
    weight, bias = [distribute_tensor(x, mesh, [Shard(0)]) for x in (weight, bias)]
    loss = spread(mesh, style)(layer(x), weight, target, bias)
    loss.backward()
    close(loss, wanted)
    close(layer.weight.grad, gradient)


@styles
def test_hidden_states_that_are_still_on_their_way(pair, style):
    pair(after_a_rowwise_layer, style)


def rounded_once(mesh, autocast):
    """p = (⅓, ⅓ | ⅓) and y = 0: the ranks' terms of dX are −85.3 and 86, where bfloat16 steps by ½."""
    dtype = torch.float32 if autocast else torch.bfloat16
    hidden = torch.zeros(1, 1, dtype=dtype, requires_grad=True)
    weight = torch.tensor([[256.0], [256.0], [258.0]], dtype=dtype)
    with torch.autocast("cpu", enabled=autocast):
        loss = spread(mesh, "vocab")(hidden, distribute_tensor(weight, mesh, [Shard(0)]), torch.tensor([0]))
    loss.backward()
    assert (loss.dtype, hidden.grad.dtype) == (torch.float32, dtype)
    assert hidden.grad.item() == torch.tensor(2 / 3).bfloat16().item()


@pytest.mark.parametrize("autocast", [False, True])
def test_dx_is_summed_over_ranks_before_it_is_rounded(pair, autocast):
    pair(rounded_once, autocast)


def sixteen_bits(mesh, style, dtype):
    compare(mesh, style, {"z_loss": 0.01}, batch(dtype=dtype), tolerance=torch.finfo(dtype).eps)


@styles
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(pair, style, dtype):
    pair(sixteen_bits, style, dtype)


def compiled(mesh, style):
    options = {"z_loss": 0.01, "class_weights": True}
    compare(mesh, style, options, wrap=lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))


@styles
def test_compiled(pair, style):
    pair(compiled, style)


def messages(mesh):
    sent = []

    class Listen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "c10d" in func.namespace and "wait" not in func.__name__:
                sent.append(args[0].numel())
            return func(*args, **(kwargs or {}))

    hidden, weight, _, target = batch(vocab=500)
    weight += mesh.get_local_rank()
    with Listen():
        spread(mesh, "vocab")(hidden.requires_grad_(), weight.requires_grad_(), target).backward()
    # A width; two rows of the weight; a label and three statistics; dX.
    assert sent == [1, weight[:2].numel(), 4 * target.numel(), hidden.numel()]


def test_no_message_grows_with_the_vocabulary(pair):
    pair(messages)


def refusals(mesh):
    hidden, weight, _, target = batch()
    rank = mesh.get_local_rank()
    with pytest.raises(TypeError, match="the module is a Linear"):
        parallelize_module(torch.nn.Linear(2, 2), mesh, LinearLossParallel())
    with pytest.raises(ValueError, match="replaced already"):
        parallelize_module(spread(mesh, "tokens"), mesh, VocabParallelLoss())
    with pytest.raises(ValueError, match="sequence_dim is 1"):
        spread(mesh, "tokens")(hidden[0], weight, target[0])
    with pytest.raises(ValueError, match="this rank's length, 5, or that of all ranks together, 10"):
        spread(mesh, "tokens")(hidden, weight, target[:, :4])
    with pytest.raises(ValueError, match="schedule is 'precompute'"):
        spread(mesh, "vocab", schedule="precompute")(hidden, weight, target)
    with pytest.raises(ValueError, match=r"\[11, 11\] rows of weight.*vocab_size, 11"):
        parallelize_module(gb.nn.LinearCrossEntropyLoss(), mesh, VocabParallelLoss(vocab_size=11))(
            hidden, weight, target
        )
    with pytest.raises(ValueError, match=r"every rank has the same weight.*vocab_size=22"):
        spread(mesh, "vocab")(hidden, weight, target)
    zeros = spread(mesh, "vocab")(hidden, weight * 0, target)
    torch.testing.assert_close(zeros.exp().item(), 22.0)
    with pytest.raises(RuntimeError, match="target differs between ranks"):
        spread(mesh, "vocab")(hidden, weight + rank, target.roll(rank))
    with pytest.raises(RuntimeError, match="the shards of weight"):
        spread(mesh, "vocab")(hidden, DTensor.from_local(weight.chunk(2)[rank], mesh, [Shard(0)]), target)
    grid = dist.init_device_mesh("cpu", (1, 2))
    for style in STYLES:
        with pytest.raises(ValueError, match="weight is on DeviceMesh"):
            spread(mesh, style)(hidden, distribute_tensor(weight, grid, [Replicate(), Shard(0)]), target)
        with pytest.raises(ValueError, match="the label 99"):
            spread(mesh, style, class_weights=torch.ones(11 * (1 + (style == "vocab"))))(
                hidden, weight + rank, target * 0 + 99
            )
        with pytest.raises(ValueError, match="l2warp needs a scalar loss"):
            spread(mesh, style, l2warp=0.1, reduction="none")(hidden, weight, target)
        with pytest.raises(ValueError, match="token_weights requires grad"):
            spread(mesh, style)(hidden, weight, target, token_weights=torch.ones(2, 5, requires_grad=True))
        with pytest.raises(ValueError, match="workspace_bytes is 1,"):
            spread(mesh, style, workspace_bytes=1)(hidden, weight, target)
        with pytest.raises(TypeError, match="hidden is of type list"):
            spread(mesh, style)([1.0], weight, target)


def test_refusals_name_their_cause(pair):
    pair(refusals)


def plain_ops(mesh):
    x, square, row, y = torch.randn(4, 4), torch.randn(4, 4), torch.rand(4), torch.arange(4)
    head = {"hidden": x, "weight": square, "bias": row}
    weights = {"class_weights": row, "token_weights": row}
    heads = {"q": x.expand(2, 2, 4, 4), "k": x.expand(2, 2, 4, 4), "cos": x, "sin": x}
    tokens, gates = x.expand(1, 4, 4, 4), x.abs()[None]
    ends = torch.tensor([0, 1, 3, 4], dtype=torch.int32)
    mixed = {"q": tokens, "k": tokens, "v": tokens, "cu_seqlens": ends}
    stacks = {"gate_up": torch.randn(4, 8, 4), "down": torch.randn(4, 4, 4)}
    stacks |= {"gate_up_bias": torch.randn(4, 8), "down_bias": square}
    calls = {
        gb.attention: mixed | {"sinks": row},
        gb.gated_delta_rule: mixed | {"g": -gates, "beta": gates},
        gb.causal_conv1d: {"x": x[None], "weight": square, "bias": row, "cu_seqlens": ends},
        gb.gated_rms_norm: {"x": x, "gate": x, "weight": row},
        gb.experts: {"x": x, "ids": y.expand(4, 4), "scores": x} | stacks,
        gb.clamped_swiglu: {"gate": x, "up": x},
        gb.fp8_linear: {"x": torch.randn(4, 16), "weight": torch.randn(16, 16), "bias": torch.randn(16)},
        gb.rms_norm: {"x": x, "weight": row},
        gb.add_rms_norm: {"x": x, "residual": x, "weight": row},
        gb.rope: heads,
        gb.rms_norm_rope: heads | {"q_weight": row, "k_weight": row},
        gb.swiglu: {"gate": x, "up": x},
        gb.geglu: {"gate": x, "up": x},
        gb.situ_glu: {"gate": x, "up": x},
        gb.glu_linear: {"gate": x, "up": x, "weight": square, "bias": row},
        gb.tiled_mlp: {"x": x, "gate_weight": square, "up_weight": square, "down_weight": square},
        gb.logsumexp: {"x": x},
        gb.cross_entropy: {"logits": x, "target": y} | weights,
        gb.linear_cross_entropy: head | {"target": y} | weights,
        gb.linear_logprobs: head | {"target": y},
        gb.linear_token_stats: head | {"target": y},
        gb.causal_lm_loss: head | {"labels": y} | weights,
        gb.lora_linear: {"x": x, "weight": square, "a": square, "b": square, "bias": row},
        gb.linear_soft_cross_entropy: head | {"ids": y.expand(4, 4), "probs": x.abs()},
        gb.linear_divergence: head | {f"teacher_{name}": t for name, t in head.items()} | {"mask": y > 0},
    }
    assert {op.__name__ for op in calls} == {name for name in gb.__all__ if name.islower()} - {
        "backend",
        "launch",
        "nn",
        "optim",
    }
    for op, arguments in calls.items():
        op(**arguments)
        for name, placement in itertools.product(arguments, [Shard(0), Replicate()]):
            sharded = distribute_tensor(arguments[name].contiguous(), mesh, [placement])
            with pytest.raises(TypeError, match=f"{name} is a DTensor"):
                op(**arguments | {name: sharded})


def test_a_plain_op_refuses_a_dtensor_in_any_argument(pair):
    pair(plain_ops)


@pytest.mark.gpu
def test_one_rank_on_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cuda", (1,))
        for style in STYLES:
            for options in {}, {"reduction": "none"}, EVERYTHING | {"l2warp": 0.3}:
                compare(mesh, style, options, batch(dtype=torch.float32, device="cuda"), tolerance=1e-5)
            inputs = batch(vocab=300, dtype=torch.bfloat16, device="cuda")
            compare(mesh, style, {"z_loss": 0.01}, inputs, tolerance=4 * torch.finfo(torch.bfloat16).eps)
    finally:
        dist.destroy_process_group()

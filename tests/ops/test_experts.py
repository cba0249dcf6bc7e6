"""`gb.experts` against autograd on its definition, in float64."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradbook as gb
from gradbook.measure.memory import shapes_only
from gradbook.ops.experts.experts import mixture
from gradbook.ops.experts.stack import Stack
from gradbook.ops.linear.description import Adapter
from gradbook_reference import experts
from gradbook_reference.experts import Layer, definition
from gradbook_reference.four_bit import dequantise_stack, mxfp4_stack, quantise_stack
from gradbook_reference.glu import SWIGLU, UNITS, Unit, clamped

BF16, F64 = torch.bfloat16, torch.float64


def draw(device, dtype=F64, tokens=9, hidden=24, width=10, experts=3, top=2, rank=0, bias=False):
    """Inputs by name. Expert 1 gets no token, some slots name no expert, and a token names one twice."""

    def normal(*shape, dtype=dtype):
        return (torch.randn(shape) * shape[-1] ** -0.5).to(device, dtype)

    ids = torch.randint(experts + 1, (tokens, top))
    ids[ids == 1] = 0
    ids[0], ids[1] = experts - 1, experts
    t = {"x": normal(tokens, hidden) * hidden**0.5, "scores": normal(tokens, top)}
    for name, out, features in ("gate_up", 2 * width, hidden), ("down", hidden, width):
        t[name] = normal(experts, out, features)
        if bias:
            t[f"{name}_bias"] = normal(experts, out)
        if rank:  # packed as PEFT packs them
            wide = torch.promote_types(dtype, torch.float32)
            t[f"{name}_a"] = normal(experts, rank, features, dtype=wide)
            t[f"{name}_b"] = normal(out, experts * rank, dtype=wide).view(out, rank, experts).permute(2, 0, 1)
    return ids.to(device), t


def layers(t):
    return [
        Layer(t[name], t.get(f"{name}_bias"), t.get(f"{name}_a"), t.get(f"{name}_b"), scale)
        for name, scale in (("gate_up", 2.0), ("down", 0.5))
    ]


def ours(ids, t, *options):
    stacks = [Stack(w, bias, () if a is None else (Adapter(a, b, s),)) for w, bias, a, b, s in layers(t)]
    return mixture(t["x"], ids, t["scores"], *stacks, *options)


def theirs(ids, t, *options):
    return definition(t["x"], ids, t["scores"], *layers(t), *options)


def results(function, ids, t, *options, dtype=None):
    floats = {k: v.detach().to(dtype or v.dtype).requires_grad_() for k, v in t.items() if torch.is_tensor(v)}
    y = function(ids, t | floats, *options)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(BF16).to(y)
    return dict(zip(["y", *floats], [y, *torch.autograd.grad(y, list(floats.values()), dy)], strict=True))


@contextmanager
def nan_in_new_tensors():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def check(ids, t, *options):
    """Within three roundings of the largest value: gate and up, the unit's output, and the result."""
    with nan_in_new_tensors():
        got = results(ours, ids, t, *options)
    dtype = t["x"].dtype
    rounding = max(torch.finfo(dtype).eps, 1e-6 if dtype == torch.float32 else 1e-13)
    for name, want in results(theirs, ids, t, *options, dtype=F64).items():
        assert got[name].dtype == t.get(name, t["x"]).dtype
        error = (got[name] - want).abs().max()
        assert error <= 3 * rounding * want.abs().max(), name
    return got


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("activation", UNITS)
def test_every_unit_with_biases(device, activation, interleaved):
    check(*draw(device, bias=True), Unit(activation, 0.7, 1.1, 1.7, 1.0), interleaved)


@pytest.mark.parametrize("dtype", [F64, torch.float32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_runs_longer_than_a_tile_with_adapters(device, dtype, transposed):
    ids, t = draw(device, dtype, tokens=150, hidden=136, width=72, rank=4, bias=True)
    if transposed:
        t |= {name: t[name].mT.contiguous().mT for name in ("gate_up", "down")}
    got = check(ids, t)
    assert all(got[name].stride() == t[name].stride() for name in t)  # so that autograd copies nothing


def test_a_run_of_more_tiles_than_a_group(kernel_device):
    ids, t = draw(kernel_device, BF16, tokens=700, hidden=136, width=8, experts=2)
    check(torch.zeros_like(ids), t)


@pytest.mark.parametrize("transposed", [False, True])
def test_long_runs_in_jobs_of_two_blocks(kernel_device, transposed, monkeypatch):
    hidden = 320 if torch.device(kernel_device).type == "cuda" else 160
    ids, t = draw(kernel_device, BF16, tokens=170, hidden=hidden, width=hidden // 2, rank=4, bias=True)
    if transposed:
        t |= {name: t[name].mT.contiguous().mT for name in ("gate_up", "down")}
    monkeypatch.setattr("gradbook.fused.grouped.LONG_RUN", 100)
    check(ids, t, clamped(), True)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [512, 4096])
def test_an_h100_overlaps_the_products_of_gpt_oss(tokens):
    """Where ptxas cannot prove that it may, it silently waits after each one."""
    offline = pytest.importorskip("gradbook.runtime.offline")
    with gb.backend("interpret"), shapes_only(), offline.compile_for("sm90") as launches:
        x, scores = torch.empty(tokens, 2880, dtype=BF16), torch.empty(tokens, 4)
        stacks = [torch.empty(32, 2880, out, dtype=BF16).mT for out in (5760, 2880)]
        gb.experts(x.requires_grad_(), scores.long(), scores, *stacks).backward(x.detach())
    codes = [launch.cuobjdump("-sass") for launch in launches if launch.name == "product_kernel"]
    assert ["HGMMA.64x64x16" in code for code in codes] == [False, tokens == 4096] * 2
    for code in codes:
        assert code.count("WARPGROUP.DEPBAR") < code.count("HGMMA")


@pytest.mark.gpu
@pytest.mark.parametrize("far", ["weights", "gradient"])
def test_offsets_past_32_bits(far):
    """The last of 1,025 experts gets every token. Its matrix starts at element 2³¹."""
    ids, t = draw("cuda", BF16, tokens=300, hidden=2048, width=512, experts=1)
    if far == "weights":
        gate_up = t["gate_up"].new_empty(1025, 1024, 2048)
        gate_up[-1] = t["gate_up"][0]
    else:
        gate_up = t["gate_up"].expand(1025, -1, -1).requires_grad_()

    def run(gate_up):
        x, last = t["x"].requires_grad_(), torch.full_like(ids, len(gate_up) - 1)
        y = gb.experts(x, last, t["scores"], gate_up, gate_up.detach()[:, :512].mT)
        return y, *torch.autograd.grad(y, [x] if far == "weights" else [gate_up], x)

    (y, gradient), want = run(gate_up), run(gate_up[-1:])
    if far == "gradient":
        assert gradient[:-1].amin() == gradient[:-1].amax() == 0
        gradient = gradient[-1:]
    for got, alone in zip((y, gradient), want, strict=True):  # a lone expert may take another kernel
        assert (got - alone).abs().max() <= torch.finfo(BF16).eps * alone.abs().max()


@pytest.mark.parametrize("rank", [1, 70])
def test_ranks(device, rank):
    check(*draw(device, BF16, hidden=72, rank=rank))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm86", "sm90"])
@pytest.mark.parametrize("rank", [32, 64, 128])
def test_float32_adapters_of_any_rank_fit_in_shared_memory(arch, rank):
    pytest.importorskip("triton")
    from gradbook.runtime import offline

    with gb.backend("interpret"), shapes_only(), offline.compile_for(arch) as launches:
        x, scores, gate_up, down = (
            torch.empty(shape, dtype=BF16) for shape in [(64, 512), (64, 2), (4, 512, 512), (4, 512, 256)]
        )
        a, b = (torch.empty(shape, requires_grad=True) for shape in [(4, rank, 512), (4, 512, rank)])
        y = gb.experts(x.requires_grad_(), scores.long(), scores, gate_up, down, gate_up_lora=(a, b))
        y.backward(x.detach())
    assert max(launch.kernel.metadata.shared for launch in launches) <= offline.TARGETS[arch].shared_bytes


def test_several_adapters_add_up(device):
    ids, t = draw(device, rank=3)

    def split(ids, t):
        stacks = [
            Stack(w, None, (Adapter(a[:, :1], b[..., :1] * 2, s / 2), Adapter(a[:, 1:], b[..., 1:], s)))
            for w, _, a, b, s in layers(t)
        ]
        return mixture(t["x"], ids, t["scores"], *stacks)

    torch.testing.assert_close(results(split, ids, t), results(theirs, ids, t))


def test_the_public_arguments_reach_the_op():
    ids, t = draw("cpu", rank=2, bias=True)
    gate_up, down = (layer._replace(scale=3.0) for layer in layers(t))
    y = gb.experts(
        t["x"], ids, t["scores"], gate_up.weight, down.weight, gate_up_bias=gate_up.bias, down_bias=down.bias,
        interleaved=True, activation="clamped_swiglu", limit=0.5, alpha=1.2, up_offset=0.3,
        gate_up_lora=gate_up[2:4], down_lora=down[2:4], lora_scale=3.0,
    )  # fmt: skip
    want = definition(t["x"], ids, t["scores"], gate_up, down, clamped(0.5, 1.2, 0.3), True)
    torch.testing.assert_close(y, want)


@pytest.mark.parametrize("sizes", [{}, {"dtype": BF16, "hidden": 80, "width": 80}], ids=["narrow", "wide"])
def test_nan_stays_with_its_token_and_its_experts(device, sizes):
    ids, t = draw(device, bias=True, rank=2, **sizes)
    want = results(ours, ids, t)
    t["x"][:2] = t["scores"][ids == 3] = t["gate_up"][1] = t["down"][1] = torch.nan
    got = results(ours, ids, t)  # token 0 goes to expert 2 alone, and token 1 to none
    for name in t:
        clean = slice(1, None) if name in ("x", "scores") else slice(2)
        torch.testing.assert_close(got[name][clean], want[name][clean], rtol=0, atol=0)
    assert got["y"][0].isnan().all() and not got["y"][1].any() and not got["scores"][ids == 3].any()


@pytest.mark.parametrize(("tokens", "top", "experts"), [(1, 1, 1), (300, 3, 5), (128, 2, 1)])
def test_the_kernels_routes_are_the_references(kernel_device, tokens, top, experts):
    from gradbook.backends import implementation

    ids = torch.randint(experts + 1, (tokens, top), device=kernel_device)
    scores = torch.rand(tokens, top, device=kernel_device, dtype=BF16)
    for bad in None, -1, experts + 1, 2**32:
        want, got = (implementation(fused).routing.route(ids, scores, experts) for fused in (False, True))
        if bad is None:
            torch.testing.assert_close(got, want, rtol=0, atol=0)
            assert got[1]
        else:
            wrong = torch.cat([ids[1:], torch.full_like(ids[:1], bad)])
            assert not any(implementation(f).routing.route(wrong, scores, experts)[1] for f in (False, True))


@pytest.mark.parametrize("kind", ["nf4", "mxfp4"])
def test_four_bit_stacks_give_the_bits_of_their_dequantised_weights(device, kind, monkeypatch):
    ids, t = draw(device, BF16, hidden=128, width=96, rank=2, bias=True)
    if gb.backends.HAS_TRITON:
        monkeypatch.setattr("gradbook.fused.grouped.DEQUANTISED_BYTES", 2 * t["gate_up"][0].nbytes)
    small = {name: quantise_stack(t[name]) for name in ("gate_up", "down")}
    if kind == "mxfp4":
        for name, stack in small.items():
            blocks = stack.packed.unflatten(2, (-1, 16))
            small[name] = mxfp4_stack(blocks, torch.randint(119, 123, blocks.shape[:3]).to(blocks))
    got = results(ours, ids, t | small)
    want = results(ours, ids, t | {name: dequantise_stack(stack, BF16) for name, stack in small.items()})
    torch.testing.assert_close(got, {name: want[name] for name in got}, rtol=0, atol=0)


def test_an_expert_with_no_rows_is_not_dequantised(kernel_device):
    from gradbook.fused.four_bit import dequantise_used

    stack = quantise_stack(torch.randn(3, 5, 64, device=kernel_device))
    starts = torch.tensor([0, 0, 4, 4, 9], dtype=torch.int32, device=kernel_device)
    want = dequantise_stack(stack, BF16)
    want[1] = torch.nan
    with nan_in_new_tensors():
        got = dequantise_used(stack, BF16, starts, first_expert=1)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_spreading_gives_each_row_its_token(kernel_device):
    from gradbook.fused import routing

    ids, t = draw(kernel_device, BF16, hidden=1100)
    routes, _ = routing.route(ids, t["scores"], 3)
    used = int(routes.starts[-1])
    assert torch.equal(routing.spread(t["x"], routes)[:used], t["x"][routes.tokens[:used]])


def test_mxfp4_as_published(device):
    from gradbook.backends import implementation, use_triton

    blocks = torch.zeros(1, 3, 1, 16, dtype=torch.uint8, device=device)
    blocks[..., 0] = 0xF2
    stack = mxfp4_stack(blocks, torch.tensor([[[127], [130], [0]]]).to(blocks))
    weight = implementation(use_triton(blocks)).four_bit.dequantise_stack(stack, torch.float32)
    assert weight[0, :, :2].tolist() == [[1, -6], [8, -48], [2**-127, -6 * 2**-127]]


def test_nf4_is_bitsandbytes_and_no_block_straddles_two_experts():
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(3, 4, 128).to(BF16)
    weight[1, 0] = 0
    want = functional.dequantize_4bit(*functional.quantize_4bit(weight.float(), quant_type="nf4"))
    torch.testing.assert_close(dequantise_stack(quantise_stack(weight), torch.float32), want)
    weight = torch.randn(2, 24, 3).mT * torch.tensor([1e-4, 1e4])[:, None, None]
    error = dequantise_stack(quantise_stack(weight), torch.float32) - weight
    assert (error.norm(dim=(1, 2)) < 0.15 * weight.norm(dim=(1, 2))).all()


def test_what_is_kept_and_what_frozen_experts_cost(monkeypatch):
    ids, t = draw("cpu", BF16, tokens=64, hidden=256, width=64)
    monkeypatch.delattr("gradbook_reference.grouped.weight_gradient")
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        y = ours(ids, t | {"x": t["x"].requires_grad_()}, SWIGLU)
    y.sum().backward()
    inputs = {x.data_ptr() for x in t.values()}
    z = ids.numel() * 2 * 64 * 2
    assert z < sum(x.nbytes for x in kept if x.data_ptr() not in inputs) < z + 18 * ids.numel()


def test_a_checkpoint_repeats_only_gate_and_up(device, monkeypatch):
    ids, t = draw(device, BF16, rank=2, bias=True)
    want, calls, second_half = results(ours, ids, t), [], experts.second_half
    monkeypatch.setattr(experts, "second_half", lambda *xs: calls.append(second_half(*xs)))
    got = results(lambda *xs: checkpoint(ours, *xs, use_reentrant=False), ids, t)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["down_a", "down_b"])
def test_half_of_an_adapter_trains_alone_under_a_checkpoint(device, name):
    ids, t = draw(device, rank=2)
    want = results(theirs, ids, t)[name]
    got = results(lambda ids, one: checkpoint(ours, ids, t | one, use_reentrant=False), ids, {name: t[name]})
    torch.testing.assert_close(got[name], want)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"ids": torch.full((9, 2), 4)},
            ValueError,
            "ids holds 4, but each id must be an expert from 0 to 2",
        ),
        ({"ids": torch.full((9, 2), -1)}, ValueError, "ids holds -1"),
        ({"ids": torch.zeros(9, 2)}, TypeError, "ids has dtype torch.float32"),
        ({"ids": torch.zeros(8, 2).long()}, ValueError, r"must have shape \[9, K\]"),
        ({"scores": torch.zeros(9, 3)}, ValueError, "scores has shape"),
        ({"gate_up": torch.zeros(3, 24, 20).double()}, ValueError, r"must have shape \(3, 20, 24\)"),
        ({"down": torch.zeros(3, 24, 10)}, TypeError, "down has dtype torch.float32"),
        ({"down_bias": torch.zeros(24)}, ValueError, "down_bias has shape"),
        (
            {"down_lora": (torch.zeros(3, 2, 10), torch.zeros(3, 24, 1))},
            ValueError,
            "down_lora's b has shape",
        ),
        ({"limit": 5.0}, ValueError, "need activation='clamped_swiglu'"),
        ({"activation": "clamped_swiglu", "gate_cap": 5.0}, ValueError, "need activation='situ_glu'"),
        ({"activation": "relu"}, ValueError, "activation is 'relu'"),
    ],
)
def test_bad_input(change, error, message):
    ids, t = draw("cpu")
    with pytest.raises(error, match=message):
        gb.experts(**({"ids": ids} | t | change))


def test_the_module_is_the_op_on_its_own_parameters():
    ids, t = draw("cpu")
    layer = gb.nn.Experts(3, 24, 10, "clamped_swiglu", bias=True, dtype=F64, limit=0.3)
    gate_up = Layer(layer.gate_up_proj, layer.gate_up_proj_bias)
    down = Layer(layer.down_proj, layer.down_proj_bias)
    outputs = (
        layer(t["x"], ids, t["scores"]),
        definition(t["x"], ids, t["scores"], gate_up, down, clamped(0.3)),
    )
    torch.testing.assert_close(
        *[[y, *torch.autograd.grad(y.sum(), list(layer.parameters()))] for y in outputs]
    )
    assert 0.9 < layer.down_proj.abs().max() * 10**0.5 <= 1
    assert list(gb.nn.Experts(3, 24, 10).state_dict()) == ["gate_up_proj", "down_proj"]


@pytest.mark.parametrize("limit", [7.0, 0.1])
def test_clamped_swiglu_at_and_beyond_its_limit(device, limit):
    edges = torch.tensor([-torch.inf, -2, -1, -0.5, 0, 0.5, 1, 1.001, torch.inf], dtype=F64) * limit
    gate, up = (x.to(device).requires_grad_() for x in torch.cartesian_prod(edges[1:], edges).T.clone())
    g = gate.clamp(max=limit)
    outputs = (
        gb.clamped_swiglu(gate, up, limit=limit),
        (up.clamp(-limit, limit) + 1) * g * (1.702 * g).sigmoid(),
    )
    torch.testing.assert_close(*[[h, *torch.autograd.grad(h.sum(), (gate, up))] for h in outputs])
    nan = torch.tensor([torch.nan, 1], device=device)
    assert gb.clamped_swiglu(nan, nan.flip(0)).isnan().all()

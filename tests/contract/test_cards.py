"""With no GPU: each kernel compiles as it would be launched on each card, and not for every new length."""

import importlib
import pkgutil
import re
from functools import partial

import pytest
import torch

import gradbook as gb
import optimizers
from every_op import LLAMA, OPS, OTHER_PATHS, TINY, Op, Size, every_op, leaves
from gradbook.backends import implementation
from gradbook.measure.memory import shapes_only
from gradbook.ops.layers.rms_norm import Inputs, Settings
from gradbook.ops.linear.description import Adapter, Projection
from gradbook.ops.linear.four_bit import FourBitFormat
from gradbook.ops.linear.fp8 import FP8, in_fp8
from gradbook.ops.linear.fp8_norm import RMS_NORM_AND_CAST
from gradbook.ops.linear.projection import project, project_mlp
from gradbook_reference.glu import SWIGLU

triton = pytest.importorskip("triton")

from gradbook import fused  # noqa: E402
from gradbook.runtime import launch, offline  # noqa: E402

WIDE_NORM = Op("wide_rms_norm", gb.rms_norm, ("logits", "bias"))


def _qlora_mlp(x, a, b):
    """The kernels that only the Hugging Face patch reaches. The last call's rank is one for cuBLAS."""
    n, bytes_ = x.shape[-1], partial(torch.empty, dtype=torch.uint8)
    nested = torch.empty(256), torch.empty(n * n // 2**14), torch.empty(()), 256
    weight = FourBitFormat(bytes_(n * n // 2), torch.empty(16), bytes_(n * n // 64), 64, (n, n), nested)
    layer = Projection(weight, None, None, (Adapter(a.float(), b.float(), 2.0),))
    (y,) = project([layer], x.dtype, *project([layer, layer], x.dtype, x), SWIGLU)
    return gb.lora_linear(y, x.new_empty(n, n), a.repeat(8, 1), b.repeat(1, 8), dropout=0.1)


QLORA_MLP = Op("qlora_mlp", _qlora_mlp, ("x", "lora_a", "lora_b"))


def _wide_lora(x, a, b):
    """Layers wide enough to take their adapters' terms inside the matmul, at the highest rank too."""
    weight, b = x.new_empty(5 * len(b), x.shape[-1]), b.float().repeat(5, 1)
    y = gb.lora_linear(x, weight, a, b)
    return y + gb.lora_linear(x, weight, a.repeat(2, 1), b.repeat(1, 2), x.new_empty(len(b)), dropout=0.1)


WIDE_LORA = Op("wide_lora", _wide_lora, ("x", "lora_a", "lora_b"))


def _fp8_mlps(x, square):
    """The FP8 kernels beyond `fp8_linear`: for a norm, an MLP, joined gradients, 4 bits and the head."""
    n = x.shape[-1]
    packed = torch.empty(n * n // 2, dtype=torch.uint8)
    four_bit = FourBitFormat(packed, torch.empty(16), torch.empty(n * n // 64), 64, (n, n))
    adapted = Projection(in_fp8(four_bit), None, None, (Adapter(square[:16], square[:, :16].float()),))
    if implementation(True).fp8.serves(x):
        x = RMS_NORM_AND_CAST(Settings(True, 1e-6, 0.0, True), Inputs(x, None, square[0])).y
    y = project_mlp([Projection(FP8, square)] * 3, x.dtype, x, SWIGLU)
    y = project_mlp([adapted] * 3, x.dtype, y, SWIGLU)
    target = y.new_zeros(y.shape[:-1], dtype=torch.long)
    return gb.linear_cross_entropy(y, square, target, fp8_gradients=True)


FP8_MLPS = Op("fp8_mlps", _fp8_mlps, ("x", "square"))
GPT2 = Size(768, 50_257, 12)
DATA_CENTRE = ("sm80", "sm90", "sm100", "gfx942")
QUICK = ("sm90", "gfx942")  # a card for each of Triton's back ends
CARDS = [pytest.param(arch, marks=() if arch in QUICK else pytest.mark.slow) for arch in offline.TARGETS]


def launch_everything(op, tokens=1024, size=LLAMA, dtype=torch.bfloat16):
    with gb.backend("interpret"), shapes_only():
        inputs = op.make("cpu", dtype, tokens, size)
        outputs = op(*inputs)
        torch.autograd.grad(outputs, leaves(inputs), [torch.empty_like(y) for y in outputs])


def other_axes(name, card):
    """What the grid of a kernel with that name may have after its first axis."""
    if name == "sum_shares_kernel":  # q or k
        return [(2,)]
    if name == "wide_backward_kernel":  # a few programs for each SM
        return [(n,) for n in range(1, 4 * card.processors + 1)]
    parts = [(2**i,) for i in range(6)] if name in ("forward_kernel", "statistics_kernel") else []  # of a row
    return [(), *parts]


def check_fits(op, arch, **how):
    with offline.compile_for(arch) as launches:
        launch_everything(op, **how)
    is_only_matmuls = op.name in ("lora_linear", "projection_one_input")
    is_left_to_cublas = is_only_matmuls and (arch == "sm75" or how.get("dtype") == torch.float32)
    is_emulated = op.name == "fp8_linear" and arch in ("sm75", "sm80", "sm86", "gfx942")
    assert bool(launches) != (is_left_to_cublas or is_emulated)
    for compiled in {compiled.kernel.hash: compiled for compiled in launches}.values():
        assert compiled.kernel.metadata.shared <= offline.TARGETS[arch].shared_bytes, compiled.name
        # The other two axes stop at 65,535, so no size may lie on them.
        assert compiled.grid[1:] in other_axes(compiled.name, offline.TARGETS[arch].card), compiled.name
        starts_early = getattr(compiled.kernel.metadata, "launch_pdl", False)
        assert starts_early == ("griddepcontrol.wait" in compiled.kernel.asm.get("ptx", "")), compiled.name
        if arch == "sm90":
            assert compiled.resources()["STACK"] == 0, f"{compiled.name} spills registers"


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize(
    "op",
    [*OPS, WIDE_NORM, WIDE_LORA, *(pytest.param(op, marks=pytest.mark.slow) for op in (QLORA_MLP, FP8_MLPS))],
    ids=lambda op: op.name,
)
def test_it_compiles_and_fits(op, arch):
    check_fits(op, arch)


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize(("op", "size"), OTHER_PATHS, ids=lambda x: getattr(x, "name", None))
def test_ragged_wide_and_long_rows(op, size, arch):
    check_fits(op, arch, tokens=3, size=size)


@pytest.mark.slow
@pytest.mark.parametrize("arch", DATA_CENTRE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@every_op
def test_ragged_sizes_and_other_dtypes_too(op, dtype, arch):
    check_fits(op, arch, size=GPT2, dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@every_op
def test_a_card_without_bfloat16_in_the_dtypes_that_verify_uses(op, dtype):
    check_fits(op, "sm75", dtype=dtype)


@pytest.mark.parametrize("arch", [card for card in CARDS if card.values != ("sm90",)])
def test_the_fast_path_can_be_forced_on_other_cards(arch):
    forced = Op(
        "fast", lambda *inputs: gb.linear_cross_entropy(*inputs, path="fast"), ("x", "weight", "target")
    )
    check_fits(forced, arch)


@pytest.mark.parametrize("softcap", [None, 0.7])
@pytest.mark.parametrize("name", ["logsumexp", "general", "fast", "rms_norm", "situ_glu"])
def test_float64_kernels_round_no_option_to_float32(name, softcap):
    """The compiler makes a float32 of a constant that is assigned or returned. The interpreter does not."""
    options = {"logit_scale": 0.7, "softcap": softcap}
    op = {
        "logsumexp": Op(name, partial(gb.logsumexp, **options), ("logits",)),
        "rms_norm": Op(name, partial(gb.rms_norm, eps=0.7, weight_offset=softcap or 0), ("x", "gain")),
        "situ_glu": Op(name, partial(gb.situ_glu, gate_cap=0.7, up_cap=softcap), ("x",)),
    }.get(name)
    head = partial(gb.linear_cross_entropy, path=name, z_loss=0.7, **options)
    with offline.compile_for("sm90") as launches:
        launch_everything(op or Op(name, head, ("x", "weight", "target")), 8, TINY, torch.float64)
    code = "".join(compiled.kernel.asm["ttir"] for compiled in launches)
    constants = [float(x) for x in re.findall(r"constant (?:dense<)?(-?\d+\.\d+(?:[eE][-+]\d+)?)", code)]
    constants = torch.tensor(constants, dtype=torch.float64)
    inexact = constants[constants != constants.bfloat16()]
    assert len(inexact)
    assert inexact[inexact == inexact.float()].tolist() == []


@pytest.mark.parametrize("arch", CARDS)
def test_the_widest_norm_that_holds_its_rows(arch):
    check_fits(OPS[0], arch, size=LLAMA._replace(hidden=16384))


@pytest.mark.parametrize("size", [LLAMA, pytest.param(GPT2, marks=pytest.mark.slow)], ids=["even", "ragged"])
def test_a_soft_cap_without_a_bias_as_in_gemma(size):
    capped = Op("capped", partial(gb.linear_cross_entropy, softcap=30.0), ("x", "weight", "target"))
    check_fits(capped, "sm90", size=size)


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("hidden", [16, 64, 512, 896, 2304])
@pytest.mark.parametrize("function", [gb.rms_norm, gb.add_rms_norm])
def test_norms_whose_tiles_have_several_rows(function, hidden, rounds):
    inputs = ("x", "gain") if function is gb.rms_norm else ("x", "x", "gain")
    norm = Op("norm", partial(function, round_before_weight=rounds), inputs)
    check_fits(norm, "sm90", tokens=16384, size=Size(hidden, 16, 1))


def test_those_ops_launch_every_kernel():
    launched = set()
    with launch.redirect(offline.TARGETS["sm90"].card, lambda kernel, *args, **kwargs: launched.add(kernel)):
        for op in (*OPS, WIDE_NORM, WIDE_LORA, QLORA_MLP, FP8_MLPS):
            launch_everything(op)
        for op, size in OTHER_PATHS:
            launch_everything(op, 3, size)
        with gb.backend("interpret"):
            optimizers.run(gb.optim.AdamW(optimizers.weights(), max_grad_norm=1.0), 1)
    modules = [
        importlib.import_module(f"gradbook.fused.{m.name}") for m in pkgutil.iter_modules(fused.__path__)
    ]
    kernels = {
        value for module in modules for name, value in vars(module).items() if name.endswith("_kernel")
    }
    assert kernels == launched


@pytest.mark.parametrize("lengths", [pytest.param(12), pytest.param(50, marks=pytest.mark.slow)])
@every_op
def test_new_lengths_need_few_new_binaries(op, lengths):
    with offline.binaries_for("sm90") as binaries:
        for i in range(lengths):
            launch_everything(op, tokens=2 + i**3 * 3000 // lengths**3 + i, size=Size(512, 8192, 8))
            if i == 0:  # one call may launch a kernel in several roles
                roles = {name: len(kinds) for name, kinds in binaries.items()}
    assert binaries
    assert {k: len(v) for k, v in binaries.items() if len(v) > max(roles.get(k, 0), 3)} == {}

"""Why the model, as it is now, cannot be packed or replayed. Each check gives None if it can."""

import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from gradbook import backends
from gradbook.hf.core import code, library
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.hooks import has_users_hook, hooks_of, is_fsdp
from gradbook.hf.core.hub import has_foreign_forward
from gradbook.hf.core.subclass import is_ours, override_of
from gradbook.hf.layers import experts
from gradbook.hf.memory.layer import BudgetedLayer
from gradbook.ops.core.binding import top_hooks
from gradbook.plain import has_global_hooks, modes
from gradbook.runtime import graphs

_ATTENTIONS = ("sdpa_attention_forward", "flex_attention_forward", "flash_attention_forward")


def layers_of(decoder: Any) -> dict[str, nn.Module]:
    """The modules below the decoder, by name. The embedding is left out: it runs as it always did."""
    outside = {decoder, *decoder.get_input_embeddings().modules()}
    return {name: module for name, module in decoder.named_modules() if module not in outside}


def of_layers(decoder: nn.Module, layers: Mapping[str, nn.Module], trust_code: bool) -> Decline | None:
    """For both: anyone who may see the rows, or keep state in Python."""
    for name, module in layers.items():
        if module._compiled_call_impl is not None or hasattr(module, "_torchdynamo_orig_callable"):
            return Decline(f"{name} is compiled, and left to the compiler")
        if has_users_hook(module):
            return Decline(f"{name} has a hook")
        if has_foreign_forward(module):
            return Decline(f"another library has replaced the forward of {name}")
    if trust_code:
        return None
    if has_users_hook(decoder):
        return Decline("the decoder has a hook, which may read its output; see trust_code")
    for name, module in {"the decoder": decoder, **layers}.items():
        custom = code.custom_in_module(module)
        if custom is not None:
            return Decline(f"{name} runs {custom}, which is not library code; see trust_code")
    return None


def of_process(decoder: Any) -> Decline | None:
    """For both: what has been changed outside the model."""
    if has_global_hooks():
        return Decline("a hook is registered on all modules")
    if any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack()):
        return Decline("a torch function mode is watching the step")
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return Decline("scaled_dot_product_attention has been replaced, as context parallelism does")
    return _of_registries(decoder)


def _of_registries(decoder: Any) -> Decline | None:
    """transformers looks up attention, its mask and the experts by names, which anyone may register."""
    name = decoder.config._attn_implementation
    attention = _attention_function(decoder)
    if attention is not None and (_is_custom(attention) or attention.__name__ not in _ATTENTIONS):
        return Decline(f"its attention function, {name}, is not one of transformers' own")
    if uses_flash(decoder) and "flash" not in name:  # a kernel from the Hub with FlashAttention's interface
        return Decline(f"its attention function, {name}, is not FlashAttention")
    if _is_custom(_registered("masking_utils", "ALL_MASK_ATTENTION_FUNCTIONS", name)):
        return Decline(f"the mask function for {name} is not one of transformers' own")
    name = experts.implementation(decoder)
    if _is_custom(_registered("integrations.moe", "ALL_EXPERTS_FUNCTIONS", name)):
        return Decline(f"its experts function, {name}, is not one of transformers' own")
    return None


def _registered(module: str, registry: str, name: str | None) -> Any:
    return getattr(sys.modules.get(f"transformers.{module}"), registry, {}).get(name)


def _attention_function(decoder: Any) -> Any:
    """None for the model's own eager one."""
    return _registered("modeling_utils", "ALL_ATTENTION_FUNCTIONS", decoder.config._attn_implementation)


def _is_custom(function: Callable[..., object] | None) -> bool:
    """Ring attention replaces the helper that it calls. Below that helper lie the kernels' own packages."""
    helpers = code.globals_read(function).values()
    return any(map(library.custom_callable, [function, *helpers]))


def uses_flash(decoder: nn.Module) -> bool:
    """Whether its attention is FlashAttention, from the package or from the Hub."""
    return getattr(_attention_function(decoder), "__name__", None) == "flash_attention_forward"


def to_packing(attentions: list[nn.Module], mixers: list[nn.Module]) -> Decline | None:
    """Each layer that mixes tokens must still lead to an override that keeps the sequences apart."""
    if any(
        override_of(layer) is None or not is_ours(type(layer).forward) for layer in (*attentions, *mixers)
    ):
        return Decline("another library has replaced the forward of its attention")
    for layer in mixers:
        reason = override_of(layer).obstacle(layer)
        if reason is not None and not reason.passing:
            return Decline(f"a recurrent layer is not fused, as {reason}")
    return None


def to_capture(layers: Mapping[str, nn.Module]) -> Decline | None:
    """What a graph of those modules would skip."""
    devices = set()
    for name, module in layers.items():
        weights = [x for x in module._parameters.values() if x is not None]
        override = override_of(module)
        if any(map(is_fsdp, hooks_of(module))):
            return Decline("FSDP gathers the weights anew at each step")
        if isinstance(override, BudgetedLayer) and override.budget.offload:
            return Decline("offload copies to the host on a stream of its own")
        if any(
            hasattr(x, "placements") or (x.requires_grad and type(x) is not nn.Parameter) for x in weights
        ):
            return Decline(f"the weights of {name} are sharded, or of a tensor subclass")
        devices |= {x.device for x in weights}
    return Decline("its weights are on several devices") if len(devices) > 1 else None


def of_device(x: Tensor) -> Decline | None:
    if not graphs.has_graphs(x.device):
        return Decline(f"graphs need a CUDA GPU, and the model is on {x.device.type}", warns=False)
    return None


def of_surroundings(x: Tensor) -> Decline | None:
    """What the caller has switched on, and a graph would skip or be spoiled by."""
    if top_hooks() is not None:
        return Decline("the step runs under saved-tensor hooks, such as a checkpoint's or an offloader's")
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return Decline("the caller is capturing a graph")
    if torch.version.hip is not None and dist.is_available() and dist.is_initialized():
        return Decline("on ROCm, a process group's watchdog can abort a capture")  # pytorch/pytorch#176251
    is_transformed = torch._C._are_functorch_transforms_active()
    if torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled() or is_transformed:
        return Decline(
            "a dispatch mode, anomaly detection or a torch.func transform is watching the step", warns=False
        )
    return None


def global_settings(x: Tensor) -> Hashable:
    """The process's settings that choose kernels."""
    cuda = torch.backends.cuda
    return (
        modes(x),
        backends._choice.name,
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )

"""Why the model, as it is now, cannot be packed or replayed. Each function gives None if it can."""

import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from gradbook import backends
from gradbook.hf.core import code, library
from gradbook.hf.core.hub import has_foreign_forward
from gradbook.hf.core.subclass import is_ours, override_of, stock_class
from gradbook.ops.core.binding import top_hooks
from gradbook.plain import has_global_hooks, modes

COMPILED = "it is compiled, and left to the compiler"
_ATTENTIONS = ("sdpa_attention_forward", "flex_attention_forward", "flash_attention_forward")


def _hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """All but transformers' own, which are idle unless outputs are asked for."""
    hooks = [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]
    return [hook for hook in hooks if not _is_from(hook, "transformers.utils.output_capturing")]


def _is_from(hook: Callable[..., Any], module: str) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(module)


def _is_fsdp(hook: Callable[..., Any]) -> bool:
    return _is_from(hook, "torch.distributed.fsdp")


def has_hook(module: nn.Module) -> bool:
    """Whether `module` has a hook that may look at the tokens. FSDP's only gather the weights."""
    return not all(map(_is_fsdp, _hooks(module)))


def custom_code(module: nn.Module) -> str | None:
    """The name of a user's own code that `module` may run: in its class, or in a function that it holds."""
    if has_foreign_forward(module):
        return library.custom_callable(module.forward)
    held = (x for name, x in vars(module).items() if callable(x) and name not in ("forward", "_gradbook"))
    return code.custom_in_class(stock_class(module)) or next(
        filter(None, map(library.custom_callable, held)), None
    )


def layers_of(decoder: Any) -> dict[str, nn.Module]:
    """The modules below the decoder, by name. The embedding is left out: it runs as it always did."""
    outside = {decoder, *decoder.get_input_embeddings().modules()}
    return {name: module for name, module in decoder.named_modules() if module not in outside}


def of_layers(decoder: Any, layers: Mapping[str, nn.Module], trust_code: bool) -> str | None:
    """For both: anyone who may see the rows, or keep state in Python."""
    for name, module in layers.items():
        if module._compiled_call_impl is not None or hasattr(module, "_torchdynamo_orig_callable"):
            return f"{name} is compiled, and left to the compiler"
        if has_hook(module):
            return f"{name} has a hook"
        if has_foreign_forward(module):
            return f"another library has replaced the forward of {name}"
    if trust_code:
        return None
    if has_hook(decoder):
        return "the decoder has a hook, which may read its output; see trust_code"
    for name, module in {"the decoder": decoder, **layers}.items():
        if (custom := custom_code(module)) is not None:
            return f"{name} runs {custom}, which is not library code; see trust_code"
    return None


def of_process(decoder: Any) -> str | None:
    """For both: what has been changed outside the model."""
    if has_global_hooks():
        return "a hook is registered on all modules"
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "scaled_dot_product_attention has been replaced, as context parallelism does"
    name = decoder.config._attn_implementation
    function = _attention_function(decoder)
    if function is not None and not _is_stock_attention(function):
        return f"its attention function, {name}, is not one of transformers' own"
    if uses_flash(decoder) and "flash" not in name:  # a kernel from the Hub with FlashAttention's interface
        return f"its attention function, {name}, is not FlashAttention"
    return None


def _is_stock_attention(function: Any) -> bool:
    """Ring attention replaces the helper that it calls. Below that helper lie the kernels' own packages."""
    helpers = code.globals_read(function).values()
    is_custom = any(map(library.custom_callable, [function, *helpers]))
    return not is_custom and getattr(function, "__name__", None) in _ATTENTIONS


def _attention_function(decoder: Any) -> Any:
    """None for the model's own eager one."""
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    return functions.get(decoder.config._attn_implementation)


def uses_flash(decoder: Any) -> bool:
    """Whether its attention is FlashAttention, from the package or from the Hub."""
    return getattr(_attention_function(decoder), "__name__", None) == "flash_attention_forward"


def to_packing(attentions: list[nn.Module]) -> str | None:
    """Each attention layer must still lead to the override that steers it."""
    if any(override_of(layer) is None or not is_ours(type(layer).forward) for layer in attentions):
        return "another library has replaced the forward of its attention"
    return None


def to_capture(layers: Mapping[str, nn.Module]) -> str | None:
    """What a graph of those modules would skip."""
    devices = set()
    for name, module in layers.items():
        weights = [x for x in module._parameters.values() if x is not None]
        override = override_of(module)
        if any(map(_is_fsdp, _hooks(module))):
            return "FSDP gathers the weights anew at each step"
        if getattr(override, "kind", None) == "memory" and override.budget.offload:
            return "offload copies to the host on a stream of its own"
        if any(
            hasattr(x, "placements") or (x.requires_grad and type(x) is not nn.Parameter) for x in weights
        ):
            return f"the weights of {name} are sharded, or of a tensor subclass"
        devices |= {x.device for x in weights}
    return "its weights are on several devices" if len(devices) > 1 else None


def of_surroundings(x: Tensor) -> str | None:
    """What the caller has switched on, and a graph would skip or be spoiled by."""
    if top_hooks() is not None:
        return "the step runs under saved-tensor hooks, such as a checkpoint's or an offloader's"
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return "the caller is capturing a graph"
    if torch.version.hip is not None and dist.is_available() and dist.is_initialized():
        return "on ROCm, a process group's watchdog can abort a capture"  # pytorch/pytorch#176251
    return None


def is_watched() -> bool:
    """Whether a dispatch mode, anomaly detection or a torch.func transform wants to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch.is_anomaly_enabled()
        or torch._C._are_functorch_transforms_active()
    )


def global_settings(x: Tensor) -> Hashable:
    """The process's settings that choose kernels."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return (
        modes(x),
        backends._choice.name,
        torch.are_deterministic_algorithms_enabled(),
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )

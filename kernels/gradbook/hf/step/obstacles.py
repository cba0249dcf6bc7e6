"""Why a call, or the model as it is now, cannot be packed or replayed. Each function gives None if it can."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradbook import backends
from gradbook.hf.hub import has_foreign_forward
from gradbook.hf.override import Keywords
from gradbook.hf.subclass import is_ours, override_of
from gradbook.ops.binding import top_hooks
from gradbook.plain import has_global_hooks, modes
from gradbook.runtime import graphs

INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_FOR_THE_LOSS = (
    "labels",
    "shift_labels",
    "num_items_in_batch",
    "ignore_index",
    "logits_to_keep",
    "return_dict",
)
_FROM_A_COLLATOR = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
_HARMLESS_HOOK = "output_capturing_hook"  # transformers' own, which is idle unless outputs are asked for


def batch_of(given: Keywords) -> Tensor:
    """The call's ids, or its embeddings."""
    return given["input_ids"] if "input_ids" in given else given["inputs_embeds"]


def of_call(decoder: Any, given: Keywords) -> str | None:
    """For both. `given` has all the call's arguments that are not None, by name."""
    known = (*INPUTS, *_FOR_THE_LOSS, *(_FROM_A_COLLATOR if "position_ids" in given else ()))
    outputs = {
        name: getattr(decoder.config, name, False) for name in ("output_attentions", "output_router_logits")
    }
    for name, value in (outputs | given).items():
        is_off = value is (name == "is_causal") or value is None
        if name not in known and name != "output_hidden_states" and not is_off:
            return f"the call has {name}"
    if ("input_ids" in given) == ("inputs_embeds" in given):
        return "the call needs one of input_ids and inputs_embeds"
    if (x := batch_of(given)).is_meta:
        return "the batch is on the meta device"
    if "position_ids" in given and torch.is_floating_point(given["position_ids"]):
        return "position_ids are not integers"
    for name in INPUTS:
        value, dims = given.get(name), 3 if name == "inputs_embeds" else 2
        if value is None:
            continue
        if type(value) is not Tensor or value.dim() != dims or value.device != x.device or value.numel() == 0:
            return f"{name} is not an ordinary tensor of {dims} dimensions, on the device of the others"
        if value.shape[1] != x.shape[1] or len(value) not in (
            len(x),
            1 if name == "position_ids" else len(x),
        ):
            return f"{name} does not have the shape of the batch"
    return None


def to_packing(decoder: Any, layers: list[nn.Module]) -> str | None:
    """What the probe cannot see. `layers` are the attention layers."""
    name = decoder.config._attn_implementation
    function = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS.get(name)
    is_stock = function is None or getattr(function, "__module__", "").startswith("transformers.")
    if name not in _ATTENTIONS or not is_stock:
        return f"its attention function, {name}, is not one of transformers' own"
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "scaled_dot_product_attention has been replaced, as context parallelism does"
    for layer in layers:
        if override_of(layer) is None or has_foreign_forward(layer) or not is_ours(type(layer).forward):
            return "another library has replaced the forward of its attention"
    return None


def of_modules(modules: Mapping[str, nn.Module]) -> str | None:
    """For both: a compiled layer would compile again for each packed length."""
    for name, module in modules.items():
        if module._compiled_call_impl is not None or hasattr(module, "_torchdynamo_orig_callable"):
            return f"{name} is compiled, and left to the compiler"
    return None


def to_dropping_the_cache(decoder: Any, given: Keywords) -> str | None:
    """For the replay of a batch that is not packed. A graph fills no cache."""
    caches = given.get("use_cache", getattr(decoder.config, "use_cache", False))
    if caches and "position_ids" in given and "attention_mask" not in given:
        return "transformers reads position_ids otherwise without a cache; pass use_cache=False"
    return None


def to_capture(modules: Mapping[str, nn.Module]) -> str | None:
    """What a graph of those modules would skip."""
    devices = set()
    for name, module in modules.items():
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        hooks += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
        tensors = [x for x in module._parameters.values() if x is not None]
        if any("fsdp" in (getattr(hook, "__module__", None) or "") for hook in hooks):
            return "FSDP gathers the weights anew at each step"
        if any(getattr(hook, "__name__", None) != _HARMLESS_HOOK for hook in hooks):
            return f"{name} has a hook, which a graph would skip"
        if getattr(override := override_of(module), "kind", None) == "memory" and override.budget.offload:
            return "offload copies to the host on a stream of its own"
        if has_foreign_forward(module):
            return f"another library has replaced the forward of {name}"
        if any(
            hasattr(x, "placements") or (x.requires_grad and type(x) is not nn.Parameter) for x in tensors
        ):
            return f"the weights of {name} are sharded, or of a tensor subclass"
        devices |= {x.device for x in tensors}
    return "its weights are on several devices" if len(devices) > 1 else None


def of_surroundings(x: Tensor) -> str | None:
    """What the caller has switched on, and a graph would skip."""
    if not graphs.has_graphs(x.device):
        return f"graphs need a CUDA GPU, and the model is on {x.device.type}"
    if has_global_hooks():
        return "a hook is registered on all modules, and a graph would skip it"
    if top_hooks() is not None:
        return "the step runs under saved-tensor hooks, such as a checkpoint's or an offloader's"
    if (
        torch._C._len_torch_dispatch_stack()
        or torch.is_anomaly_enabled()
        or torch._C._are_functorch_transforms_active()
    ):
        return "a dispatch mode, anomaly detection or a torch.func transform is watching the step"
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return "the caller is capturing a graph"
    return None


def global_settings(x: Tensor) -> Hashable:
    """The process's settings that choose kernels."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return (
        modes(x), backends._choice.name, torch.are_deterministic_algorithms_enabled(), matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled(),
    )  # fmt: skip

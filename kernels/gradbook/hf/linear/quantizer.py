"""What `load_in_4bit` gives transformers: bitsandbytes' quantiser, extended to stacks of experts.

With a quantiser, transformers reads the tensors of one parameter, joins them, and has them quantised before
it reads the next. A pickled model names the classes here.
"""

import copy
import warnings
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from gradbook.hf.linear.quantised_stack import (
    QuantisedStack,
    is_of_experts,
    is_stack,
    quantised,
    watch_for_merges,
)
from gradbook_reference.four_bit import FourBitStack, mxfp4_stack, quantise_stack

_METHOD = "gradbook_4bit"
_MX_BLOCK = 32


class StacksConfig(QuantizationConfigMixin):
    """It lasts only until the quantiser is made. The model then has `linear` as its config's."""

    def __init__(self, linear: Any, is_mxfp4: bool) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.linear = linear
        self.is_mxfp4 = is_mxfp4

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "linear": self.linear.to_dict(), "is_mxfp4": self.is_mxfp4}


@register_quantizer(_METHOD)
class StacksQuantizer(Bnb4BitHfQuantizer):
    """`stacks` has the name of each stack that is to be in 4 bits, with its shape and dtype."""

    def __init__(self, config: StacksConfig, **keywords: Any) -> None:
        super().__init__(config.linear, **keywords)
        self.is_mxfp4 = config.is_mxfp4
        self.stacks: dict[str, tuple[torch.Size, torch.dtype]] = {}

    def _process_model_before_weight_loading(self, model: Any, device_map: Any, **keywords: Any) -> None:
        super()._process_model_before_weight_loading(model, device_map, **keywords)
        for prefix, module in model.named_modules():
            if not self.is_mxfp4 and not should_convert_module(prefix, self.modules_to_not_convert):
                continue
            for name, weight in list(module.named_parameters(recurse=False)):
                if is_stack(module, weight):
                    self.stacks[f"{prefix}.{name}"] = weight.shape, weight.dtype
                    if self.is_mxfp4:
                        _expect_mxfp4(module, name)
                elif is_of_experts(module) and weight.ndim > 1 and "bias" not in name:
                    text = f"{type(module).__name__}.{name} is no stack of matrices with even sizes"
                    warnings.warn(f"load_in_4bit: {text}, so it stays in floats", stacklevel=1)

    def param_needs_quantization(self, model: Any, param_name: str, **keywords: Any) -> bool:
        return param_name in self.stacks or super().param_needs_quantization(model, param_name, **keywords)

    def update_weight_conversions(self, conversions: list[Any], *model: Any) -> list[Any]:
        conversions = copy.deepcopy(super().update_weight_conversions(conversions, *model))
        for conversion in conversions:
            steps = getattr(conversion, "operations", None)
            if steps and type(steps[-1]) is Concatenate and steps[-1].dim == 1:
                steps[-1].__class__ = _Join
                steps[-1].stacks = frozenset(self.stacks)
        return conversions

    def get_quantize_ops(self) -> Any:
        return _Quantise(self, super().get_quantize_ops())

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> Any:
        for path, (shape, dtype) in self.stacks.items():
            prefix, _, name = path.rpartition(".")
            module = model.get_submodule(prefix)
            weight = _take_mxfp4(module, name, dtype) if self.is_mxfp4 else getattr(module, name)
            if not isinstance(weight, QuantisedStack) or weight.shape != shape:
                raise ValueError(f"load_in_4bit: the checkpoint has no {path} of shape {tuple(shape)}")
            setattr(module, name, nn.Parameter(weight, requires_grad=False))
        watch_for_merges()
        super()._process_model_after_weight_loading(model, **keywords)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> Any:
        """`save_pretrained` asks this before it writes. After `add_adapter`, it writes only the adapter."""
        if self.stacks and not getattr(model, "_hf_peft_config_loaded", False):
            raise ValueError(
                "a model with gradbook's 4-bit experts cannot be saved. Save its adapter, and load the "
                "original checkpoint again with gradbook.hf.load_in_4bit."
            )
        return super().get_state_dict_and_metadata(model)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if isinstance(weight, QuantisedStack):
                    setattr(module, name, nn.Parameter(weight.dequantise().to(dtype).contiguous()))
        return super()._dequantize(model, dtype)


class _Join(Concatenate):
    """Joins gate's and up's stacks in 4 bits. Joined in floats, they would take more than a whole layer."""

    stacks: Container[str]

    def convert(self, tensors: dict[str, Any], source_patterns: list[str], **keywords: Any) -> Any:  # type: ignore[override]
        path = keywords["full_layer_name"]
        parts = [tensors.get(pattern) for pattern in source_patterns]
        is_ours = path in self.stacks and all(isinstance(part, Tensor) and part.ndim == 3 for part in parts)
        if not is_ours or getattr(_owner(keywords["model"], path), "is_transposed", False):
            return super().convert(tensors, source_patterns, **keywords)
        stacks = [quantise_stack(tensors[pattern]) for pattern in source_patterns]
        packed = torch.cat([stack.packed for stack in stacks], 1)
        scales = torch.cat([stack.scales for stack in stacks], 1)
        joined = QuantisedStack(FourBitStack(packed, scales, "nf4"), tensors[source_patterns[0]].dtype)
        return {self.get_target_pattern(keywords["target_patterns"]): joined}


class _Quantise:
    """The last step of loading a parameter. `linear` is bitsandbytes' own."""

    def __init__(self, quantizer: StacksQuantizer, linear: Any) -> None:
        self.stacks = quantizer.stacks
        self.linear = linear

    def convert(self, tensors: dict[str, Any], model: Any, **keywords: Any) -> dict[str, Tensor]:
        result: dict[str, Tensor] = {}
        for path, loaded in tensors.items():
            if path not in self.stacks:
                result |= self.linear.convert({path: loaded}, model=model, **keywords)
                continue
            weight = loaded[0] if isinstance(loaded, list) else loaded
            if isinstance(weight, QuantisedStack):
                result[path] = nn.Parameter(weight, requires_grad=False)
            else:
                result[path] = quantised(_owner(model, path), weight)
        return result


def _owner(model: nn.Module, path: str) -> nn.Module:
    return model.get_submodule(path.rpartition(".")[0])


def _expect_mxfp4(module: Any, name: str) -> None:
    """Give `module` the checkpoint's two tensors in place of that weight."""
    weight = module._parameters[name]
    experts, n_out, n_in = weight.mT.shape if getattr(module, "is_transposed", False) else weight.shape
    scales = torch.empty(experts, n_out, n_in // _MX_BLOCK, dtype=torch.uint8, device="meta")
    blocks = scales.new_empty(*scales.shape, _MX_BLOCK // 2)
    module._parameters[name] = None  # it keeps its place in the order, by which PEFT nests its wrappers
    vars(module)[name] = torch.empty(0, device="cpu")  # for the model's `_init_weights`
    module.register_parameter(f"{name}_blocks", nn.Parameter(blocks, requires_grad=False))
    module.register_parameter(f"{name}_scales", nn.Parameter(scales, requires_grad=False))


def _take_mxfp4(module: Any, name: str, dtype: torch.dtype) -> QuantisedStack | None:
    """The weight that those two tensors make. None if the checkpoint lacked one."""
    del vars(module)[name]
    blocks = module._parameters.pop(f"{name}_blocks")
    scales = module._parameters.pop(f"{name}_scales")
    is_loaded = all(getattr(x, "_is_hf_initialized", False) for x in (blocks, scales))
    if not is_loaded or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
        return None
    stack = mxfp4_stack(blocks.data, scales.data)
    return QuantisedStack(stack, dtype, getattr(module, "is_transposed", False))

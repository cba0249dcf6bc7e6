"""Loads a model in 4 bits, stacked experts included."""

import copy
import os
from typing import Any

import torch


def load_in_4bit(name_or_folder: str | os.PathLike[str], **keywords: Any) -> Any:
    """Load a causal language model, and quantise each weight as it arrives.

    Linear layers become bitsandbytes' NF4, as with transformers' own `load_in_4bit`. Stacked experts, which
    that leaves in 16 bits, become NF4 too. Experts that come as MXFP4 stay so. The result is frozen there,
    and is meant for PEFT's LoRA and `gradbook.hf.patch`. `save_pretrained` refuses a base model with such
    experts: save its adapter, which loads without gradbook.

    Args:
        name_or_folder: A model on the Hub, or its folder.
        **keywords: For `from_pretrained`. A `quantization_config` must be a `BitsAndBytesConfig` for 4 bits,
            and applies to the linear layers. Its `llm_int8_skip_modules` may name experts too.

    Returns:
        The model, as `AutoModelForCausalLM` gives it.

    Raises:
        ValueError: if the checkpoint is quantised in another way than MXFP4, or lacks some of the experts'
            weights; or for any other `quantization_config`.

    Examples:
        >>> import gradbook.hf
        >>> def with_adapters(name):
        ...     import peft
        ...
        ...     stacks = ["experts.gate_up_proj", "experts.down_proj"]
        ...     lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], target_parameters=stacks)
        ...     model = peft.get_peft_model(gradbook.hf.load_in_4bit(name), lora)
        ...     gradbook.hf.patch(model)
        ...     return model
    """
    import transformers

    from gradbook.hf.linear.quantizer import StacksConfig

    config = keywords.pop("config", None)
    linear = keywords.pop("quantization_config", None)
    if linear is not None and not (
        isinstance(linear, transformers.BitsAndBytesConfig) and linear.load_in_4bit
    ):
        raise ValueError(
            "load_in_4bit: quantization_config must be a BitsAndBytesConfig with load_in_4bit=True"
        )
    if "torch_dtype" in keywords:
        keywords.setdefault("dtype", keywords.pop("torch_dtype"))
    dtype = keywords.pop("dtype", None) or "auto"
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, unused = transformers.AutoConfig.from_pretrained(
            config or name_or_folder, return_unused_kwargs=True, **keywords
        )
        settings = {name for name in keywords if name not in unused and hasattr(config, name)}
        keywords = {name: x for name, x in keywords.items() if name not in settings}
    if dtype == "auto":
        dtype = config.dtype or torch.bfloat16
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    if linear is None:
        linear = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    method = _take_method(config)
    if method not in (None, "mxfp4"):
        raise ValueError(
            f"load_in_4bit: {name_or_folder} is quantised with {method}, but must have float weights or MXFP4"
        )
    return transformers.AutoModelForCausalLM.from_pretrained(
        name_or_folder,
        config=config,
        dtype=dtype,
        quantization_config=StacksConfig(linear, is_mxfp4=method == "mxfp4"),
        **keywords,
    )


def _take_method(config: Any) -> str | None:
    """How the checkpoint is quantised. transformers must not see that, or it would load it in its own way."""
    method = None
    for each in config, config.get_text_config(decoder=True):
        stored = vars(each).pop("quantization_config", None)
        if stored is not None:
            method = dict(stored).get("quant_method", "bitsandbytes")
    return getattr(method, "value", method)

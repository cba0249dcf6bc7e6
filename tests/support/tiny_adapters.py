"""Adapters and 4-bit weights for the tiny models."""

import bitsandbytes as bnb
import peft
import torch

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def config(target_modules=SEVEN, **settings):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=target_modules, **settings)


def adapt(model, *targets, **settings):
    """With adapters that are not 0, as they are after some training."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config(*targets, **settings))
    return shake(model).train()


def shake(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.copy_(0.05 * torch.randn(parameter.shape))
    return model


def quantise(model, device="cpu", dtype=torch.float32, **settings):
    """As `from_pretrained(quantization_config=...)` does."""
    for name, layer in list(model.named_modules()):
        if type(layer) is torch.nn.Linear and name != "lm_head":
            new = bnb.nn.Linear4bit(*layer.weight.shape[::-1], layer.bias is not None, dtype, **settings)
            new.load_state_dict(layer.state_dict())
            model.set_submodule(name, new)
    model.is_loaded_in_4bit = True
    return model.to(device)

"""Tiny mixtures of experts: with adapters, and as checkpoints."""

import json

import safetensors.torch
import torch

from tiny_adapters import adapt
from tiny_models import tiny

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def with_expert_lora(model, stacks=STACKS, **settings):
    """Rank 3, and B is not 0: otherwise a wrong layout of PEFT's A and B would not show."""
    model = tiny(model) if isinstance(model, str) else model
    return adapt(model, ["q_proj"], target_parameters=stacks, **{"r": 3, "lora_alpha": 7} | settings)


def experts_of(model):
    return [module for module in model.modules() if hasattr(type(module), "_apply_gate")]


def save_in_mxfp4(folder):
    """A gpt-oss with random experts, in the published format."""
    tiny("gpt_oss", hidden_size=64, intermediate_size=96, head_dim=32).save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(tuple(STACKS))]:
        experts, n_in, n_out = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, n_out, n_in // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 125, (experts, n_out, n_in // 32), dtype=torch.uint8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return tensors

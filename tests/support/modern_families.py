"""Tiny models with sinks, caps, per-layer embeddings, shared keys or a vision tower."""

import torch
import transformers

from tiny_models import tiny, tiny_config

SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SHARED_KEYS = {
    "sliding_window": 5,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": 2 * SLIDING["layer_types"],
}
IMAGE = 95


def eager(model):
    model.set_attn_implementation("eager")
    return model


def with_tower(name, text, vision=None, **settings):
    """A `ForConditionalGeneration` model."""
    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    default = kind.config_class()
    configs = {"text_config": tiny_config(type(default.text_config), **text).to_dict()}
    if vision is not None:
        configs["vision_config"] = tiny_config(type(default.vision_config), **vision).to_dict()
    torch.manual_seed(0)
    model = kind(kind.config_class(**configs, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.train()


def gemma3():
    vision = {"image_size": 8, "patch_size": 4}
    return with_tower("Gemma3", SLIDING, vision, mm_tokens_per_image=4, image_token_index=IMAGE)


def qwen3_vl():
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    }
    vision = {"depth": 2, "out_hidden_size": 32, "patch_size": 2, "deepstack_visual_indexes": [0, 1]}
    return with_tower("Qwen3VL", {"rope_parameters": rope}, vision, image_token_id=IMAGE)


def qwen3_5():
    """As its checkpoints load: a hybrid with a vision tower."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 0]}
    text = {"rope_parameters": rope, "layer_types": ["linear_attention", "full_attention"]}
    vision = {"depth": 1, "out_hidden_size": 32, "patch_size": 2}
    return with_tower("Qwen3_5", text, vision, image_token_id=IMAGE)


# Gemma 4 does not scale its scores. With random weights, stock float32 is then 1e-4 from float64.
MODELS = {
    "gpt_oss": lambda: tiny("gpt_oss", **SLIDING),
    "gemma2": lambda: eager(tiny("gemma2", attn_logit_softcapping=0.5, **SLIDING)),
    "gemma4_text": lambda: tiny("gemma4_text", **SHARED_KEYS).double(),
    "gemma3": gemma3,
    "gemma3, eager": lambda: eager(gemma3()),
    "gemma4": lambda: with_tower("Gemma4", SHARED_KEYS).double(),
    "qwen3_vl": qwen3_vl,
}

"""A benchmark's recipe, as the memory calculator sees it."""

from gradbook_reference.budget import Decoder
from gradbook_reference.layer_bytes import Family
from gradbook_reference.step_memory import Run

GEMMA4_12B = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "tie_word_embeddings": True,
}
_OSS_DEFAULTS = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
}


def shapes_of(options):
    """The decoder and the family of a config's options, or None if the calculator has no such family."""
    kind = options["model_type"]
    o = _OSS_DEFAULTS | options if kind == "gpt_oss" else options
    if kind in ("llama", "qwen3"):
        family = Family(head_norms=2 * (kind == "qwen3"))
    elif kind == "qwen3_moe":
        family = Family(o["num_experts"], o["num_experts_per_tok"], head_norms=2)
    elif kind == "gpt_oss":
        family = Family(o["num_local_experts"], o["num_experts_per_tok"])
    elif kind == "qwen3_5_text":
        delta = o["linear_num_key_heads"], o["linear_num_value_heads"], o["linear_key_head_dim"]
        family = Family(head_norms=2, output_gate=True, period=o["full_attention_interval"], delta=delta)
    elif kind == "gemma4_text" and not o["hidden_size_per_layer_input"]:
        wide = o["num_global_key_value_heads"], o["global_head_dim"]
        family = Family(head_norms=3, output_norms=True, period=6, wide=wide)
    else:
        return None
    width = o["moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size"]
    heads = o["num_attention_heads"], o["num_key_value_heads"], o["head_dim"]
    tied = o.get("tie_word_embeddings", False)
    return Decoder(o["num_hidden_layers"], o["hidden_size"], width, *heads, o["vocab_size"], tied), family


def run_of(recipe, **settings):
    training = "bf16" if recipe.full else "qlora" if recipe.four_bit else "lora"
    checkpointing = recipe.checkpointing and recipe.activation_bytes is None
    run = Run(training, recipe.batch * recipe.length, recipe.length, checkpointing)
    return run._replace(rank=recipe.rank, expert_rank=recipe.expert_rank, **settings)

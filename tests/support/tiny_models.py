"""Tiny random Hugging Face models, and the means to compare a patched one with its unpatched copy."""

import contextlib
import copy
import dataclasses
from collections import Counter
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import gradbook as gb
from gradbook.ops.experts import node
from gradbook.ops.layers import glu
from gradbook.ops.linear import projection
from gradbook.ops.linear.gather import gather

VOCAB = 96
MAX_PARAMETERS = 30_000_000
DEFAULT = object()  # as an override: keep the config's own value

# A config takes whichever of these it has a field for.
SIZES = {
    VOCAB: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    32: """hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size lru_width
        attention_hidden_size input_embedding_size output_embedding_size""",
    48: """intermediate_size ffn_dim d_ff dff n_inner d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size shared_intermediate_size dim_ff""",
    24: """moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size""",
    16: """head_dim d_head dim_head kv_channels global_head_dim v_head_dim kv_lora_rank q_lora_rank
        o_lora_rank index_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head swa_head_dim
        swa_v_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank mamba_d_state
        state_size ssm_state_size mamba_chunk_size chunk_size index_topk""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads zero_expert_num",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads
        n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts_per_tok moe_topk
        moe_k top_k_experts index_n_heads linear_num_key_heads linear_num_value_heads eos_token_id o_groups
        swa_num_attention_heads""",
    1: """num_key_value_heads n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id
        decoder_start_token_id swa_num_key_value_heads""",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in SIZES.items() for name in names.split()}


def tiny_config(kind, **overrides):
    fields = {field.name: field for field in dataclasses.fields(kind)}
    settings = {name: size for name, size in SIZES.items() if name in fields}
    if "is_decoder" in fields:
        settings["is_decoder"] = True
    for name in kind.sub_configs:
        if (inner := getattr(kind(), name, None)) is not None:
            settings[name] = tiny_config(
                type(inner), **(overrides if name == "text_config" else {})
            ).to_dict()
    settings |= {name: value for name, value in overrides.items() if name in fields}
    return kind(**{name: value for name, value in settings.items() if value is not DEFAULT})


def tiny(model_type, **overrides):
    """That causal LM in training mode, with weights large and varied enough for a wrong formula to show."""
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    config = tiny_config(kind.config_class, **overrides)
    with torch.device("meta"):
        outline = kind(copy.deepcopy(config))
    size = sum(x.numel() for x in [*outline.parameters(), *outline.buffers()])
    if size > MAX_PARAMETERS:
        raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.train()


def tiny_tokenizer():
    """The words w3, w4 and so on are the tokens 3, 4 and so on."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def batch(rows=2, length=8, device="cpu", seed=0):
    """Token ids, and labels with a different number masked in each row."""
    ids = torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))
    labels = ids.masked_fill(torch.arange(length) <= 2 * torch.arange(rows)[:, None] % (length - 2), -100)
    return {"input_ids": ids.to(device), "labels": labels.to(device)}


def step(model, inputs=None, **kwargs):
    """The loss and every gradient of one step. Dropout gets the same random numbers each time."""
    inputs = inputs or batch(device=next(model.parameters()).device)
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(**inputs, **kwargs)[0]
    loss.backward()
    return {"loss": loss.detach()} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def error(got, expected):
    """The largest error of any tensor, relative to its norm, or to the others' if it is mere rounding."""
    assert got.keys() == expected.keys()
    floor = 1e-2 * torch.stack([x.double().norm() for x in expected.values()]).mean()
    errors = [
        (got[n].double() - x.double()).norm() / (x.double().norm() + floor) for n, x in expected.items()
    ]
    return torch.stack(errors).max().item()


def assert_same(got, expected):
    assert error(got, expected) < 2e-5


OPS = {
    "rms_norm": "norm",
    "rope": "rope",
    "attention": "attention",
    "rms_norm_rope": "norm norm rope",
    "linear_cross_entropy": "head",
    "linear_logprobs": "head",
    "linear_token_stats": "head",
}


@contextlib.contextmanager
def counting():
    """Counts gradbook's ops by the kinds in `OPS`. "glu" is a unit, and "mlp" one in a projection."""
    counts = Counter()

    def counted(op, kind):
        def wrapper(*args, **kwargs):
            counts.update(kind.split())
            return op(*args, **kwargs)

        return wrapper

    def counted_gather(layers, dtype, fused, unit, *args):
        counts.update(["mlp"] if unit else [])
        return gather(layers, dtype, fused, unit, *args)

    with (
        mock.patch.multiple(gb, **{name: counted(getattr(gb, name), kind) for name, kind in OPS.items()}),
        mock.patch.object(glu, "GLU", counted(glu.GLU, "glu")),
        mock.patch.object(node, "EXPERTS", counted(node.EXPERTS, "experts")),
        mock.patch.object(projection, "gather", counted_gather),
    ):
        yield counts

"""Padded batches, and pairs of a patched model and its stock copy, for the tests of `pack` and `replay`."""

import contextlib
import copy
from unittest import mock

import peft
import torch

import gradbook.hf
from tiny_models import batch, tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def padded(lengths=(12, 7, 9), width=12, left=False, seed=0):
    """No padded position is scored: the first token of each row has no label."""
    ids, real = (
        batch(len(lengths), width, seed=seed)["input_ids"],
        torch.arange(width) < torch.tensor(lengths)[:, None],
    )
    real = real.flip(1) if left else real
    labels = ids.masked_fill(~real | (real.cumsum(1) == 1), -100)
    inputs = {"input_ids": ids * real, "attention_mask": real.long(), "labels": labels}
    return {name: x.to(DEVICE) for name, x in inputs.items()}


def flattened(inputs):
    """As a padding-free collator gives it."""
    real = inputs["attention_mask"].bool()
    parts = inputs | {"position_ids": real.cumsum(1) - 1}
    return {name: parts[name][real][None] for name in ("input_ids", "labels", "position_ids")}


def with_lora(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(model, config).train()


def pair(model="llama", **options):
    """A patched model, its stock copy, and the patch."""
    model = (tiny(model) if isinstance(model, str) else model).to(DEVICE)
    return model, copy.deepcopy(model), gradbook.hf.patch(model, **options)


def finding(patch, kind):
    (found,) = [f for f in patch.step_findings if f.kind == kind]
    return found


def hybrid(family):
    """A model in which a convolution or a recurrent state mixes the tokens of a row."""
    mixer = {"lfm2": "conv", "qwen3_5_text": "linear_attention"}[family]
    return tiny(family, layer_types=[mixer, "full_attention"], full_attn_idxs=[1], use_cache=False)


@contextlib.contextmanager
def shapes_seen():
    """The rows and length of the batches that patched layers run on. A hook would stop packing."""
    seen, rms_norm = set(), gradbook.rms_norm

    def spy(x, *args, **kwargs):
        if x.dim() == 3:
            seen.add(tuple(x.shape[:2]))
        return rms_norm(x, *args, **kwargs)

    with mock.patch.object(gradbook, "rms_norm", spy):
        yield seen

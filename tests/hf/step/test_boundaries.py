"""Flattened rows: a packed or replayed step finds the sequences that the stock model finds."""

import itertools
import re
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, flash_attention_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.lfm2 import modeling_lfm2

from gradbook.hf import FusionLostWarning
from padded import DEVICE, finding, hybrid, padded, pair
from tiny_models import assert_same, batch, error, step, tiny

pytestmark = pytest.mark.usefixtures("graphs")
HUB = "kernels-community/flash-attn2"


def flash_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale, enable_gqa=True)
    return y.transpose(1, 2)


def flash_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
):
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    parts = [flash_func(*(x[None, a:b] for x in (q, k, v)), 0.0, softmax_scale, causal) for a, b in spans]
    return torch.cat(parts, 1)[0]


@pytest.fixture(autouse=True)
def flash():
    """transformers' own code for FlashAttention, over plain PyTorch in place of the package."""
    functions = flash_func, flash_varlen_func, None, flash_utils._pad_input, flash_utils._unpad_input
    with (
        mock.patch.multiple(
            flash_utils, _lazy_imports=lambda *_, **__: functions, _loaded_implementation=None
        ),
        mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, {HUB: flash_attention_forward}),
        mock.patch.dict(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, {HUB: flash_attention_mask}),
    ):
        yield


def collated(lengths):
    rows = [{"input_ids": batch(1, n + 2, seed=n)["input_ids"][0, :n].tolist()} for n in lengths]
    flat = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in flat.items()}


def bounded_convolution(x, weight, bias=None, activation=None, seq_idx=None, **_):
    """What causal-conv1d computes. transformers' own convolution takes no boundaries."""
    y, seq_idx = (
        0 if bias is None else bias[:, None],
        torch.zeros_like(x[:, 0]) if seq_idx is None else seq_idx,
    )
    for back, taps in enumerate(weight.flip(1).T):
        same = F.pad(seq_idx, (back, -back), value=-1) == seq_idx
        y = y + taps[:, None] * F.pad(x, (back, -back)) * same[:, None]
    return y


def test_a_hybrid_model_is_given_its_boundaries():
    with mock.patch.object(modeling_lfm2, "causal_conv1d_fn", bounded_convolution):
        model, stock, patch = pair(hybrid("lfm2"), pack=True, replay=True, trust_code=True)
        with pytest.warns(FusionLostWarning, match="pack cannot run: its conv layers would carry"):
            for lengths in (5, 7), (7, 5), (5, 7), (7, 5):  # one shape, so one graph
                assert_same(step(model, collated(lengths)), step(stock, collated(lengths)))
        assert finding(patch, "replay").detail.startswith("3 of 4 steps, after 1 capture")
        unbounded = collated((7, 5)) | {"seq_idx": None}
        assert error(step(stock, unbounded), step(stock, collated((7, 5)))) > 0.1


@pytest.mark.filterwarnings("ignore::gradbook.hf.FusionLostWarning")
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_boundaries_that_the_stock_model_refuses_are_refused(family):
    """Without their kernels, some versions of transformers refuse them, and some ignore them."""
    model, stock, _ = pair(hybrid(family), pack=True, replay=True, linear_attention=False)
    try:
        expected = step(stock, collated((5, 7)))
    except ValueError as refusal:
        with pytest.raises(ValueError, match=re.escape(str(refusal))):
            step(model, collated((5, 7)))
    else:
        for _ in range(3):
            assert_same(step(model, collated((5, 7))), expected)


def row(*positions, rows=1):
    return batch(rows, 6, DEVICE) | {"position_ids": torch.tensor([positions] * rows, device=DEVICE)}


def ones():
    return {"attention_mask": torch.ones(1, 6, dtype=torch.int64, device=DEVICE)}


def told(*starts):
    ends = torch.tensor(starts, dtype=torch.int32, device=DEVICE)
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 6, "max_length_k": 6}


# Each batch, and the attention functions under which it is packed.
BATCHES = {
    "restart": (lambda: row(0, 1, 2, 0, 1, 2), "sdpa flash"),
    "restart beside ones": (lambda: row(0, 1, 2, 0, 1, 2) | ones(), "sdpa flash"),
    "restart in two rows": (lambda: row(0, 1, 2, 0, 1, 2, rows=2), "sdpa"),
    "told in two rows": (lambda: row(0, 1, 2, 0, 1, 2, rows=2) | told(0, 3, 6, 9, 12), "sdpa flash"),
    "jump": (lambda: row(0, 1, 2, 20, 21, 22), ""),
    "told the same": (lambda: row(0, 1, 0, 1, 2, 3) | told(0, 2, 6), "sdpa flash"),
    "told otherwise": (lambda: row(0, 1, 2, 0, 1, 2) | told(0, 2, 6), ""),
    "told alone": (lambda: batch(1, 6, DEVICE) | told(0, 2, 6), ""),
    "told beside ones": (lambda: row(0, 1, 2, 3, 4, 5) | ones() | told(0, 2, 6), ""),
    "padded": (padded, "sdpa flash"),
}


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2", HUB])
@pytest.mark.parametrize("name", BATCHES)
def test_the_sequences_are_the_stock_models(name, attention):
    make, packed_under = BATCHES[name]
    model = tiny("llama", use_cache=False)
    model.config._attn_implementation = attention
    model, stock, patch = pair(model, pack=True, replay=True)
    expected = step(stock, make())
    with warnings.catch_warnings(action="ignore", category=FusionLostWarning):
        for _ in range(3):
            assert_same(step(model, make()), expected)
    assert finding(patch, "pack").fused == (("sdpa" if attention == "sdpa" else "flash") in packed_under)


@pytest.mark.parametrize("pack", [False, True])
def test_with_a_cache_the_stock_model_joins_the_sequences_and_the_user_is_told(pack):
    model, stock, _ = pair(tiny("llama", use_cache=True), pack=pack, replay=True)
    with pytest.warns(FusionLostWarning, match="pass use_cache=False"):
        for _ in range(3):
            assert_same(step(model, row(0, 1, 2, 0, 1, 2)), step(stock, row(0, 1, 2, 0, 1, 2)))

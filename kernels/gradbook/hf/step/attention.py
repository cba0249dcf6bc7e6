"""Causal attention within each sequence of a packed batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradbook.hf.core import code
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Keywords
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers import attention_op
from gradbook.hf.layers.attention_terms import TERMS, terms_of
from gradbook.hf.layers.steering import KEYWORD, Rows, budget_of
from gradbook.ops.core.autocast import product_dtype

# Keywords that a model may pass to its attention function, and that transformers' functions ignore
_UNUSED = (
    "position_ids",
    "use_cache",
    "cache_position",
    "position_embeddings",
    "output_hidden_states",
    "output_router_logits",
    "seq_idx",
)
_SPARSE = "indexed_attention"  # in `layer_types`. Its masks are built even from a mask that is ready.
NO_KEYWORDS = "its layers do not pass keywords on to attention"
OWN_MASK = "its attention makes a mask of its own"
NOT_CAUSAL = "its attention is not causal"


def arguments(decoder: nn.Module, positions: Tensor, rows: Rows) -> Keywords:
    """The arguments for a decoder's call on packed tokens, beside those tokens.

    The mask is empty. So transformers builds no mask of its own, and any attention function but ours raises.
    """
    mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=positions.device)
    types = getattr(decoder.config, "layer_types", None) or ()
    return {
        "position_ids": positions,
        "attention_mask": dict.fromkeys(types, mask) if _SPARSE in types else mask,
        "use_cache": False,
        KEYWORD: rows,
        "seq_idx": rows,
    }


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From [rows, heads, length, width] to [rows, length, heads, width], as transformers' functions do."""
    rows = kwargs.pop(KEYWORD, None)
    if rows is None:
        raise Decline(NO_KEYWORDS)
    if budget_of(module) is not None:
        kwargs.pop("indices", None)
    given = {
        name: x for name, x in kwargs.items() if x is not None and x is not False and name not in _UNUSED
    }
    unknown = given.keys() - TERMS.keys()
    if unknown:
        raise Decline(f"its attention takes {min(unknown)}, which the op does not")
    if attention_mask is not None and attention_mask.numel():
        raise Decline(OWN_MASK)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if not is_causal:
        raise Decline(NOT_CAUSAL)
    attention_op.check_call(query, value, dropout, warns=True)
    terms = _terms(module, (query, key, value), given | {"scaling": scaling}) if given else {}
    window = attention_op.window_of(sliding_window, rows.longest)
    is_narrow = query.shape[3] <= attention_op.WIDEST_FOR_PYTORCH
    if rows.starts is None and window is None and is_narrow and not terms:
        return _by_pytorch(query, key, value, scaling), None
    options = {"cu_seqlens": rows.starts, "window": window, "scale": scaling, **terms}
    return attention_op.attend(module, query, key, value, **options), None


def _terms(module: Any, qkv: tuple[Tensor, ...], kwargs: Keywords) -> Keywords:
    """The cap and the sinks that the stock layer applies. Flash and flex attention do as the eager one."""
    found = code.globals_read(stock_class(module).forward)
    if module.config.stock._attn_implementation == "sdpa":
        return terms_of(found["ALL_ATTENTION_FUNCTIONS"]["sdpa"], module, qkv, torch.bool, kwargs)
    return terms_of(found["eager_attention_forward"], module, qkv, torch.float32, kwargs)


def _by_pytorch(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Rows of equal length, where cuDNN is faster than the op."""
    q, k, v = (x.to(product_dtype(x)) for x in (q, k, v))
    group = q.shape[1] // k.shape[1]
    cuda = torch.backends.cuda
    if (
        group > 1
        and q.is_cuda
        and not cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0, True, True))
    ):
        k = k.repeat_interleave(group, 1)  # only FlashAttention and cuDNN share keys
        v = v.repeat_interleave(group, 1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True).transpose(
        1, 2
    )

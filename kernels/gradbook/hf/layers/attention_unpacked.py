"""The op in a call that is not packed, where the model's own attention function would be slow.

That function is given a mask, and the op is not. So the mask is read, once for all the layers that share it.
The model's own function still serves the queries that see something else, such as padding or an image's.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.hooks import has_users_hook
from gradbook.hf.core.override import Keywords
from gradbook.hf.core.subclass import override_of
from gradbook.hf.layers import attention_mask, attention_op
from gradbook.hf.layers.attention_mask import Layout
from gradbook.hf.layers.attention_terms import Function, terms_of
from gradbook.plain import has_global_hooks, is_plain
from gradbook_reference.pieces import has_values

REGISTRY = "ALL_ATTENTION_FUNCTIONS"  # the global from which a layer takes its attention function


class Registry:
    """Takes the place of transformers' registry, in a copy of an attention layer's forward."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["stock"], name)

    def __getitem__(self, name: str) -> Function:
        return self.stock[name]

    def get_interface(self, name: str | None, default: Function) -> Function:
        function = self.stock.get_interface(name, default)
        if torch.compiler.is_compiling() or name not in ("sdpa", "eager", None):
            return function
        return functools.partial(_attention, function, name == "sdpa")


def _attention(
    stock: Function,
    is_sdpa: bool,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`stock`, or the op in its place."""
    if len(args) == 1 and _may_gain(is_sdpa, module, q, k, v, args[0], kwargs):
        try:
            output = _fused(stock, is_sdpa, module, (q, k, v), args[0], kwargs)
        except Decline as reason:
            override_of(module).lose_attention(reason)
        else:
            if output is not None:
                return output, None
    return stock(module, q, k, v, *args, **kwargs)


def _may_gain(
    is_sdpa: bool, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, kwargs: Keywords
) -> bool:
    """Whether this is causal attention without a cached past, for which PyTorch may have no fast kernel."""
    if mask is None and q.shape[-1] <= attention_op.WIDEST_FOR_PYTORCH:
        return False
    override = override_of(module)
    if not (isinstance(override, attention_op.AttentionOverride) and override.record.attention):
        return False
    if q.dim() != 4 or not 1 < q.shape[2] == k.shape[2] or not all(map(is_plain, (q, k, v))):
        return False
    is_causal = kwargs.get("is_causal")
    if not (getattr(module, "is_causal", False) if is_causal is None else is_causal) or not has_values(q):
        return False
    may_be_flattened = is_sdpa and len(q) == 1
    return may_be_flattened or _is_beyond_sdpa(q, kwargs) or _window(q, kwargs) is not None


def _is_beyond_sdpa(q: Tensor, kwargs: Keywords) -> bool:
    has_terms = kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None
    return has_terms or q.shape[3] > attention_op.WIDEST_FOR_PYTORCH


def _window(q: Tensor, kwargs: Keywords) -> int | None:
    return attention_op.window_of(kwargs.get("sliding_window"), q.shape[2])


def _fused(
    stock: Function, is_sdpa: bool, module: nn.Module, qkv: tuple[Tensor, ...], mask: Any, kwargs: Keywords
) -> Tensor | None:
    """The op's output; or None, if the mask shows that there is nothing to gain."""
    q, k, v = qkv
    window = None if mask is None else _window(q, kwargs)
    layout = _layout(mask, q, window, getattr(module, "layer_idx", None) or 0)
    if is_sdpa and q.shape[3] <= attention_op.WIDEST_FOR_PYTORCH:
        if window is None and (layout.cu_seqlens is None or layout.others):
            return None
        if layout.others:
            raise Decline("the batch is padded, or its mask is not causal; see pack", warns=False)
    if layout.others == slice(0, q.shape[2]):
        raise Decline("its mask hides keys from queries at every position; see pack", warns=False)
    if not is_sdpa:
        _check_weights_unread(module, kwargs)
    attention_op.check_call(q, v, kwargs.get("dropout", 0.0), warns=False)
    terms = terms_of(stock, module, qkv, None if mask is None else mask.dtype, kwargs)
    out = attention_op.attend(
        module, q, k, v, cu_seqlens=layout.cu_seqlens, window=window, scale=kwargs.get("scaling"), **terms
    )
    others = layout.others
    if others is None:
        return out
    theirs = stock(module, q[:, :, others], k, v, mask[:, :, others], **kwargs)[0]
    return torch.cat([out[:, : others.start], theirs, out[:, others.stop :]], dim=1)


def _layout(mask: Any, q: Tensor, window: int | None, layer: int) -> Layout:
    if mask is None:
        return Layout(None, None)
    rows, _, length, _ = q.shape
    if not attention_mask.is_square(mask, rows, length):
        raise Decline("its mask is not one constant matrix for all the heads", warns=False)
    if attention_op.is_capturing():
        raise Decline("a graph cannot read its mask; a packed step needs none", warns=False)
    return attention_mask.layout_of(mask, rows, window, layer)


def _check_weights_unread(module: Any, kwargs: Keywords) -> None:
    """The eager function returns the attention weights too, which the op never holds."""
    if kwargs.get("output_attentions") or module.config.output_attentions:
        raise Decline("the call has output_attentions", warns=False)
    if has_users_hook(module) or has_global_hooks():
        raise Decline("it has a hook, which may read the attention weights")

"""Proves that a decoder gives the same results on packed rows, and that they do not leak into each other.

The decoder's own code runs on a CPU miniature of it. That has every layer at its real width, but a cheap map
in place of each projection, and windows so short that a few tokens cross them.
"""

import copy
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf import adapter, hub, mlp, probe
from gradbook.hf.override import Unfusable
from gradbook.hf.step import attention
from gradbook.hf.step.packing import packing_of
from gradbook.hf.subclass import stock_class

_MASK = ((1, 1, 1, 1, 1, 1, 1, 1, 1), (0, 0, 1, 1, 1, 1, 1, 1, 1), (1, 1, 1, 1, 1, 1, 1, 0, 0))
_SPAN = re.compile(r"(window|window_size|chunk_size|local_attention)$")  # a setting in tokens
_SHORT_SPAN = 3
_MOST_ELEMENTS = 2**26  # in the weights that the miniature cannot leave out
_randn = functools.partial(torch.randn, dtype=torch.float32)  # whatever the default dtype is


class _Tokenwise(nn.Module):
    """Stands in for a projection, or for a stack of experts: a random map of rank 8, on each token alone."""

    def __init__(self, original: Any, width: int | None) -> None:
        super().__init__()
        self.out_features, self.in_features = width, getattr(original, "in_features", None)
        self.weight, self.bias, self.seed = torch.empty(0), None, int(torch.randint(2**31, ()))

    def forward(self, x: Tensor, *routing: Any, **named: Any) -> Tensor:
        generator, width = torch.Generator().manual_seed(self.seed), x.shape[-1]
        down, up = (_randn(8, n, generator=generator) for n in (width, self.out_features or width))
        y = (x.float() @ down.T / width**0.5).tanh() @ up / 3
        for weights in (t for t in (*routing, *named.values()) if t.is_floating_point()):
            y = y * (1 + weights.square().sum(-1).reshape(*y.shape[:-1], 1))  # the router's part counts too
        return y


class _Table(nn.Embedding):
    """Stands in for the embedding, and takes any id."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input % self.num_embeddings)


def _is_projection(module: Any) -> bool:
    if adapter.is_candidate(module):
        variants = {type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()}
        if any(name.startswith("ALora") for name in variants):  # hooks bring the offsets, unseen here
            raise Unfusable("aLoRA treats the positions of each row differently")
        is_lora = hasattr(module, "lora_A") and all(name.startswith("Dora") for name in variants)
        return is_lora and _is_projection(module.get_base_layer())
    owner = next(kind for kind in stock_class(module).__mro__ if "forward" in vars(kind))
    packaged = isinstance(module, nn.Linear) and owner.__module__.startswith("bitsandbytes.")
    return owner is nn.Linear or packaged or f"{owner.__module__}.{owner.__name__}".endswith("utils.Conv1D")


class _Miniature:
    """Builds the stand-ins.

    Attributes:
        names: Each stand-in's name in the decoder.
    """

    def __init__(self, decoder: Any) -> None:
        self.embedding, self.elements = decoder.get_input_embeddings(), 0
        self.names: dict[nn.Module, str] = {}
        self.configs: dict[int, Any] = {}

    def of(self, module: Any, name: str) -> Any:
        if name and module is not self.embedding and hub.has_foreign_forward(module):
            raise Unfusable(f"another library has replaced the forward of {name}")
        if _is_projection(module) or mlp.is_experts(module):
            return _Tokenwise(module, getattr(module, "nf", None) or getattr(module, "out_features", None))
        if module is self.embedding:  # it runs on the padded batch, so what it computes does not matter
            width = next(m.embedding_dim for m in module.modules() if hasattr(m, "embedding_dim"))
            return _Table(16, width, dtype=torch.float32)
        result = probe.shallow_copy(module)
        result.__class__ = stock_class(module)
        self._shorten(vars(result))
        vars(result).update(
            {"gradient_checkpointing": False} if "gradient_checkpointing" in vars(result) else {}
        )
        for key, x in module._parameters.items():
            result._parameters[key] = x if x is None else nn.Parameter(self._random(x), False)
        for key, x in module._buffers.items():
            result._buffers[key] = x if x is None else self._random(x) if x.is_meta else _widened(x)
        for key, child in module._modules.items():
            result._modules[key] = child if child is None else self.of(child, f"{name}.{key}".lstrip("."))
        self.names[result] = name
        return result

    def _random(self, like: Tensor) -> Tensor:
        if like.dim() == 2 and len(like) > 4096:  # a table: few of its rows are read
            return _randn(like.shape[1]).expand(like.shape) * 0.1
        self.elements += like.numel()
        if self.elements > _MOST_ELEMENTS:
            raise Unfusable("it has large weights outside its linear layers, so it cannot be probed")
        return _randn(like.shape) / (like.shape[-1] ** 0.5 if like.dim() > 1 else 1)

    def _shorten(self, attributes: dict[str, Any]) -> None:
        for key, value in attributes.items():
            if type(value) is int and value > _SHORT_SPAN and _SPAN.search(key):
                attributes[key] = _SHORT_SPAN
            elif key == "config":
                attributes[key] = self._config(value)

    def _config(self, config: Any) -> Any:
        if id(config) not in self.configs:
            own = self.configs[id(config)] = copy.deepcopy(config)
            self._shorten(vars(own))
            own._attn_implementation = "eager"
            vars(own).update({key: False for key in vars(own) if key.lstrip("_").startswith("output_")})
        return self.configs[id(config)]


def _widened(x: Tensor) -> Tensor:
    return x.to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)


class _NoNumbering(torch.overrides.TorchFunctionMode):
    """A token's number in the packed row is not its position. Far from 0 that may matter, unseen here."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result * 1009 + 100_003 if func is torch.arange and len(result) == self.tokens else result


@contextmanager
def _probing(how: str) -> Iterator[None]:
    try:
        with probe.isolated(), torch.no_grad():
            yield
    except Unfusable:
        raise
    except Exception as error:  # code that we have never seen may fail in any way
        raise Unfusable(f"it could not be probed{how} ({probe.summary(error)})") from error


class Trial:
    """Making one shows that the decoder may be given embeddings in place of ids, or raises `Unfusable`."""

    def __init__(self, decoder: Any) -> None:
        with _probing(""):
            builder = _Miniature(decoder)
            self.model, self.names = builder.of(decoder, "").eval(), builder.names
            self.real = torch.tensor(_MASK, dtype=torch.bool)
            pad = getattr(decoder.config, "pad_token_id", None) or 0  # RoBERTa's positions skip that id
            ids = torch.randint(3, 16, self.real.shape).masked_fill(~self.real, pad)
            rest = {"attention_mask": self.real.long(), "use_cache": False}
            self.expected, self.embeddings = (
                self.model(input_ids=ids, **rest)[0],
                self.model.get_input_embeddings()(ids),
            )
            if not self._agrees(self.model(inputs_embeds=self.embeddings.clone(), **rest)[0]):
                raise Unfusable("it needs the token ids, and not only their embeddings")

    def _agrees(self, hidden: Tensor) -> bool:
        return bool((hidden - self.expected)[self.real].norm() <= 1e-4 * self.expected[self.real].norm())

    def packed(self) -> list[str]:
        """The names of the decoder's attention layers. Raises `Unfusable` if its rows cannot be packed."""
        from transformers import AttentionInterface

        AttentionInterface.register(attention.NAME, attention.packed_attention)
        layers = [
            m for m, name in self.names.items() if name and "config" in vars(m) and hasattr(m, "is_causal")
        ]
        if not layers:
            raise Unfusable("it has no attention layer that transformers' interface serves")
        for layer in layers:
            layer.config = attention.steered(layer, {attention.KEYWORD: None}).config
        with _probing(" on packed rows"):
            if self._leaks():
                raise Unfusable("its rows leak into each other when they are packed")
            if not self._agrees(self._run_packed(self.embeddings)):
                raise Unfusable("packed rows give other results than padded ones")
            self.model.train()
            if self._leaks():
                raise Unfusable("in training, its rows leak into each other when they are packed")
        return [self.names[layer] for layer in layers]

    def _leaks(self) -> bool:
        """The middle row is NaN. However faint a leak is, it carries that to a neighbour."""
        poisoned = self.embeddings.index_fill(0, torch.tensor([1]), torch.nan)
        return not self._run_packed(poisoned)[::2].isfinite().all()

    def _run_packed(self, embeddings: Tensor) -> Tensor:
        real, device = self.real, embeddings.device
        positions = torch.arange(real.shape[1]).expand(real.shape)
        first = real & (real.cumsum(1) == 1)
        packing = packing_of(real.numpy(), first.numpy(), positions.numpy(), False, device)
        with _NoNumbering(packing.real):
            output = self.model(
                **attention.arguments(packing.pack(embeddings), packing.positions, packing.rows)
            )
        return packing.unpack(output[0])

"""A copy of a decoder that is cheap to run on the CPU.

It has every layer at its real width and with its real settings, but a cheap map in place of each projection.
"""

import copy
import functools
import re
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gradbook.hf.core import hollow
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.layers.experts import holds_stacks
from gradbook.hf.layers.steering import Rows, is_mixer, rows_of
from gradbook.hf.linear.adapter import FusedAdapter
from gradbook.hf.linear.stack_adapter import StackAdapter

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_SPAN = re.compile(r"(window|window_size|chunk_size|local_attention)$")  # a setting in tokens
_SHORT_SPAN = 3
_MOST_ELEMENTS = 2**26  # in the weights that the miniature cannot leave out
_randn = functools.partial(torch.randn, dtype=torch.float32)  # whatever the default dtype is


class _Tokenwise(nn.Module):
    """In place of a projection, or of a stack of experts: a random map of rank 8, on each token alone."""

    def __init__(self, original: nn.Module, width: int | None) -> None:
        super().__init__()
        self.out_features = width
        self.in_features = getattr(original, "in_features", None)
        self.weight = torch.empty(0)
        self.bias = None
        self.seed = int(torch.randint(2**31, ()))

    def forward(self, x: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(self.seed)
        width = x.shape[-1]
        down = _randn(8, width, generator=generator)
        up = _randn(8, self.out_features or width, generator=generator)
        # With the offset, a deep stack of these and of norms does not amplify rounding errors.
        y = ((x.float() @ down.T / width**0.5).tanh() + 0.5) @ up / 3
        for weights in (t for t in (*routing, *named.values()) if t.is_floating_point()):
            y = y * (1 + weights.square().sum(-1).reshape(*y.shape[:-1], 1))  # the router's part counts too
        return y


class MixerStandIn(_Tokenwise):
    """In place of a fused layer that mixes tokens without attention. Its own probe has proved that layer.

    Attributes:
        rows: The boundaries that its latest call was given.
        mask: Likewise, the padding mask.
    """

    rows: Rows | None = None
    mask: Tensor | None = None

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        self.rows = rows_of(kwargs)
        self.mask = kwargs.get("attention_mask")
        return super().forward(hidden_states)


class _Table(nn.Embedding):
    """Takes the place of the embedding, and takes any id."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input % self.num_embeddings)


def _lora_variants(module: nn.Module) -> list[str]:
    return [type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()]


def _is_tokenwise(module: Any) -> bool:
    """Whether `module` is known to treat each token alone: a linear layer, with or without LoRA."""
    if FusedAdapter.is_candidate(module):
        is_lora = hasattr(module, "lora_A") and all(
            name.startswith("Dora") for name in _lora_variants(module)
        )
        return is_lora and _is_tokenwise(module.get_base_layer())
    owner = next(kind for kind in stock_class(module).__mro__ if "forward" in vars(kind))
    packaged = isinstance(module, nn.Linear) and owner.__module__.startswith("bitsandbytes.")
    return owner is nn.Linear or packaged or f"{owner.__module__}.{owner.__name__}".endswith("utils.Conv1D")


class Miniature:
    """The copy of one decoder.

    Attributes:
        model: The copy, in evaluation mode.
        names: The name that each of its modules has in the decoder.
    """

    def __init__(self, decoder: "PreTrainedModel") -> None:
        self._embedding = decoder.get_input_embeddings()
        self._elements = 0
        self._configs: dict[int, PreTrainedConfig] = {}
        self.names: dict[nn.Module, str] = {}
        self.model = self._copy(decoder, "").eval()
        self._attention = "sdpa" if decoder.config._attn_implementation == "sdpa" else "eager"
        self.set_attention(None)

    def set_attention(self, name: str | None) -> None:
        """Use that attention function and its masks. None means SDPA if the model uses it, and else eager."""
        for config in self._configs.values():
            config._attn_implementation = name or self._attention

    def shorten_windows(self) -> None:
        """Make every window so short that a few tokens cross it."""
        for attributes in map(vars, [*self.names, *self._configs.values()]):
            for key, value in attributes.items():
                if type(value) is int and value > _SHORT_SPAN and _SPAN.search(key):
                    attributes[key] = _SHORT_SPAN

    def _copy(self, module: Any, name: str) -> Any:
        if any(variant.startswith("ALora") for variant in _lora_variants(module)):
            raise Decline("aLoRA treats the positions of each row differently")
        if StackAdapter.is_candidate(module) and hasattr(module, "lora_A"):  # it only changes a weight
            return self._copy(module.base_layer, f"{name}.base_layer")
        if _is_tokenwise(module) or holds_stacks(module):
            return _Tokenwise(module, getattr(module, "nf", None) or getattr(module, "out_features", None))
        if is_mixer(module):
            return MixerStandIn(module, None)
        if module is self._embedding:  # it runs on the padded batch, so what it computes does not matter
            width = next(m.embedding_dim for m in module.modules() if hasattr(m, "embedding_dim"))
            return _Table(16, width, dtype=torch.float32)
        result = hollow.of(module, lambda key, child: self._copy(child, f"{name}.{key}".lstrip(".")))
        if "config" in vars(result):
            result.config = self._config(module.config)
        for key, x in module._parameters.items():
            result._parameters[key] = x if x is None else nn.Parameter(self._random(x), False)
        for key, x in module._buffers.items():
            result._buffers[key] = x if x is None else self._buffer(x)
        self.names[result] = name
        return result

    def _buffer(self, x: Tensor) -> Tensor:
        if x.is_meta:
            return self._random(x)
        return x.to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)

    def _random(self, like: Tensor) -> Tensor:
        if like.dim() == 2 and len(like) > 4096:  # a table: its rows differ, but overlap in memory
            return (0.1 * _randn(sum(like.shape))).as_strided(like.shape, (1, 1))
        self._elements += like.numel()
        if self._elements > _MOST_ELEMENTS:
            raise Decline("it has large weights outside its linear layers, so it cannot be probed")
        return _randn(like.shape) / (like.shape[-1] ** 0.5 if like.dim() > 1 else 1)

    def _config(self, config: "PreTrainedConfig") -> "PreTrainedConfig":
        """The miniature's copy of `config`, with every extra output turned off."""
        if id(config) not in self._configs:
            own = copy.deepcopy(config)
            self._configs[id(config)] = own
            vars(own).update({key: False for key in vars(own) if key.lstrip("_").startswith("output_")})
        return self._configs[id(config)]

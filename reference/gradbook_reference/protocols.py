"""The functions that a reference module and its Triton twin both have. The reference documents each.

A module satisfies a protocol by having its functions. mypy checks both sides in `gradbook.backends`.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from gradbook_reference import adamw, attention, divergence, soft_targets
from gradbook_reference.four_bit import FourBit, FourBitStack
from gradbook_reference.glu import Unit
from gradbook_reference.grouped import Extras, Rows
from gradbook_reference.labels import Labels
from gradbook_reference.lora import Masks
from gradbook_reference.rms_norm_rope import Variant
from gradbook_reference.routing import Routes
from gradbook_reference.sparse import SparseStatistics, SparseTerms
from gradbook_reference.statistics import Classes, Statistics, Terms, Wanted

Pair = tuple[Tensor | None, Tensor | None]


# fmt: off
class GLU(Protocol):
    def forward(self, gate: Tensor, up: Tensor | None, unit: Unit) -> Tensor: ...
    def backward(self, dh: Tensor, gate: Tensor, up: Tensor | None, unit: Unit, needs: Sequence[bool],
                 h_out: Tensor | None = None) -> Pair: ...


class Routing(Protocol):
    def route(self, ids: Tensor, scores: Tensor, experts: int) -> tuple[Routes, Tensor]: ...
    def combine(self, values: Tensor, routes: Routes, out: Tensor) -> None: ...


class Grouped(Protocol):
    def product(self, x: Rows, weight: Tensor | FourBitStack, routes: Routes, extras: Extras = ...,
                transposed: bool = ..., scale: float | None = ...,
                dtype: torch.dtype | None = ...) -> Tensor: ...
    def weight_gradient(self, dy: Rows, x: Rows, routes: Routes, like: Tensor) -> Tensor: ...


class ScoredGLU(Protocol):
    def forward(self, z: Tensor, routes: Routes, unit: Unit, interleaved: bool) -> Tensor: ...
    def backward(self, dm: Tensor, z: Tensor, routes: Routes, unit: Unit, interleaved: bool,
                 from_bias: Tensor | None, dz: Tensor | None, dscores: Tensor | None,
                 m: Tensor | None) -> None: ...


class RMSNorm(Protocol):
    def forward(self, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float,
                round_before_weight: bool, residual: Tensor | None,
                out_dtype: Any) -> tuple[Tensor, Tensor, Any]: ...
    def backward(self, dy: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor, weight_offset: float,
                 round_before_weight: bool, dtotal: Tensor | None, needs: Sequence[bool]) -> Pair: ...


class GatedRMSNorm(Protocol):
    def forward(self, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float,
                activation: str) -> tuple[Tensor, Tensor]: ...
    def backward(self, dy: Tensor, x: Tensor, gate: Tensor, weight: Tensor | None, rstd: Tensor,
                 activation: str, dgate: Tensor | None, needs: Sequence[bool]) -> Pair: ...


class CausalConv1d(Protocol):
    def positions(self, x: Tensor, cu_seqlens: Tensor | None) -> Tensor: ...
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, position: Tensor,
                activation: str | None) -> Tensor: ...
    def backward(self, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, position: Tensor,
                 activation: str | None, dx: Tensor | None, needs: Sequence[bool]) -> Pair: ...


class RoPE(Protocol):
    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, heads_dim: int,
                rotary_dim: int | None) -> tuple[Tensor, Tensor]: ...
    def backward(self, dq_out: Tensor | None, dk_out: Tensor | None, cos: Tensor, sin: Tensor,
                 interleaved: bool, heads_dim: int, rotary_dim: int | None, swapped: bool | None) -> Pair: ...


class RMSNormRoPE(Protocol):
    def forward(self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor,
                v: Variant) -> tuple[Tensor, Tensor]: ...
    def backward(self, dq_out: Tensor | None, dk_out: Tensor | None, inputs: Sequence[Tensor], v: Variant,
                 needs: Sequence[bool]) -> list[Tensor | None]: ...


class Sequences(Protocol):
    def is_valid(self, cu_seqlens: Tensor, tokens: int) -> Tensor: ...


class Attention(Protocol):
    def forward(self, inputs: attention.Inputs, variant: attention.Variant) -> tuple[Tensor, Tensor]: ...
    def backward(self, dout: Tensor, inputs: attention.Inputs, out: Tensor, lse: Tensor,
                 variant: attention.Variant, needs: Sequence[bool]) -> list[Tensor | None]: ...


class LoRA(Protocol):
    def shrink(self, x: Tensor, a: Tensor, masks: Masks | None) -> Tensor: ...
    def expand(self, s: Tensor, bs: Sequence[Tensor], scales: Sequence[float],
               biases: Sequence[Tensor | None], ys: Sequence[Tensor]) -> None: ...
    def expand_backward(self, dys: Sequence[Tensor], s: Tensor, bs: Sequence[Tensor], scales: Sequence[float],
                        need_ds: bool, need_db: bool) -> tuple[Tensor | None, Sequence[Tensor | None]]: ...
    def shrink_backward(self, ds: Tensor, x: Tensor | None, a: Tensor, masks: Masks | None,
                        dx: Tensor | None) -> Tensor | None: ...
    def glu_shrink(self, gate: Tensor, up: Tensor | None, unit: Unit, a: Tensor,
                   masks: Masks | None) -> tuple[Tensor, Tensor]: ...
    def glu_shrink_backward(self, dh: Tensor, ds: Tensor, gate: Tensor, up: Tensor | None, unit: Unit,
                            a: Tensor, masks: Masks | None) -> tuple[Pair, Tensor | None]: ...


class Dequantiser(Protocol):
    def dequantise_stack(self, w: FourBitStack, dtype: torch.dtype) -> Tensor: ...
    def dequantise(self, w: FourBit, dtype: torch.dtype) -> Tensor: ...


class LogSumExp(Protocol):
    def forward(self, x: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor, Tensor]: ...
    def backward(self, dy: Tensor, x: Tensor, top: Tensor, total: Tensor, scale: float,
                 cap: float | None) -> Tensor: ...


class CrossEntropy(Protocol):
    def forward(self, z: Tensor, target: Tensor, classes: Classes, wanted: Wanted) -> Statistics: ...
    def merge(self, a: Statistics, b: Statistics) -> Statistics: ...
    def backward(self, z: Tensor, target: Tensor, classes: Classes, terms: Terms, out: Tensor) -> None: ...


class LinearCrossEntropy(Protocol):
    def exp_product(self, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, classes: Classes,
                    E: Tensor | None, live: Tensor | None) -> Statistics: ...
    def fold_target(self, E: Tensor, target: Tensor, classes: Classes, stats: Statistics,
                    terms: Terms) -> Tensor: ...
    def gradient_product(self, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
                         classes: Classes, terms: Terms, out: Tensor) -> None: ...


class Divergence(Protocol):
    def forward(self, student: divergence.Logits, teacher: divergence.Logits,
                beta: float) -> divergence.Statistics: ...
    def backward(self, student: divergence.Logits, teacher: divergence.Logits, beta: float,
                 stats: divergence.Statistics, out: Tensor) -> None: ...


class Sparse(Protocol):
    def id_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor,
                  classes: Classes) -> Tensor: ...
    def chain(self, stats: SparseStatistics, ids: Tensor, anchor: Tensor, d: Tensor,
              classes: Classes) -> SparseTerms: ...
    def write_entries(self, g: Tensor, terms: SparseTerms, classes: Classes,
                      scale: Tensor | None) -> None: ...


class SoftTargets(Protocol):
    def forward(self, z: Tensor, target: Tensor, classes: Classes,
                smoothing: float) -> soft_targets.Statistics: ...
    def backward(self, z: Tensor, target: Tensor, classes: Classes, smoothing: float,
                 terms: soft_targets.Terms, dz: Tensor | None, dtarget: Tensor | None) -> None: ...


class LabelReader(Protocol):
    def read(self, target: Tensor, vocab: int, ignore_index: int, excluded: int | None,
             sort: bool) -> Labels: ...


class AdamW(Protocol):
    def step(self, slots: adamw.Slots, settings: adamw.Settings) -> None: ...
    def sum_of_squares(self, grads: Sequence[Tensor]) -> Tensor: ...


class Scaling(Protocol):
    def scale_rows(self, x: Tensor, scale: Tensor, out: Tensor) -> Tensor: ...
    def scale_in_place(self, x: Tensor, factor: Tensor) -> Tensor: ...
# fmt: on

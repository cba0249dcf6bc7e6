"""The objectives for losses with one target class a token. `loops.Objective` documents their methods."""

import torch
from torch import Tensor

from gradbook.backends import Implementation
from gradbook.head.loops import Piece
from gradbook.runtime.matmul import logits
from gradbook_reference.statistics import Classes, Statistics, Terms, Wanted, merge


class GeneralPath:
    """A cuBLAS matmul writes the logits, then the two kernels of `cross_entropy` pass over them."""

    stores_logits = True

    def __init__(self, code: Implementation, dtype: torch.dtype, classes: Classes, wanted: Wanted) -> None:
        self.code, self.dtype, self.classes, self.wanted = code, dtype, classes, wanted

    def start(self, piece: Piece, z: Tensor | None, live: Tensor | None) -> Statistics:
        assert z is not None
        logits(*piece.head, out=z)
        return self.code.cross_entropy.forward(z, piece.target, _of(piece, self.classes), self.wanted)

    def merge(self, a: Statistics, b: Statistics) -> Statistics:
        return self.code.cross_entropy.merge(a, b)

    def finish(self, z: Tensor, target: Tensor, stats: Statistics, terms: Terms) -> Tensor | None:
        self.code.cross_entropy.backward(z, target, self.classes, terms, z)
        return None

    def scaled(self, x: Tensor, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        return x if out is None else out.copy_(x)

    def gradient(self, piece: Piece, terms: Terms, out: Tensor) -> None:
        logits(*piece.head, out=out)
        self.code.cross_entropy.backward(out, piece.target, _of(piece, self.classes), terms, out)


class FastPath:
    """Our own matmul takes exp in its epilogue, so nothing passes over the logits. No optional statistics."""

    stores_logits = False
    merge = staticmethod(merge)

    def __init__(self, code: Implementation, dtype: torch.dtype, classes: Classes) -> None:
        self.kernels, self.scaling = code.linear_cross_entropy, code.scaling
        self.dtype, self.classes = dtype, classes

    def start(self, piece: Piece, z: Tensor | None, live: Tensor | None) -> Statistics:
        return self.kernels.exp_product(*piece.head, piece.target, _of(piece, self.classes), z, live)

    def finish(self, z: Tensor, target: Tensor, stats: Statistics, terms: Terms) -> Tensor | None:
        return self.kernels.fold_target(z, target, self.classes, stats, terms)

    def scaled(self, x: Tensor, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
        assert scale is not None
        return self.scaling.scale_rows(x, scale, x.new_empty(x.shape) if out is None else out)

    def gradient(self, piece: Piece, terms: Terms, out: Tensor) -> None:
        self.kernels.gradient_product(*piece.head, piece.target, _of(piece, self.classes), terms, out)


def _of(piece: Piece, classes: Classes) -> Classes:
    return classes if piece.cols is None else classes.block(piece.cols)

"""The objective for logits with a low-rank term, z = x Wᵀ + b + s Bᵀ, as LoRA on the head gives.

The loop's head is x, W and b. The objective adds the term, and sums its gradients: dS = G B, dB = Gᵀ S.
"""

from torch import Tensor

from gradbook.head.loops import Piece
from gradbook.head.objectives import GeneralPath, _of
from gradbook.head.second import SecondHead
from gradbook.runtime.matmul import logits, matmul, product
from gradbook_reference.statistics import Statistics, Terms


class LowRank(GeneralPath):
    """`loops.Objective` documents its methods.

    Attributes:
        ds, db: Where to add the selected tokens' dS, and dB. None for a gradient that is not needed.
    """

    ds: Tensor | None = None
    db: Tensor | None = None

    def __init__(self, plain: GeneralPath, term: SecondHead, fused: bool) -> None:
        super().__init__(plain.code, plain.dtype, plain.classes, plain.wanted)
        self.term = term
        self.fused = fused

    def start(self, piece: Piece, z: Tensor | None, live: Tensor | None) -> Statistics:
        assert z is not None
        self._logits(piece, z)
        return self.code.cross_entropy.forward(z, piece.target, _of(piece, self.classes), self.wanted)

    def finish(self, z: Tensor, target: Tensor, stats: Statistics, terms: Terms) -> Tensor | None:
        super().finish(z, target, stats, terms)
        self._add_gradients(z)
        return None

    def gradient(self, piece: Piece, terms: Terms, out: Tensor) -> None:
        self._logits(piece, out)
        self.code.cross_entropy.backward(out, piece.target, _of(piece, self.classes), terms, out)
        self._add_gradients(out)

    def _logits(self, piece: Piece, z: Tensor) -> None:
        """Beside cuBLAS the small terms come first, so that the large one is rounded only once."""
        self._s, self._b, _ = self.term.of(piece)
        self._rows = piece.rows or slice(None)
        self._cols = piece.cols or slice(None)
        x, weight, bias = piece.head
        if self.fused:
            from gradbook.fused import lora_product

            if lora_product.serves(x, [weight, z], [self._b]):
                return lora_product.product(x, weight, bias, self._s.contiguous(), self._b, 1.0, z)
        logits(self._s, self._b, bias, out=z)
        product(x, weight, z, add=True)

    def _add_gradients(self, g: Tensor) -> None:
        """For the piece whose logits were made last."""
        if self.ds is not None:
            matmul(g, self._b, self.ds[self._rows], add=True)
        if self.db is not None:
            matmul(g.T, self._s, self.db[self._cols], add=True)

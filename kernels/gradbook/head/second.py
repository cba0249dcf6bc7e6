"""A second pair of operands that an objective multiplies beside the loop's own: a teacher's, or LoRA's."""

from torch import Tensor

from gradbook.head.loops import Head, Piece
from gradbook.head.selection import Selection


class SecondHead:
    def __init__(self, head: Head, tokens: Selection) -> None:
        self.head = head
        self.tokens = tokens
        self._every_token: Tensor | None = None  # the selected rows, which each block needs

    def of(self, piece: Piece) -> Head:
        """Its operands for the piece's tokens and classes."""
        hidden, weight, bias = self.head
        if piece.rows is not None:
            return Head(self.tokens.take(hidden, piece.rows)[0], weight, bias)
        if self._every_token is None:
            self._every_token = self.tokens.take(hidden)[0]
        cols = piece.cols or slice(None)
        return Head(self._every_token, weight[cols], None if bias is None else bias[cols])

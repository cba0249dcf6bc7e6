"""A gated unit's layer under a checkpoint, whose recomputation then has nothing to do for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradbook.ops.core.binding import Tensors, graph_is_retained, is_checkpointing
from gradbook.ops.linear.call import Call
from gradbook.ops.linear.operands import Operands
from gradbook.ops.linear.work import Begun

_THIN = 64  # s is held if the layer's output, which has the size of a checkpoint, is this many times wider


@dataclass
class Held:
    """The work of a `Call` that has a unit and adapters. It holds s itself, out of the checkpoint's sight.

    A recomputation that ends with this layer would otherwise read gate and up and write h, only to make s.
    """

    call: Call
    s: Tensor | None = None

    keeps_x = True

    @staticmethod
    def serves(call: Call, a: Tensor | None) -> bool:
        """Whether a call with a unit and that stack of adapters gains from it."""
        return a is not None and _THIN * a.shape[0] <= sum(call.widths) and is_checkpointing()

    @property
    def dtype(self) -> torch.dtype:
        return self.call.dtype

    def begin(self, tensors: Tensors) -> Begun:
        operands = self.call.operands(tensors)
        outputs = self.call.empty_outputs(operands.x)
        x, up, a, weights, biases, bs = operands
        kept = (x, up, a, *weights, *[None] * len(biases), *bs)
        return Begun(outputs, kept, None, partial(self._fill, operands, outputs))

    def _fill(self, operands: Operands, outputs: Sequence[Tensor]) -> None:
        h, self.s = self.call.shrink(operands)
        self.call.multiply(operands, h, self.s, outputs)

    def backward(self, needs: Sequence[bool], kept: Tensors, s: Tensor | None, dys: Tensors) -> Tensors:
        s = self.s
        if not graph_is_retained():  # the node lives for as long as the loss does
            self.s = None
        return self.call.backward(needs, kept, s, dys)

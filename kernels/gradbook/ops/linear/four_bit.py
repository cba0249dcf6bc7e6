"""The format of bitsandbytes' 4-bit weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.ops.linear.dense import DENSE
from gradbook.ops.linear.format import Format
from gradbook_reference.four_bit import FourBit, Nested


@dataclass(frozen=True, eq=False)
class FourBitFormat(Format[None, Tensor]):
    """Each matmul dequantises the weight and frees it again, so the next one reuses that memory.

    The first fields are those of `FourBit`.

    Attributes:
        stored: The layer's parameter. It holds the packed bytes, which FSDP needs disguised as floats.
        nested: The fields of `Nested`, or None.
        kind: "nf4" or "fp4".
        compute_dtype: The dtype of the matmuls outside autocast. None means the input's.
    """

    stored: Tensor
    levels: Tensor
    scales: Tensor
    block: int
    size: tuple[int, int]
    nested: tuple[Tensor, Tensor, Tensor, int] | None = None
    kind: str = "nf4"
    compute_dtype: torch.dtype | None = None

    has_matrix = True
    keeps_dtype = True
    generates_faster = True  # bitsandbytes multiplies a few tokens without dequantising

    @property
    def label(self) -> str:
        return self.kind

    def matrix(self) -> FourBit:
        """W, as it is stored."""
        packed = self.stored.data
        if packed.dtype != torch.uint8:
            packed = packed.view(-1).view(torch.uint8)
        nested = None if self.nested is None else Nested(*self.nested)
        return FourBit(packed, self.levels, self.scales, self.block, self.size, nested)

    def dequantise(self, dtype: torch.dtype, fused: bool) -> Tensor:
        """W."""
        return implementation(fused).four_bit.dequantise(self.matrix(), dtype)

    def float_matrix(self, weight: None, dtype: torch.dtype, fused: bool) -> Tensor:
        return self.dequantise(dtype, fused)

    def shape(self, weight: None) -> tuple[int, ...]:
        return self.size

    def matmul_dtype(self, weight: None, x: Tensor, autocast: torch.dtype | None) -> torch.dtype | None:
        return autocast or self.compute_dtype or x.dtype if self.scales.device == x.device else None

    def prepare(self, x: Tensor, fused: bool) -> Tensor:
        return x

    def output(
        self, x: Tensor, weight: None, bias: Tensor | None, out: Tensor | None, add: bool, fused: bool
    ) -> Tensor:
        return DENSE.output(x, self.dequantise(x.dtype, fused), bias, out, add, fused)

    def input_gradient(self, dy: Tensor, weight: None, out: Tensor | None, add: bool, fused: bool) -> Tensor:
        return DENSE.input_gradient(dy, self.dequantise(dy.dtype, fused), out, add, fused)

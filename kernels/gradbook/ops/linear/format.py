"""The seam between the projection and the ways of storing and multiplying a weight."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from gradbook.ops.linear.encoding import Record

Weight = TypeVar("Weight", Tensor, None)
Prepared = TypeVar("Prepared")


class Format(Record, ABC, Generic[Weight, Prepared]):
    """How a weight W, of shape [out, in], does its three matmuls. Subclass this as a frozen dataclass.

    `weight` is the float tensor that gets W's gradient. A format that cannot be trained holds its tensors in
    its own fields, and is given None.

    The matmuls take matrices, and run without autograd and autocast. Each writes to `out`, or with `add` adds
    to it, and returns it. If `out` is None it returns a new tensor. `fused` says whether Triton may run.

    Attributes:
        is_dense: The matmuls are PyTorch's own, on the weight as it is. So the head's ops can take the
            weight, and selective checkpointing can cache a product.
        is_fp8: It is an `Fp8`. Layers of one input that all are share their casts and their matmuls.
        has_matrix: Its matmuls are those of `float_matrix`, so an adapter's term can join them.
        casts_weight: The weight is cast to the matmuls' dtype first, and backward keeps the cast.
        keeps_dtype: The layer's output has the dtype of its input, even under autocast.
        generates_faster: The layer's own code is faster for a few tokens, so generation is left to it.
    """

    is_dense: ClassVar[bool] = False
    is_fp8: ClassVar[bool] = False
    has_matrix: ClassVar[bool] = False
    casts_weight: ClassVar[bool] = False
    keeps_dtype: ClassVar[bool] = False
    generates_faster: ClassVar[bool] = False

    @property
    def label(self) -> str:
        """Its name in the patch's report."""
        return type(self).__name__

    @abstractmethod
    def shape(self, weight: Weight) -> tuple[int, ...]:
        """(out, in)."""

    @abstractmethod
    def matmul_dtype(self, weight: Weight, x: Tensor, autocast: torch.dtype | None) -> torch.dtype | None:
        """The dtype that x and y have in the matmuls. None if the layer refuses the dtype or device of x."""

    @abstractmethod
    def prepare(self, x: Tensor, fused: bool) -> Prepared:
        """x as `output` and `weight_gradient` read it. One call serves all the layers of this class."""

    @abstractmethod
    def output(
        self, x: Prepared, weight: Weight, bias: Tensor | None, out: Tensor | None, add: bool, fused: bool
    ) -> Tensor:
        """y = x · Wᵀ + bias, of shape [tokens, out]. With `add` there is no bias."""

    @abstractmethod
    def input_gradient(
        self, dy: Tensor, weight: Weight, out: Tensor | None, add: bool, fused: bool
    ) -> Tensor:
        """dx = dy · W, of shape [tokens, in]."""

    def float_matrix(self, weight: Weight, dtype: torch.dtype, fused: bool) -> Tensor:
        """W in the matmuls' dtype: `weight` itself, or a new contiguous matrix."""
        raise NotImplementedError(f"the format {self.label} has no float matrix")

    def weight_gradient(
        self, dy: Tensor, x: Prepared, total: Tensor | None, dtype: torch.dtype, fused: bool
    ) -> Tensor:
        """dW = dyᵀ · x, for a weight that is stored in `dtype`. It is added to `total`, if there is one."""
        raise NotImplementedError(f"a weight in the format {self.label} cannot be trained")


AnyFormat = Format[Any, Any]

"""What an entry of the catalogue holds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradbook.measure.inputs import Size

Function = Callable[..., Any]


class Benchmark(NamedTuple):
    """How an op is timed.

    Attributes:
        passes: How often forward and backward together must move `tokens × width` elements to or from HBM.
            It sets the floor. An op that is bound by its matmuls has None, and gets no floor.
        upstream: The kind of each output's gradient, or "loss" for a scalar.
        shapes: `(tokens, width)`, or `(tokens, hidden, intermediate or vocab)`.
        scale: The standard deviation of the first input.
    """

    passes: int | None
    upstream: tuple[str, ...]
    shapes: Sequence[tuple[int, ...]]
    suite: str = "layers"
    scale: float = 1.0


class Op(NamedTuple):
    """An op, or a variant of one if its name is "op: variant". Its three functions take the same tensors.

    Attributes:
        inputs: The kind of each tensor, from `inputs.shapes`.
        definition: The formula, for autograd to differentiate in float64.
        eager: The baseline: the code that the op replaces in a model.
        is_loss: Its outputs are float32, or float64 for float64 inputs.
        has_matmuls: It follows autocast, and rounds the operands of matmuls as well as its results.
        path: For the plain loss, the path whose three error limits apply.
        potential: A penalty whose gradient the op adds, though the loss does not include its value.
        make: Inputs for `gradbook verify`, in place of random ones.
        unforced: `ours`, without insisting on the fast path or on precompute. Those do not take float16.
        is_fp8: It rounds its operands to FP8, so it has steps, an error of some percent, and casts to hold.
        is_for_long: It saves memory only on a long sequence.
    """

    name: str
    inputs: tuple[str, ...]
    ours: Function
    definition: Function
    eager: Function
    bench: Benchmark | None = None
    is_loss: bool = False
    has_matmuls: bool = False
    path: str | None = None
    potential: Function | None = None
    make: Callable[[Size], list[Tensor]] | None = None
    unforced: Function | None = None
    is_for_long: bool = False
    is_fp8: bool = False

    @property
    def function_name(self) -> str:
        """The name without the variant."""
        return self.name.partition(":")[0]

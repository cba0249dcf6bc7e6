"""The contract's checks of values. Each compares an op with its definition, and raises if they differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradbook.lab import gpu
from gradbook.lab.checks import expect_close
from gradbook.lab.exercises import attempt
from gradbook.lab.naming import format_dtype
from gradbook.lab.strictness import fault_in_masked_lanes, started_programs
from gradbook.measure.accuracy import relative_error
from gradbook.measure.tensors import cast, name_arguments, random_upstream, tensors_in

Function = Callable[..., Any]
Layout = Callable[[Tensor], Tensor]

EVEN = (4, 32)
UNEVEN = ((5, 37), (1, 37), (0, 37), (2, 1100), (2, 3, 37))
LONG, LONGER = (1100, 8), (4200, 8)  # past the end of a tile of 1,024 rows, and of one of 4,096
LARGE = (4099, 1000)  # on a GPU only: enough programs to run at once, and to race
TRAINING = (16384, 4096)


def _sliced(x: Tensor) -> Tensor:
    """A view of a tensor that is one longer in every dimension. The gaps hold NaN."""
    larger = x.new_full([size + 1 for size in x.shape], torch.nan if x.is_floating_point() else 0)
    return larger[(slice(1, None),) * x.dim()].copy_(x)


def _transposed(x: Tensor) -> Tensor:
    """A view in which neighbouring columns are not neighbours in memory."""
    if x.dim() < 2:
        return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def _expanded(x: Tensor) -> Tensor:
    """One number with strides of 0, as the backward pass of `sum()` gives."""
    return x.flatten()[0].clone().expand(x.shape)


def _same(x: Tensor) -> Tensor:
    return x


@contextmanager
def _when(circumstance: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{circumstance}: {error}") from None
    except Exception as error:  # the op may raise anything
        raise AssertionError(f"{circumstance}: it raises `{type(error).__name__}`: {error}") from error


@dataclass(frozen=True)
class Trial:
    """An op and its definition, on one device. `mistakes` maps a hint to a wrong definition."""

    op: Function
    definition: Function
    make_inputs: Callable[[tuple[int, ...]], Sequence[Any]]
    mistakes: Mapping[str, Function]
    device: str = "cpu"
    own_shapes: Sequence[tuple[int, ...]] = ()
    training_shape: tuple[int, ...] = TRAINING

    def inputs(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[Any]:
        return cast(self.make_inputs(shape), dtype, self.device)

    def run(
        self, function: Function, inputs: Sequence[Any], layout: Layout | None = _same
    ) -> dict[str, Tensor]:
        """The outputs and the gradients, by name. `layout` arranges each `dy`; None skips backward."""
        given = name_arguments(self.definition, inputs, {})
        before = {name: x.detach().clone() for name, x in given.items()}
        outputs = tensors_in(function(*inputs))
        assert outputs, "The op returns no tensor."
        names = ["y"] if len(outputs) == 1 else [f"y{i}" for i in range(len(outputs))]
        results = dict(zip(names, outputs, strict=True))
        if layout is not None:
            roots = {name: y for name, y in results.items() if y.requires_grad}
            assert roots, "No output has a `grad_fn`. Call the kernels from a `torch.autograd.Function`."
            upstream = [layout(dy) for dy in random_upstream(list(roots.values()))]
            leaves = {f"d{name}": x for name, x in given.items() if x.requires_grad}
            for name, dy in zip(roots, upstream, strict=True):
                given[f"d{name}"], before[f"d{name}"] = dy, dy.clone()
            gradients = torch.autograd.grad(
                list(roots.values()), list(leaves.values()), upstream, materialize_grads=True
            )
            results |= dict(zip(leaves, gradients, strict=True))
        for name, x in given.items():
            assert torch.equal(x, before[name]), f"The op writes over `{name}`, which another op may need."
        return {name: x.detach().cpu() for name, x in results.items()}

    def compare(self, inputs: Sequence[Any], layout: Layout | None = _same) -> None:
        """In float32, against the definition in float64."""
        exact = cast(inputs, torch.float64)
        want, got = self.run(self.definition, exact, layout), self.run(self.op, inputs, layout)
        assert got.keys() == want.keys(), f"The op gives {list(got)}, but the definition {list(want)}."
        usual = self.run(self.definition, exact) if layout is _expanded else None
        for name in want:
            if want[name].isnan().all() and got[name].shape == want[name].shape:
                continue  # such as a mean over no rows
            if usual and want[name].abs().max() < 1e-9 * (size := usual[name].abs().max().item()):
                # A constant dy cancels in a softmax or a norm, and the truth is only float64's rounding.
                expect_close(name, got[name], torch.zeros_like(want[name]), tolerance=1e-5 * size)
                continue
            if attempt(partial(expect_close, name, got[name], want[name])):
                wrong = {hint: self.run(f, exact, layout)[name] for hint, f in self.mistakes.items()}
                expect_close(name, got[name], want[name], mistakes=wrong)

    def compare_at(self, shape: tuple[int, ...]) -> None:
        with _when(f"At shape {list(shape)}"):
            self.compare(self.inputs(shape))

    def values(self) -> None:
        self.compare(self.inputs(EVEN), None)

    def gradients(self) -> None:
        inputs = self.inputs(EVEN)
        self.compare(inputs)
        trained = {
            name: x for name, x in name_arguments(self.definition, inputs, {}).items() if x.requires_grad
        }
        for name, frozen in trained.items() if len(trained) > 1 else ():
            with _when(f"With `{name}` frozen"):
                self.compare([x.detach() if x is frozen else x for x in inputs])

    def masks(self) -> None:
        for shape in UNEVEN:
            self.compare_at(shape)
        if self.device == "cpu":
            plain = replace(self, mistakes={})
            fault = fault_in_masked_lanes(lambda: attempt(lambda: plain.compare(self.inputs((2, 37)))))
            assert fault is None, fault

    def length(self) -> None:
        with started_programs() as programs:
            self.compare_at(LONG if self.device == "cpu" else LARGE)
        # An op with a program for each row has no long tile, and would be slow to interpret.
        if self.device == "cpu" and max(programs, default=0) < LONG[0]:
            self.compare_at(LONGER)

    def shapes(self) -> None:
        for shape in self.own_shapes:
            self.compare_at(shape)

    def strides(self) -> None:
        layouts = {"a slice of a larger tensor": _sliced, "a view whose last stride is not 1": _transposed}
        for shape in ((3, 37), (2, 2, 37)):
            for what, layout in layouts.items():
                inputs = self.inputs(shape)
                named = name_arguments(self.definition, inputs, {})
                for name, chosen in named.items():
                    view = layout(chosen.detach()).requires_grad_(chosen.requires_grad)
                    if chosen.dim() > 1 or len(shape) == 2:  # a vector is the same at both shapes
                        with _when(f"When `{name}` is {what}"):
                            self.compare([view if x is chosen else x for x in inputs])
                with _when(f"When the upstream gradient is {what}"):
                    self.compare(inputs, layout)
        with _when("When the upstream gradient is expanded, with strides of 0"):
            self.compare(self.inputs((3, 37)), _expanded)

    def dtypes(self) -> None:
        for dtype in (torch.bfloat16, torch.float16):
            if self.device != "cpu" and not gpu.supports(dtype):
                continue
            tall = ((96, 8) if dtype == torch.bfloat16 else (3, 37)) if self.device == "cpu" else LARGE
            with _when(f"In {format_dtype(dtype)}"):
                self._rounds_once(self.inputs(tall, dtype), torch.finfo(dtype).eps / 2)

    def _rounds_once(self, inputs: Sequence[Any], limit: float) -> None:
        eager, got = self.run(self.definition, inputs, None), self.run(self.op, inputs)
        for name, y in eager.items():
            assert got[name].dtype == y.dtype, f"`{name}` is {got[name].dtype}, but should be {y.dtype}."
        for name, want in self.run(self.definition, cast(inputs, torch.float64)).items():
            error = relative_error(got[name], want)
            assert error <= max(limit, 1.1 * relative_error(want.to(got[name].dtype), want)), (
                f"`{name}` has a relative error of {error:.2g}; one rounding gives at most {limit:.2g}. "
                "Convert to float32 right after each load, and keep sums in float32 until the last store. "
                "If backward reads a result that forward stored in 16 bits, recompute it from the inputs."
            )

    def extremes(self) -> None:
        for what, factor in (("100 times as large", 100), ("all zero", 0)):
            inputs = self.inputs((3, 37))
            for x in tensors_in(inputs):
                x.detach().mul_(factor if x.requires_grad else 1)
            got, want = self.run(self.op, inputs), self.run(self.definition, cast(inputs, torch.float64))
            for name in want:
                assert got[name][want[name].float().isfinite()].isfinite().all(), (
                    f"With inputs that are {what}, `{name}` is NaN or infinite where the definition is not."
                )

    def repeatability(self) -> None:
        inputs = self.inputs((3, 37) if self.device == "cpu" else LARGE)
        first, second = self.run(self.op, inputs), self.run(self.op, inputs)
        for name in first:
            assert torch.equal(first[name], second[name]), (
                f"Two runs give different bits in `{name}`. Do programs race, or add with atomics?"
            )

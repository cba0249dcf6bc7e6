"""The suite `accuracy`: the head's bf16 gradients against float64, on each path and schedule."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import gradbook as gb
from gradbook.bench import head
from gradbook.bench.job import Failures, Name, Settings, untimed_rows
from gradbook.measure import eager, real_rows
from gradbook.measure.accuracy import PATHS, Errors, Rows, Truth, confident, gaussian, share_of_limit
from gradbook.measure.results import Row

# The first has a full-size vocabulary. The second has long matmuls, an odd vocabulary and the most dW chunks.
_SHAPES = (head.Shape(4096, 896, 151936), head.Shape(16384, 4096, 16001))


@dataclass(frozen=True)
class Accuracy:
    """A `Job` for one set of rows."""

    case: str
    shape: str
    make_truth: Callable[[], Truth]
    settings: Settings
    paths: tuple[str, ...] = tuple(PATHS)

    suite = "accuracy"
    compile_seconds = 6.0
    turns = 1
    needs_own_process = False

    @property
    def names(self) -> list[Name]:
        candidates = (*self.paths, "eager")
        return [(self.case, c) for c in candidates if self.settings.wants(self.case, self.shape, c)]

    def prepare(self) -> None:
        """Compiles on random rows of the same shape: the float64 logits would take too much GPU memory."""
        x, weight, target, _ = gaussian(*map(int, self.shape.split("x")), device=self.settings.device)
        x, weight = x.requires_grad_(), weight.requires_grad_()
        for path in self.paths:
            gb.linear_cross_entropy(x, weight, target, **PATHS[path]).backward()

    def measure(self, failures: Failures) -> list[Row]:
        truth = self.make_truth()
        baseline = truth.errors(eager.linear_cross_entropy)

        def figures(case: str, path: str) -> dict[str, float]:
            return _metrics(truth, baseline, PATHS.get(path))

        return untimed_rows(self, failures, self.settings.device, figures)


def _metrics(truth: Truth, baseline: dict[str, Errors], keywords: dict[str, str] | None) -> dict[str, float]:
    errors = baseline if keywords is None else truth.errors(gb.linear_cross_entropy, **keywords)
    metrics = {f"{name}.{kind}": value for name in errors for kind, value in errors[name]._asdict().items()}
    if not all(map(math.isfinite, metrics.values())):
        raise FloatingPointError("a gradient holds NaN or infinity")
    if keywords is not None:
        metrics["share_of_limit"] = share_of_limit(errors, baseline, keywords["path"])
    return metrics


def accuracy(settings: Settings) -> Iterator[Accuracy]:
    """Gaussian and confident rows, and real ones if the settings name a file of them."""

    def truth(make: Callable[..., Rows], shape: head.Shape) -> Truth:
        return Truth(make(*shape, device=settings.device))

    for make in (gaussian, confident):
        for shape in (head.TINY,) if settings.tiny else _SHAPES:
            yield Accuracy(make.__name__, str(shape), partial(truth, make, shape), settings)
    if settings.rows is not None:
        real = real_rows.load(settings.rows)
        yield Accuracy(
            "real", real.shape, partial(real.truth, settings.device), settings, tuple(real.paths())
        )

"""The suite `delta`: `gradbook.gated_delta_rule` beside transformers' own loop and fla's kernels."""

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import gradbook as gb
from gradbook.bench import peers
from gradbook.bench.comparison import SELDOM, Candidate, Case, Comparison, Inputs
from gradbook.bench.job import Failures, Job, Name, Settings, untimed_rows
from gradbook.measure import delta_rule
from gradbook.measure.results import Row
from gradbook_reference.delta_rule import Inputs as RuleInputs

METHOD = (
    " The rule normalises q and k. A shape is sequences x tokens in all x heads/key heads x key width/value "
    "width, packed into one row. `padded` adds 1,000 empty sequences. `forward` runs under no_grad, and is "
    "about what backward spends on scanning again. `transformers` is Qwen3.5's own loop over chunks, called "
    "once for each sequence. fla refuses backward on a Hopper GPU with Triton from 3.4 to 3.7.0, where it "
    "says that a gradient is wrong. Its refusal is then lifted, its result is not checked, and its row has "
    "timing_only = 1. The error_ cases are relative errors against the recurrence in float64, and `error` is "
    "the largest among the output and the five gradients."
)
_RULE = ("q", "k", "v", "g", "beta", "cu_seqlens")
_EMPTY = 1000


class Shape(NamedTuple):
    sequences: int
    tokens: int
    heads: int
    key_heads: int
    key_width: int
    value_width: int

    def __str__(self) -> str:
        return "{}x{}x{}/{}x{}/{}".format(*self)

    def draw(self, regime: str, device: str) -> list[Tensor]:
        sizes = self.tokens, self.key_heads, self.heads, self.key_width, self.value_width
        with torch.device(device):
            return delta_rule.draw(delta_rule.REGIMES[regime], *sizes)


QWEN = (Shape(1, 8192, 32, 16, 128, 128), Shape(24, 8192, 32, 16, 128, 128))
OLMO = Shape(1, 8192, 30, 30, 96, 192)
COMPARED_WITH_FLOAT64 = Shape(1, 8192, 2, 1, 128, 128)
_TINY = Shape(2, 16, 1, 1, 16, 16)


def _boundaries(shape: Shape) -> list[int]:
    """Lengths that differ by a factor of up to 7, and are not multiples of a chunk."""
    shares = [1 + 5 * i % 7 for i in range(shape.sequences)]
    return [end * shape.tokens // sum(shares) for end in (0, *itertools.accumulate(shares))]


def _inputs(shape: Shape, device: str) -> Inputs:
    inputs = dict(zip((*_RULE[:5], "do"), shape.draw("long", device), strict=True))
    ends = _boundaries(shape)
    inputs["cu_seqlens"] = torch.tensor(ends, dtype=torch.int32, device=device)
    inputs["padded"] = torch.tensor(ends + ends[-1:] * _EMPTY, dtype=torch.int32, device=device)
    return inputs


def _ours(*tensors: Tensor) -> Tensor:
    return gb.gated_delta_rule(*tensors[:5], cu_seqlens=tensors[5], normalize_qk=True)


def _expected(*tensors: Tensor) -> Tensor:
    with gb.backend("reference"):
        return _ours(*tensors)


def _transformers(shape: Shape, *tensors: Tensor) -> Tensor:
    model = peers.load("transformers.models.qwen3_5.modeling_qwen3_5")
    rule = inspect.unwrap(model.torch_chunk_gated_delta_rule)  # its wrapper would call fla
    x = RuleInputs(*tensors)
    q, k = (y.repeat_interleave(shape.heads // shape.key_heads, 2) for y in (x.q, x.k))
    lengths = [end - start for start, end in itertools.pairwise(_boundaries(shape))]
    sequences = zip(*(y.split(lengths, 1) for y in (q, k, x.v, x.g, x.beta)), strict=True)
    return torch.cat([rule(*one, use_qk_l2norm_in_kernel=True)[0] for one in sequences], 1)


def _fla(*tensors: Tensor) -> Tensor:
    peers.lift_fla_refusal()
    rule = peers.load("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return rule(*tensors[:5], cu_seqlens=tensors[5], use_qk_l2norm_in_kernel=True)[0]


class _Times(Comparison):
    def _check(self, inputs: Inputs, failures: Failures) -> dict[Name, dict[str, float]]:
        checks = super()._check(inputs, failures)
        name = ("rule", "fla")
        if name in checks and peers.lift_fla_refusal():
            failures.pop(name, None)
            checks[name] = {"timing_only": 1.0}
        return checks


def _times(shape: Shape, settings: Settings) -> Comparison:
    ours, fla = Candidate("gradbook", _ours), Candidate("fla", _fla)
    loop = Candidate("transformers", partial(_transformers, shape), SELDOM)
    cases = (
        Case("rule", _RULE, ("do",), _expected, (ours, fla, loop)),
        Case("forward", _RULE, (), _expected, (ours, fla)),
        Case("padded", (*_RULE[:5], "padded"), ("do",), partial(_without_padding, shape), (ours,)),
    )
    return _Times("delta", str(shape), partial(_inputs, shape, settings.device), cases, settings)


def _without_padding(shape: Shape, *tensors: Tensor) -> Tensor:
    return _expected(*tensors[:5], tensors[5][: shape.sequences + 1])


@dataclass(frozen=True)
class Errors:
    """A `Job`: the errors of the output and of each gradient in bf16, in each regime."""

    size: Shape
    settings: Settings

    suite = "delta"
    compile_seconds = 15.0
    turns = 1
    needs_own_process = False

    @property
    def shape(self) -> str:
        return str(self.size)

    @property
    def names(self) -> list[Name]:
        cases = (f"error_{regime}" for regime in delta_rule.REGIMES)
        return [(case, "gradbook") for case in cases if self.settings.wants(case, self.shape, "gradbook")]

    def prepare(self) -> None:
        self._results(self.size.draw("long", self.settings.device))

    def _results(self, tensors: list[Tensor]) -> list[Tensor]:
        return delta_rule.results(gb.gated_delta_rule, tensors, normalize_qk=True)

    def measure(self, failures: Failures) -> list[Row]:
        torch.manual_seed(0)
        drawn = [self.size.draw(regime, self.settings.device) for regime in delta_rule.REGIMES]
        batch = [torch.cat(tensors).detach().requires_grad_() for tensors in zip(*drawn, strict=True)]
        truth = delta_rule.exact(batch, normalize_qk=True)  # one walk along the tokens serves every regime

        def figures(case: str, candidate: str) -> dict[str, float]:
            i = list(delta_rule.REGIMES).index(case.removeprefix("error_"))
            errors = delta_rule.errors(self._results(drawn[i]), [x[i, None] for x in truth])
            if not all(error < 1 for error in errors.values()):
                raise FloatingPointError(f"wrong result: the errors are {errors}")
            return errors | {"error": max(errors.values())}

        return untimed_rows(self, failures, self.settings.device, figures)


def delta(settings: Settings) -> Iterator[Job]:
    """The times at Qwen3.5's heads and at those of OLMo's hybrid, then the errors."""
    for shape in (_TINY,) if settings.tiny else (*QWEN, OLMO):
        yield _times(shape, settings)
    yield Errors(_TINY if settings.tiny else COMPARED_WITH_FLOAT64, settings)

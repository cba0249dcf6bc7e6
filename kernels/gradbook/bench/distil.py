"""The suite `distil`: divergences and a sparse teacher, against the bare matmuls and against float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import gradbook as gb
from gradbook.bench import head, peers
from gradbook.bench.comparison import SELDOM, Candidate, Case, Comparison, Floor, Inputs
from gradbook.bench.job import Failures, Job, Name, Settings, untimed_rows
from gradbook.measure import eager, real_rows
from gradbook.measure.accuracy import relative_error
from gradbook.measure.catalogue import Function
from gradbook.measure.results import Row
from gradbook_reference import divergence, planner

BETAS = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.5}
MAIN, SMALL, NARROW = head.MAIN_SHAPES[0], head.MAIN_SHAPES[1], head.Shape(8192, 2048, 128256)
LIGERS_WORKSPACE = 376 * 2**20
K = 64
DISTANCES = {"far": 1.0, "near": 2.0**-9}  # the student's noise, as a share of each hidden feature

_BOTH = ("hidden", "weight", "teacher_hidden", "teacher_weight")


def make_inputs(shape: head.Shape, device: str) -> Inputs:
    """The narrow student's teacher is twice as wide. The others' is as wide as they are."""
    student = head.make_inputs(shape, device)
    teacher = head.make_inputs(MAIN if shape == NARROW else shape, device)
    with torch.device(device):
        ids, probs = torch.randint(shape.vocab, (shape.tokens, K)), torch.randn(shape.tokens, K).softmax(1)
    return student | {
        "teacher_hidden": teacher["hidden"].detach(),
        "teacher_weight": teacher["frozen_weight"],
        "half_masked": student["half_ignored"] >= 0,
        "ids": ids,
        "probs": probs,
    }


def four_matmuls(inputs: Inputs) -> None:
    torch.mm(inputs["teacher_hidden"], inputs["teacher_weight"].T)
    head.three_matmuls(inputs)


def _eager_in_chunks(*tensors: Tensor, beta: float, reduction: str = "mean") -> Tensor:
    """In float32: with bf16 logits, eager's own error would be above the tolerance of the check."""
    hidden, weight, teacher_hidden, teacher_weight = (x.float() for x in tensors[:4])
    mask = tensors[4:]

    def chunk(x: Tensor, teacher: Tensor) -> Tensor:
        return eager.linear_divergence(x, weight, teacher, teacher_weight, beta=beta, reduction="none")

    chunks = zip(hidden.chunk(8), teacher_hidden.chunk(8), strict=True)
    each = torch.cat([checkpoint(chunk, *pair, use_reentrant=False) for pair in chunks])
    return each if reduction == "none" else each[mask[0]].mean() if mask else each.mean()


def _masked(*tensors: Tensor) -> Tensor:
    return gb.linear_divergence(*tensors[:4], mask=tensors[4])


def _cases(with_variations: bool) -> list[Case]:
    floor, loss = Floor(four_matmuls), ("d_loss",)
    cases = []
    for name, beta in BETAS.items():
        ours = partial(gb.linear_divergence, beta=beta)
        candidates = (
            Candidate("gradbook", ours),
            Candidate("gradbook_376mib", partial(ours, workspace_bytes=LIGERS_WORKSPACE), 2),
            Candidate("trl", partial(peers.trl_divergence, beta=beta), SELDOM // 2),
            Candidate("liger", peers.liger("fused_linear_jsd", jsd_beta=beta), SELDOM // 2),
        )
        cases.append(Case(name, _BOTH, loss, partial(_eager_in_chunks, beta=beta), candidates, floor))
    for name, arguments, function, formula in (
        ("sparse", ("ids", "probs"), gb.linear_soft_cross_entropy, eager.linear_soft_cross_entropy),
        ("one_target", ("target",), gb.linear_cross_entropy, eager.linear_cross_entropy),
    ):
        alone = (Candidate("gradbook", function),)
        cases.append(Case(name, (*_BOTH[:2], *arguments), loss, formula, alone, Floor(head.three_matmuls)))
    variations: list[tuple[str, tuple[str, ...], tuple[str, ...], Function, str]] = [
        ("half_masked", (*_BOTH, "half_masked"), loss, _masked, "mean"),
        ("frozen_weight", ("hidden", "frozen_weight", *_BOTH[2:]), loss, gb.linear_divergence, "mean"),
        ("per_token", _BOTH, ("d_logprobs",), partial(gb.linear_divergence, reduction="none"), "none"),
    ]
    for name, inputs, upstream, varied, reduction in variations if with_variations else ():
        plain = partial(_eager_in_chunks, beta=0.0, reduction=reduction)
        cases.append(Case(name, inputs, upstream, plain, (Candidate("gradbook", varied, 2),), floor))
    return cases


def _with_float32_logits(*tensors: Tensor, beta: float, rounds_gradient: bool) -> Tensor:
    """`rounds_gradient` rounds dL/dz to bf16, as the operand of two 16-bit matmuls must be."""
    hidden, weight, teacher_hidden, teacher_weight = (x.float() for x in tensors)
    z = hidden @ weight.T
    if rounds_gradient:
        z.register_hook(lambda dz: dz.bfloat16().float())
    return eager.divergence(z, teacher_hidden @ teacher_weight.T, beta).mean()


def _in_four_chunks(*tensors: Tensor, beta: float) -> Tensor:
    """dW is then rounded four times, as it is at 8,192 tokens of a large head. G gets half the workspace."""
    hidden, weight = tensors[:2]
    sizes = planner.Problem(len(hidden), hidden.shape[1], len(weight), 2 if hidden.is_cuda else 4, fast=False)
    chunk = max(-(-sizes.tokens // 4), planner.BREAK_EVEN)
    return gb.linear_divergence(*tensors, beta=beta, workspace_bytes=2 * chunk * sizes.token_bytes)


_CHECKED: dict[str, Callable[..., Tensor]] = {
    "gradbook": gb.linear_divergence,
    "gradbook_4_chunks": _in_four_chunks,
    "trl": peers.trl_divergence,
    "liger": lambda *tensors, beta: peers.liger("fused_linear_jsd", jsd_beta=beta)(*tensors),
    "eager": eager.linear_divergence,
    "float32_logits": partial(_with_float32_logits, rounds_gradient=True),
    "float32": partial(_with_float32_logits, rounds_gradient=False),
}


@dataclass(frozen=True)
class Accuracy:
    """A `Job`: a real model is the teacher, and the student has its head and noisy copies of its rows."""

    rows: real_rows.RealRows
    settings: Settings

    suite = "distil"
    compile_seconds = 0.0
    turns = 1
    needs_own_process = False

    @property
    def shape(self) -> str:
        return self.rows.shape

    @property
    def names(self) -> list[Name]:
        names = [(f"{loss}_{distance}", who) for loss in BETAS for distance in DISTANCES for who in _CHECKED]
        return [(case, who) for case, who in names if self.settings.wants(case, self.shape, who)]

    def prepare(self) -> None:
        """Nothing here is timed."""

    def measure(self, failures: Failures) -> list[Row]:
        teacher = [x.to(self.settings.device) for x in (self.rows.hidden, self.rows.weight)]
        noise = torch.randn(teacher[0].shape, generator=torch.Generator().manual_seed(0)).to(
            teacher[0].device
        )
        truths = {}

        def figures(case: str, candidate: str) -> dict[str, float]:
            loss, _, distance = case.rpartition("_")
            student = (teacher[0] * (1 + DISTANCES[distance] * noise)).bfloat16()
            tensors = [student, teacher[1], *teacher]
            if case not in truths:
                truths[case] = _results(divergence.definition, [x.double() for x in tensors], BETAS[loss])
            errors = map(relative_error, _results(_CHECKED[candidate], tensors, BETAS[loss]), truths[case])
            metrics = dict(zip(("loss.error", "dX.norm", "dW.norm"), errors, strict=True))
            return metrics | {"loss": truths[case][0].item()}

        return untimed_rows(self, failures, self.settings.device, figures)


def _results(function: Callable[..., Tensor], tensors: list[Tensor], beta: float) -> list[Tensor]:
    student = [x.detach().clone().requires_grad_() for x in tensors[:2]]
    loss = function(*student, *tensors[2:], beta=beta)
    return [loss.detach(), *torch.autograd.grad(loss, student)]


def distil(settings: Settings) -> Iterator[Job]:
    """Each loss beside TRL's and Liger's, then their errors if the settings name a file of real rows."""
    for shape in (head.TINY,) if settings.tiny else (MAIN, SMALL, NARROW):
        cases = tuple(_cases(with_variations=shape in (MAIN, head.TINY)))
        yield Comparison(
            "distil", str(shape), partial(make_inputs, shape, settings.device), cases, settings, 0.5
        )
    if settings.rows is not None:
        yield Accuracy(real_rows.load(settings.rows), settings)

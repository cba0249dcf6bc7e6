"""The head on a real model's rows: each path of the kernel against the error limits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from torch import Tensor

import gradbook as gb
from gradbook.measure import eager
from gradbook.measure.accuracy import BESIDE_EAGER, LIMITS, PATHS, Errors, Truth, share_of_limit
from gradbook.measure.real_rows import RealRows
from gradbook.runtime import TritonUnusable
from gradbook.terminal import describe, mark, new_table, progress
from gradbook.verify.checks import Machine

_LOSS_TOLERANCE = 1e-4

Gradients = dict[str, Errors]


def check_real_rows(real: RealRows, machine: Machine, console: Console) -> list[str]:
    """Print the table, and return the faults."""
    titles = [f"{gradient}\n{kind}" for gradient in ("dX", "dW") for kind in ("norm", "along", "row")]
    table, faults = new_table(["\npath, schedule"], [*titles, ""]), []
    paths = real.paths(machine.dtype)
    with progress(log=False) as report, gb.backend(machine.backend):
        report("float64 and eager, on the real rows", 0, len(paths))
        truth = real.truth(machine.device, machine.dtype)
        baseline = _measure(
            truth, eager.linear_cross_entropy if machine.device == "cuda" else _eager_on_a_cpu
        )
        for done, keywords in enumerate(paths.values()):
            name = ", ".join(keywords.values())
            report(name, done, len(paths))
            errors, fault = _check_path(truth, keywords, *baseline)
            table.add_row(name, *_cells(errors), mark(fault))
            if fault is not None:
                faults.append(f"{real.model}, {name}: {fault}")
    table.add_row("eager", *_cells(baseline[0]), style="dim")
    table.add_row("limit", *_cells({"dX": LIMITS, "dW": LIMITS}), style="dim")

    console.print(f"\nThe head of {real.model}", style="bold")
    console.print(f"{_summary(real)}, loss {truth.loss:.4f}")
    console.print(table)
    if machine.dtype == torch.bfloat16 and paths != PATHS:
        console.print("The fast path is left out: it needs a hidden size that is a multiple of 8.")
    console.print(
        f"Errors in {machine.precision} against float64: in the norm, along the true gradient, and in the "
        "worst row. "
        f"The general path rounds its logits as eager does, and may instead have {BESIDE_EAGER.norm}, "
        f"{BESIDE_EAGER.projection} and {BESIDE_EAGER.row} times eager's.",
        style="dim",
    )
    return faults


def _check_path(
    truth: Truth, keywords: dict[str, str], baseline: Gradients, baseline_loss: float
) -> tuple[Gradients, str | None]:
    try:
        errors, loss = _measure(truth, gb.linear_cross_entropy, **keywords)
    except TritonUnusable:
        raise
    except Exception as error:
        return {}, describe(error)
    if (share := share_of_limit(errors, baseline, keywords["path"])) > 1:
        return errors, f"an error is {share:.2f} times its limit"
    if not loss <= max(_LOSS_TOLERANCE, 2 * baseline_loss):
        return errors, f"the loss is off by {loss:.1e}"
    return errors, None


def _measure(truth: Truth, function: Callable[..., Tensor], **keywords: str) -> tuple[Gradients, float]:
    """The errors of the gradients, and of the loss: relative, or absolute for a loss below 1."""
    losses = []

    def noting_the_loss(*args: Any, **kwargs: Any) -> Tensor:
        losses.append(function(*args, **kwargs))
        return losses[0]

    errors = truth.errors(noting_the_loss, **keywords)
    return errors, abs(losses[0].item() - truth.loss) / max(truth.loss, 1)


def _eager_on_a_cpu(
    hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None, **options: Any
) -> Tensor:
    """It rounds where eager does, but multiplies in float32, which most CPUs do far faster than bf16."""
    logits = F.linear(hidden.float(), weight.float(), None if bias is None else bias.float())
    return eager.cross_entropy(logits.to(hidden.dtype), target, **options)


def _summary(real: RealRows) -> str:
    vocab, hidden = real.weight.shape
    facts = {
        f"{len(real.target):,} tokens, hidden {hidden:,}, vocabulary {vocab:,}": True,
        "a bias": real.bias is not None,
        f"scale {real.logit_scale:g}": real.logit_scale != 1,
        f"softcap {real.softcap or 0:g}": real.softcap is not None,
    }
    return ", ".join(fact for fact, holds in facts.items() if holds)


def _cells(errors: Gradients) -> list[str]:
    return [f"{value:.1e}" for gradient in errors.values() for value in gradient] or [""] * 6

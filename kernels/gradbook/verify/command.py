"""The command `gradbook verify`."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.text import Text

from gradbook.measure import real_rows
from gradbook.measure.catalogue import Op, ops
from gradbook.runtime import TritonUnusable
from gradbook.terminal import CommandError, describe, mark, new_console, new_table, progress
from gradbook.verify import checks
from gradbook.verify.checks import Machine, Pair
from gradbook.verify.model import LEAST_TOKENS, read_rows
from gradbook.verify.real import check_real_rows
from gradbook.verify.text import read_text


def main(arguments: argparse.Namespace) -> int:
    """The status is 1 if any check fails."""
    machine, console = Machine.here(), new_console()
    chosen = _choose(arguments.op)
    real = _real_rows(arguments, machine)
    if real is not None and arguments.save_rows is not None:
        real_rows.save(real, arguments.save_rows)
        console.print(
            f"Wrote the head of {real.model} and {len(real.target):,} tokens to {arguments.save_rows}"
        )
        return 0
    console.print(_introduction(machine))
    faults = _check_ops(chosen, machine, console)
    if real is not None:
        faults += check_real_rows(real, machine, console)
    console.print()
    for fault in faults:
        console.print(f"FAIL {fault}", style="red")
    if faults:
        console.print(f"{len(faults)} of the checks failed.", style="bold red")
    else:
        unchecked = " The kernels, which need Triton, were not checked." * (machine.backend == "reference")
        console.print("All checks passed." + unchecked, style="bold green")
    return int(bool(faults))


def _choose(words: list[str]) -> list[Op]:
    every = ops()
    for word in words:
        if not any(word in op.name for op in every):
            names = dict.fromkeys(op.function_name for op in every)
            raise CommandError(f"no row's name contains {word!r}; the ops are {', '.join(names)}")
    return [op for op in every if not words or any(word in op.name for word in words)]


def _real_rows(arguments: argparse.Namespace, machine: Machine) -> real_rows.RealRows | None:
    if (arguments.model is None) != (arguments.text is None):
        raise CommandError("--model and --text go together: the model reads the text")
    if arguments.rows is not None and arguments.model is not None:
        raise CommandError("give --rows or --model, not both")
    if arguments.model is None and arguments.rows is None:
        if arguments.save_rows is not None or arguments.tokens is not None:
            raise CommandError("--save-rows and --tokens need --model and --text, or --rows")
        return None
    tokens = arguments.tokens or (2048 if machine.device == "cuda" or arguments.save_rows else 128)
    if tokens < LEAST_TOKENS:
        raise CommandError(f"--tokens is {tokens}, but must be at least {LEAST_TOKENS}")
    if arguments.rows is not None:
        return real_rows.load(arguments.rows).first(tokens)
    text = read_text(arguments.text)
    with progress(log=False) as report:
        report(f"running {arguments.model}", 0, 1)
        return read_rows(arguments.model, text, tokens, machine.device)


def _introduction(machine: Machine) -> str:
    if machine.backend == "reference":
        return (
            f"torch {torch.__version__}. Triton is not installed, so only the PyTorch reference is checked."
        )
    import triton

    where = (
        f"on {torch.cuda.get_device_name()}" if machine.device == "cuda" else "in its interpreter, on the CPU"
    )
    return f"torch {torch.__version__}. Triton {triton.__version__} runs the kernels {where}."


def _check_ops(chosen: list[Op], machine: Machine, console: Console) -> list[str]:
    titles = [
        "gradcheck\nderivation",
        "\nkernel",
        "error\nours",
        "\neager",
        "MiB\nours",
        "\neager",
        "\nsaved",
    ]
    table = new_table(["\nop"], titles + ["times\nfaster"] * (machine.device == "cuda"))
    faults: list[str] = []
    previous = None
    with progress(log=False) as report:
        for done, op in enumerate(chosen):
            report(op.name, done, len(chosen))
            name, _, variant = op.name.partition(": ")
            if variant and name != previous:
                table.add_row(name)
            table.add_row(f"  {variant}" if variant else name, *_cells(op, machine, faults))
            previous = name
    console.print(table)
    size = checks.memory_size(machine)
    for note in (
        "gradcheck: in float64, against autograd on the definition and against finite differences.",
        f"error: in {machine.precision}, the worst relative error of an output or a gradient, against "
        "float64.",
        f"MiB: the peak above inputs and gradients ({size.tokens:,} tokens, hidden {size.hidden:,}, "
        f"vocabulary {size.vocab:,}).",
    ):
        console.print(note, style="dim")
    for op in chosen:
        if op.is_for_long:
            tokens = checks.memory_size(machine, is_long=True).tokens
            console.print(f"{op.name} is for long sequences: its MiB are at {tokens:,} tokens.", style="dim")
    if machine.device == "cuda":
        tokens = checks.timed_size().tokens
        note = f"times faster: on {tokens:,} tokens. A fast row is timed on the path that `auto` takes here."
        console.print(note, style="dim")
    if machine.dtype == torch.float16:
        console.print(
            "In float16, losses are scaled, and the head recomputes on the general path.", style="dim"
        )
    if machine.backend == "reference":
        console.print(
            "The reference's layers hold float32 intermediates that the kernels do not.", style="dim"
        )
    return faults


def _cells(op: Op, machine: Machine, faults: list[str]) -> list[Text | str]:
    """Run one row's checks, and add what they find to `faults`. A check that raises has failed."""

    def attempt(title: str, check: Callable[[Op, Machine], Any], where: Machine) -> Any:
        try:
            result = check(op, where)
        except TritonUnusable:  # it would fail every row
            raise
        except Exception as error:
            result = describe(error)
        if fault := result.fault if isinstance(result, Pair) else result:
            faults.append(f"{op.name}, {title}: {fault}")
        return result

    def figures(result: Any, *forms: Callable[[Pair], str]) -> list[Text | str]:
        if not isinstance(result, Pair):
            return ["" if result is None else mark(result), *[""] * (len(forms) - 1)]
        first, *rest = (form(result) for form in forms)
        return [Text(f"FAIL {first}", "red") if result.fault else first, *rest]

    derivation = mark(attempt("derivation", checks.gradcheck, Machine("cpu", "reference")))
    kernel = "-" if machine.backend == "reference" else mark(attempt("kernel", checks.gradcheck, machine))
    error = attempt(f"{machine.precision} error", checks.rounding, machine)
    memory = attempt("memory", checks.memory, machine)
    cells = [derivation, kernel, *figures(error, lambda p: f"{p.ours:.1e}", lambda p: f"{p.eager:.1e}")]
    cells += figures(
        memory,
        lambda p: f"{p.ours / 2**20:,.0f}",
        lambda p: f"{p.eager / 2**20:,.0f}",
        lambda p: f"{1 - p.ours / p.eager:.0%}" if p.ours <= p.eager else "none",
    )
    if machine.device == "cuda":
        cells += figures(attempt("speed", checks.speed, machine), lambda p: f"{p.eager / p.ours:.2f}")
    return cells

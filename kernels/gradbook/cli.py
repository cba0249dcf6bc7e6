"""The command line: `gradbook verify` and `gradbook bench`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path

import gradbook
from gradbook.runtime import TritonUnusable
from gradbook.terminal import CommandError, printable


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _add_names(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    """An option that may be repeated, or given several names with commas between them."""

    def split(text: str) -> list[str]:
        if not (names := [name.strip() for name in text.split(",") if name.strip()]):
            raise argparse.ArgumentTypeError(f"{text!r} holds no name")
        return names

    parser.add_argument(flag, type=split, action="extend", default=[], metavar="A,B", help=help)


def _add_verify(parser: argparse.ArgumentParser) -> None:
    _add_names(parser, "--op", "check only the rows whose names contain one of these")
    real = parser.add_argument_group("a real model's head and hidden states")
    real.add_argument("--model", metavar="NAME", help="a Hugging Face causal LM: its name, or its folder")
    real.add_argument("--text", type=Path, metavar="FILE", help="the text that the model reads")
    real.add_argument(
        "--tokens", type=_positive, metavar="N", help="use the first N tokens (default: 128; 2,048 on a GPU)"
    )
    real.add_argument(
        "--save-rows", type=Path, metavar="FILE", help="save the head and hidden states, and stop"
    )
    real.add_argument("--rows", type=Path, metavar="FILE", help="use what --save-rows saved, not a model")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--show",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="print stored results and measure nothing; with no FILE, the recorded H100 results",
    )
    ops = "head, losses, trl, rows, layers, awkward, ladder, accuracy, distil, attention, delta, experts"
    steps = "train, adapters, memory, host, models, pretrain, fp8, fp8_quality, sft, optimizer, quality"
    _add_names(parser, "--suite", f"{ops}, {steps} (default: all)")
    _add_names(parser, "--case", "only these cases, such as rms_norm or softcap")
    _add_names(parser, "--shape", "only these shapes, such as 8192x896x151936")
    _add_names(parser, "--candidates", "only these candidates, such as gradbook,compile,liger")
    add(
        "--output",
        type=Path,
        default=Path("bench-results"),
        metavar="FOLDER",
        help="where CARD-SUITE.json is written, replacing an older one (default: %(default)s)",
    )
    add(
        "--rows", type=Path, metavar="FILE", help="real rows for accuracy and distil, from verify --save-rows"
    )
    add("--rounds", type=_positive, metavar="N", help="timings of each fast candidate (default: 24)")
    add("--jobs", type=_positive, metavar="N", help="processes that compile at once (default: the cores)")
    add("--commit", help="the commit to record (default: $GRADBOOK_COMMIT, or else git's)")
    add("--tiny", action="store_true", help="try the harness on the CPU, at sizes too small to compare")
    add("--verbose", action="store_true", help="print the traceback of each failure")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradbook", description="Check and time gradbook's kernels.")
    parser.add_argument("--version", action="version", version=f"gradbook {gradbook.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_options, summary in (
        ("verify", _add_verify, "check each op's gradients, rounding error and memory; needs no GPU"),
        ("bench", _add_bench, "time each op on a GPU, beside eager, torch.compile and other libraries"),
    ):
        add_options(commands.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0 if all is well, 1 if a check failed, 2 if the command could not be carried out."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the tables have × and ≤, which some encodings lack
    try:
        return importlib.import_module(f"gradbook.{arguments.command}.command").main(arguments)
    except (CommandError, TritonUnusable) as error:
        print(f"gradbook {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

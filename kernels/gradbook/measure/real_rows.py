"""A real model's head and hidden states, and the file that `gradbook verify --save-rows` writes."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook.measure.accuracy import PATHS, Rows, Truth
from gradbook.terminal import CommandError

_FORMAT, _VERSION = "gradbook-rows", 1


class RealRows(NamedTuple):
    """The model's logits are `softcap · tanh(logit_scale · (hidden @ weight.T + bias) / softcap)`."""

    model: str
    hidden: Tensor  # [tokens, hidden], bf16
    weight: Tensor  # [vocab, hidden], bf16
    target: Tensor  # [tokens]: the token that came next
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def first(self, tokens: int) -> "RealRows":
        return self._replace(hidden=self.hidden[:tokens], target=self.target[:tokens])

    @property
    def shape(self) -> str:
        return f"{len(self.hidden)}x{self.weight.shape[1]}x{len(self.weight)}"

    def paths(self, dtype: torch.dtype = torch.bfloat16) -> dict[str, dict[str, Any]]:
        """The `PATHS` that take this head. The fast one needs rows of a multiple of 16 bytes."""
        if dtype == torch.float16:
            return {name: PATHS[name] for name in ["gradbook_general_recompute"]}
        fast = self.weight.shape[1] % 8 == 0
        return {name: keywords for name, keywords in PATHS.items() if fast or keywords["path"] != "fast"}

    def truth(self, device: str, dtype: torch.dtype = torch.bfloat16) -> Truth:
        bias = None if self.bias is None else self.bias.to(dtype)
        rows = Rows(self.hidden.to(dtype), self.weight.to(dtype).contiguous(), self.target, bias).to(device)
        return Truth(rows, logit_scale=self.logit_scale, softcap=self.softcap)


def save(rows: RealRows, path: Path) -> None:
    """Raises `CommandError` if the file cannot be written."""
    fields = {name: x.cpu().clone() if isinstance(x, Tensor) else x for name, x in rows._asdict().items()}
    try:
        with path.open("wb") as file:
            torch.save({"format": _FORMAT, "format_version": _VERSION, **fields}, file)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def load(path: Path) -> RealRows:
    """Raises `CommandError` for a file that `save` did not write. No code in the file is run."""
    foreign = f"{path} is damaged, or was not written by `gradbook verify --save-rows`"
    try:
        file = path.open("rb")
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    try:
        with file:
            data = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises many kinds of error for a bad file
        raise CommandError(foreign) from error
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise CommandError(foreign)
    if (version := data.get("format_version")) != _VERSION:
        raise CommandError(
            f"{path} is in version {version} of the format, but this gradbook reads {_VERSION}"
        )
    rows = RealRows._make(data.get(name) for name in RealRows._fields)
    if not _is_sound(rows):
        raise CommandError(f"{path} is damaged: its head, hidden states and targets do not fit together")
    return rows


def _is_sound(rows: RealRows) -> bool:
    def fits(x: Any, dtype: torch.dtype, dimensions: int) -> bool:
        return isinstance(x, Tensor) and x.dtype == dtype and x.dim() == dimensions and x.numel() > 0

    def is_number(x: Any) -> bool:
        return isinstance(x, int | float) and math.isfinite(x)

    return (
        fits(rows.hidden, torch.bfloat16, 2)
        and fits(rows.weight, torch.bfloat16, 2)
        and fits(rows.target, torch.int64, 1)
        and rows.hidden.shape == (len(rows.target), rows.weight.shape[1])
        and 0 <= int(rows.target.min()) <= int(rows.target.max()) < len(rows.weight)
        and (rows.bias is None or (fits(rows.bias, torch.bfloat16, 1) and len(rows.bias) == len(rows.weight)))
        and is_number(rows.logit_scale)
        and (rows.softcap is None or (is_number(rows.softcap) and rows.softcap > 0))
    )

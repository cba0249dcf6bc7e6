"""The shapes of attention's tiles, by card, dtype and the width of a head."""

from typing import Literal, NamedTuple

from torch import Tensor

from gradbook.runtime.launch import INTERPRETER, card, dot_precision, next_power_of_2

Job = Literal["out", "dq", "dk", "dv", "dk and dv"]


class Tiles(NamedTuple):
    rows: int  # the tokens that a program owns
    step: int  # the tokens that it meets in one turn of its loop
    warps: int
    stages: int
    columns: int = 512  # the most columns of its output that it holds
    chunk: int | None = None  # where whole heads do not fit, the columns that it multiplies at once


def _for_every_job(tiles: Tiles) -> dict[Job, Tiles]:
    return {"out": tiles, "dq": tiles, "dk and dv": tiles}


# For 16-bit heads of up to that width. Where "dk and dv" is missing, the two sums do not fit at once.
HOPPER: dict[int, dict[Job, Tiles]] = {
    64: _for_every_job(Tiles(64, 64, 4, 3)),
    128: {"out": Tiles(64, 64, 4, 3), "dq": Tiles(64, 64, 4, 2), "dk and dv": Tiles(64, 32, 4, 3)},
    256: {
        "out": Tiles(128, 64, 8, 2),
        "dq": Tiles(128, 32, 8, 3),
        "dk": Tiles(128, 32, 8, 3),
        "dv": Tiles(128, 64, 8, 2),
    },
    512: {
        "out": Tiles(128, 32, 8, 2, columns=256),
        "dq": Tiles(64, 16, 8, 3),
        "dk": Tiles(64, 16, 8, 2),
        "dv": Tiles(128, 32, 8, 2, columns=256),
    },
}
# With a cap, dq's usual tiles at this width would spill registers.
HOPPER_CAPPED: dict[int, dict[Job, Tiles]] = {128: HOPPER[128] | {"dq": Tiles(128, 64, 8, 3)}}
# These fit in 64 KiB of shared memory on AMD's cards, and in 99 KiB on NVIDIA's.
OTHER_CARDS: dict[int, dict[Job, Tiles]] = {
    64: {"out": Tiles(128, 64, 4, 2), "dq": Tiles(64, 64, 4, 2), "dk and dv": Tiles(64, 64, 4, 2)},
    128: {"out": Tiles(64, 64, 4, 2), "dq": Tiles(64, 32, 4, 2), "dk and dv": Tiles(64, 32, 4, 2)},
    256: {"out": Tiles(64, 32, 4, 2), **dict.fromkeys(("dq", "dk", "dv"), Tiles(64, 16, 4, 2))},
    512: _for_every_job(Tiles(64, 32, 4, 2, columns=128, chunk=64)),
}
FLOAT32: dict[Job, Tiles] = dict.fromkeys(
    ("out", "dq", "dk", "dv"), Tiles(64, 32, 4, 2, columns=128, chunk=32)
)
NO_TENSOR_CORES = _for_every_job(Tiles(32, 16, 4, 1, columns=64, chunk=16))


def tiles_for(q: Tensor, v: Tensor, cap: float | None) -> dict[Job, Tiles]:
    """The tiles of each job. The interpreter takes the H100's, whatever the dtype."""
    width = max(next_power_of_2(max(q.shape[3], v.shape[3])), 64)
    arch = card(q).arch
    if arch == INTERPRETER.arch:
        return HOPPER[width]
    if q.element_size() == 2 and arch == "sm90":
        return HOPPER_CAPPED[width] if cap is not None and width in HOPPER_CAPPED else HOPPER[width]
    if q.element_size() == 2 and arch not in ("sm70", "sm75"):
        return OTHER_CARDS[width]
    return FLOAT32 if dot_precision(card(q), q.dtype) == "tf32x3" else NO_TENSOR_CORES

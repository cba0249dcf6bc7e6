"""How the kernels that sweep rows of logits share a [rows, width] matrix among programs."""

import triton
import triton.language as tl
from torch import Tensor

from gradbook.fused.matrix import block
from gradbook.runtime.launch import INTERPRETER, card, next_power_of_2
from gradbook_reference.pieces import ceil_div

Settings = dict[str, int]

WIDEST = 2**30  # columns are counted in 32 bits
LONE_TOKENS = 2**16  # the most that one program takes: for more, PyTorch's many launches are quicker
LONG = 2**15  # columns: enough for many warps, and to pay for merging the parts of a row


def _tile(x: Tensor, elements: int, threads: int) -> Settings:
    """Tiles of ROWS × BLOCK elements: one row's worth for a wide matrix, many rows for a narrow one."""
    if x.shape[1] > WIDEST:
        raise ValueError(
            f"the last dimension is {x.shape[1]}, but the Triton kernels take at most {WIDEST}; "
            "use backend 'reference'"
        )
    gpu, width = card(x), max(next_power_of_2(x.shape[1]), 16)
    if gpu is INTERPRETER:  # a program costs milliseconds there, whatever its size
        cols = min(width, 4096)
        rows = min(2**16 // cols, next_power_of_2(len(x)))
    else:  # not a function of the number of rows, or each new length would compile a kernel
        cols = min(width, elements)
        rows = min(elements // cols, 64)
    return {"ROWS": rows, "BLOCK": cols, "num_warps": max(threads // gpu.warp, 1)}


def along_rows(x: Tensor) -> tuple[tuple[int], Settings]:
    """The grid and settings for a reduction: a program walks along its rows, a tile at a time."""
    if x.shape[1] >= LONG and len(x) < 12 * card(x).processors:  # a warp for each would not fill the card
        settings = _tile(x, elements=8192, threads=256)
    else:
        settings = _tile(x, elements=1024, threads=32)  # one warp takes a maximum without a barrier
    return (ceil_div(len(x), settings["ROWS"]),), settings


def along_few_rows(x: Tensor) -> tuple[tuple[int], Settings]:
    """`along_rows` for a kernel that always has a few hundred rows, and does much work on each."""
    settings = _tile(x, elements=2**15 // x.element_size(), threads=512)
    return (ceil_div(len(x), settings["ROWS"]),), settings


def count_parts(x: Tensor) -> int:
    """How many programs share each row, so that even a few rows fill the card. It is a power of two."""
    most = min(x.shape[1] // LONG, 4 * card(x).processors // max(len(x), 1), 32)
    return next_power_of_2(most // 2 + 1)


def over_tiles(x: Tensor) -> tuple[tuple[int], Settings]:
    """The grid and settings for elementwise work: a program for each tile. See `this_tile`."""
    settings = _tile(x, elements=2048, threads=128)
    return (ceil_div(len(x), settings["ROWS"]) * ceil_div(x.shape[1], settings["BLOCK"]),), settings


def alone(x: Tensor) -> tuple[tuple[int], Settings]:
    """The grid and settings for a sum over tokens: one program walks through them all."""
    return (1,), {"BLOCK": 2048, "num_warps": 512 // card(x).warp}


@triton.jit
def these_rows(ROWS: tl.constexpr):
    """This program's rows under `along_rows`, in 64 bits: row × stride can pass 2³¹."""
    return block(tl.program_id(0), ROWS)


@triton.jit
def this_tile(width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's rows [ROWS, 1] and columns [1, BLOCK] under `over_tiles`."""
    blocks = tl.cdiv(width, BLOCK)
    row = block(tl.program_id(0) // blocks, ROWS)
    col = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return row[:, None], col[None, :]

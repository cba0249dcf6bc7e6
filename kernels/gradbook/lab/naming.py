"""How sizes and dtypes are written in plots and tables."""

import torch

KiB, MiB, GiB = 2**10, 2**20, 2**30

_DTYPES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def byte_unit(nbytes: float) -> tuple[str, int]:
    """The largest binary unit that `nbytes` fills, and its size."""
    units = [("GiB", GiB), ("MiB", MiB), ("KiB", KiB)]
    return next((unit for unit in units if abs(nbytes) >= unit[1]), ("B", 1))


def format_bytes(nbytes: float) -> str:
    """A size to three or four digits, in binary units.

    Examples:
        >>> from gradbook.lab.naming import format_bytes
        >>> format_bytes(8192 * 128256 * 4), format_bytes(1000 * 1024), format_bytes(12)
        ('3.91 GiB', '1000 KiB', '12 B')
    """
    name, size = byte_unit(nbytes)
    value = nbytes / size
    return f"{value:.0f} {name}" if abs(value) >= 100 else f"{value:.3g} {name}"


def format_dtype(dtype: torch.dtype) -> str:
    """`bf16` for `torch.bfloat16`, and so on."""
    return _DTYPES.get(dtype, str(dtype).removeprefix("torch."))

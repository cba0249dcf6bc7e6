"""A norm that hands the FP8 projection after it a cast of its output, which spares that a pass over memory.

The cast has the same bits either way, so it does not matter whether the projection finds it.
"""

import functools
import weakref

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.ops.core.binding import is_recorded
from gradbook.ops.layers.rms_norm import Inputs, Outputs, Saved, Settings, _RMSNorm
from gradbook.ops.linear.fp8 import cast
from gradbook_reference.fp8 import ALIGNMENT, Scaled, empty
from gradbook_reference.fp8_norm import WIDEST
from gradbook_reference.pieces import as_rows

# By the id of a norm's output: its cast, its version, and a weak reference that removes the entry.
_casts: dict[int, tuple[Scaled, int, weakref.ref[Tensor]]] = {}


class _RMSNormAndCast(_RMSNorm):
    def forward(self, s: Settings, inputs: Inputs) -> Outputs:
        x = inputs.x
        dtype = None if s.narrow is None else getattr(torch, s.narrow)
        y_cast = empty(x, x.shape[:-1].numel(), x.shape[-1])
        y, rstd = implementation(s.fused).fp8_norm.forward(
            x, inputs.weight, s.eps, s.weight_offset, s.round_before_weight, dtype, y_cast
        )
        _casts[id(y)] = y_cast, y._version, weakref.ref(y, functools.partial(_casts.pop, id(y)))
        return Outputs(y, None, rstd)  # type: ignore[arg-type]


RMS_NORM_AND_CAST = _RMSNormAndCast("rms_norm_and_cast", Settings, Inputs, Outputs, Saved)


def can_cast(x: Tensor, weight: Tensor | None) -> bool:
    """Whether that op takes them just now, given a device that has FP8."""
    fits = 0 < x.shape[-1] <= WIDEST and x.shape[-1] % ALIGNMENT == 0 and x.is_contiguous()
    is_near = weight is None or weight.device == x.device
    return fits and is_near and not torch.is_inference_mode_enabled() and not is_recorded()


def cast_of(x: Tensor, fused: bool) -> Scaled:
    """x in FP8: the norm's cast if it made one and x has not changed since, or else a new one."""
    made = _casts.pop(id(x), None)
    return made[0] if made is not None and made[1] == x._version else cast([as_rows(x)], fused)

"""Every public op, and the patch's own nodes. An entry brings contract tests and a `gradbook verify` row.

With a `Benchmark`, it also brings its `gradbook bench` rows.
"""

from gradbook.measure.catalogue.entry import Benchmark, Function, Op
from gradbook.measure.catalogue.layers import layer_ops, projection_ops
from gradbook.measure.catalogue.losses import distillation_ops, loss_ops, with_options
from gradbook.measure.catalogue.mixers import mixer_ops

__all__ = ["Benchmark", "Function", "Op", "ops", "with_options"]


def ops() -> list[Op]:
    """Every entry."""
    return [*layer_ops(), *projection_ops(), *loss_ops(), *distillation_ops(), *mixer_ops()]

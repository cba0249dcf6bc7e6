"""Our head in place of the one in TRL's distillation trainer.

That trainer runs both backbones, then one private function, the seam, on their hidden states and weights.
While a patched trainer computes its loss, that thread's calls of the seam go to our op. The seam returns a
scalar, so the gradients are computed during forward.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core import library
from gradbook.hf.core.context import context
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import follow
from gradbook.hf.core.reader import Reader
from gradbook.hf.head.override import FusedHead
from gradbook.hf.report import Patch
from gradbook.hf.trainers import trl_head
from gradbook.hf.trainers.trl_arguments import Parameters, by_name, unpadded_head
from gradbook.hf.trainers.trl_switch import served_by, trl_function
from gradbook.ops.core.autocast import is_autocasting
from gradbook.ops.head.linear_divergence import Model, divergence_and_entropy
from gradbook.plain import is_plain

MODULE = "trl.trainer.distillation_trainer"
NAME = "_chunked_divergence_loss"  # the seam
METHOD = "_compute_loss"  # the trainer's method that calls it
# The seam takes each of these twice, prefixed with "student_" and with "teacher_".
_PER_MODEL = ("hidden_states", "lm_head_weight", "lm_head_bias", "logit_scale", "final_logit_softcapping")
PARAMETERS = Parameters(
    required=(
        *(f"{role}_{name}" for role in ("student", "teacher") for name in _PER_MODEL),
        "completion_mask",
        "beta",
        "num_items_in_batch",
        "temperature",
    ),
    optional=("vocab_size",),
)
_UNREADABLE_WEIGHT = Decline("a head's weight is quantised, or sharded by DeepSpeed")


def is_distiller(trainer: object) -> bool:
    return any(kind.__module__ == MODULE for kind in type(trainer).__mro__)


def teachers(trainer: object) -> dict[str, nn.Module]:
    """The trainer's teachers, each under the prefix that its layers have in the report."""
    found = getattr(trainer, "teacher_models", {}) if is_distiller(trainer) else {}
    return {"teacher_model." if id_ is None else f"teacher_models.{id_}.": x for id_, x in found.items()}


def announcing_reader(trainer: object) -> Callable[..., Any]:
    """Wrap the trainer's loss, so that it tells the decoder which positions it reads."""
    stock = getattr(trainer, METHOD)
    methods = [getattr(type(trainer), METHOD), getattr(type(trainer), "_get_last_hidden_state", None)]
    custom = next(filter(None, map(library.custom_callable, methods)), None)

    @functools.wraps(stock)
    def compute_loss(student: nn.Module, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        counted = torch.cat([torch.zeros_like(inputs["prompt_mask"]), inputs["completion_mask"]], 1)
        reader = Reader(student, labels=counted, ignore_index=0)
        if custom is not None:
            reader.unknown = Decline(f"the trainer runs {custom}, which is not library code")
        with context.having("reader", reader):
            return stock(student, inputs, *args, **kwargs)

    return compute_loss


class DivergenceSeam(trl_head.Seam):
    """Runs our op in place of TRL's head, for one distillation trainer's student and teachers."""

    def describe(self) -> str:
        return "linear_divergence, in place of TRL's head"

    def serving(self, trainer: object, patch: Patch, options: Mapping[str, Any]) -> Callable[..., Any] | None:
        """Wrap the trainer's loss, so that its calls of the seam go to our op."""
        stock = getattr(trainer, METHOD, None)
        if stock is None or self.obstacle is not None:
            return stock
        heads = [(override, x) for override, x in patch._modules().items() if isinstance(override, FusedHead)]
        op_options = {name: x for name, x in options.items() if name != "skip_ignored"}
        signature = inspect.signature(trl_function(MODULE, NAME))

        def serve(*args: Any, **kwargs: Any) -> tuple[Tensor, ...] | None:
            given = by_name(signature, args, kwargs)
            weights = [given[f"{role}_lm_head_weight"] for role in ("student", "teacher")]
            called = [
                override
                for override, module in heads
                if any(follow(module, (*override.path, "weight")) is x for x in weights)
            ]
            reason = PARAMETERS.refusal(signature, given)
            if reason is not None:
                reason = trl_head.falling_back(reason)
            elif not all(map(_is_readable, weights)):
                reason = trl_head.falling_back(_UNREADABLE_WEIGHT)
                self.obstacle = reason
            for override in called:
                override.history.note(reason)
            if reason is not None:
                patch._record.tell("head", reason)
                return None
            patch.calls["head"] += 1
            return divergence_loss(given, **op_options)

        @functools.wraps(stock)
        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            for override, _ in heads:  # TRL runs this method in place of each model's forward
                override.visits += 1
            with served_by(serve, MODULE, NAME):
                return stock(*args, **kwargs)

        return compute_loss


def divergence_loss(given: Mapping[str, Any], **op_options: Any) -> tuple[Tensor, ...]:
    """The seam's results: the loss, the sum of the student's entropies, and the number of counted tokens."""
    mask = given["completion_mask"] != 0
    student = _model(given, "student")
    teacher = _model(given, "teacher")
    loss, entropy = divergence_and_entropy(
        student, teacher, given["beta"], given["temperature"], mask, "sum", **op_options
    )
    divisor = given["num_items_in_batch"]
    if divisor is None:
        divisor = mask.sum().clamp(min=1)
    if isinstance(divisor, Tensor):
        divisor = divisor.to(loss.device)
    return loss / divisor, entropy.sum(), mask.sum()


def _model(given: Mapping[str, Any], role: str) -> Model:
    hidden, weight, bias, scale, cap = (given[f"{role}_{name}"] for name in _PER_MODEL)
    weight, bias = unpadded_head(_gathered(weight), _gathered(bias), given.get("vocab_size"))
    if not is_autocasting(hidden):
        weight = weight.to(hidden.dtype)
        bias = None if bias is None else bias.to(hidden.dtype)
    return Model(hidden, weight, bias, scale, cap)


def _gathered(x: Any) -> Any:
    """The whole of a parameter that FSDP2 has sharded. Anything else is returned as it is."""
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def _is_readable(weight: Any) -> bool:
    """Whether the op can read the weight, once gathered. It looks only at this rank's shard."""
    if hasattr(weight, "ds_id"):
        return False
    return is_plain(weight.to_local() if hasattr(weight, "full_tensor") else weight)

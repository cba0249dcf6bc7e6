"""Our head in place of the one in TRL's distillation trainer.

That trainer runs both backbones, then one private function, the seam, on their hidden states and weights.
For the length of a patched trainer's loss, and for that thread alone, the seam's name means our op. It
returns a scalar, so the gradients are made during forward.
"""

import functools
import inspect
import sys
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
from gradbook.hf.trainers.trl_arguments import Parameters, by_name, scored_rows
from gradbook.hf.trainers.trl_probe import obstacle_to
from gradbook.ops.core.autocast import is_autocasting
from gradbook.ops.head.linear_divergence import Model, divergence_and_entropy
from gradbook.plain import is_plain

MODULE, NAME, METHOD = "trl.trainer.distillation_trainer", "_chunked_divergence_loss", "_compute_loss"
_OF_A_MODEL = ("hidden_states", "lm_head_weight", "lm_head_bias", "logit_scale", "final_logit_softcapping")
PARAMETERS = Parameters(
    required=(
        *(f"{who}_{name}" for who in ("student", "teacher") for name in _OF_A_MODEL),
        "completion_mask", "beta", "num_items_in_batch", "temperature",
    ),
    optional=("vocab_size",),
)  # fmt: skip


def is_distiller(trainer: Any) -> bool:
    return any(kind.__module__ == MODULE for kind in type(trainer).__mro__)


def teachers(trainer: Any) -> dict[str, nn.Module]:
    """By the prefix of their layers in the report."""
    found = getattr(trainer, "teacher_models", {}) if is_distiller(trainer) else {}
    return {"teacher_model." if id_ is None else f"teacher_models.{id_}.": x for id_, x in found.items()}


def announcing_reader(trainer: Any) -> Callable[..., Any]:
    """The trainer's method that runs the backbones. It also tells the decoder which positions it reads."""
    stock, kind = getattr(trainer, METHOD), type(trainer)
    methods = getattr(kind, METHOD), getattr(kind, "_get_last_hidden_state", None)
    custom = next(filter(None, map(library.custom_callable, methods)), None)

    @functools.wraps(stock)
    def compute_loss(student: nn.Module, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        counts = torch.cat([torch.zeros_like(inputs["prompt_mask"]), inputs["completion_mask"]], 1)
        reader = Reader(student, labels=counts, ignore_index=0)
        if custom is not None:
            reader.unknown = Decline(f"the trainer runs {custom}, which is not library code")
        with context.having("reader", reader):
            return stock(student, inputs, *args, **kwargs)

    return compute_loss


class DivergenceSeam(trl_head.Seam):
    """How one distillation trainer's student and teachers are served."""

    def describe(self) -> str:
        return "linear_divergence, in place of TRL's head"

    def serving(self, trainer: Any, patch: Patch, options: Mapping[str, Any]) -> Callable[..., Any] | None:
        """What replaces the trainer's method that calls the seam."""
        stock = getattr(trainer, METHOD, None)
        if stock is None or self.obstacle is not None:
            return stock
        memory = {name: x for name, x in options.items() if name != "skip_ignored"}
        signature = inspect.signature(trl_head.trl_function(MODULE, NAME))

        def serve(*args: Any, **kwargs: Any) -> tuple[Tensor, ...] | None:
            given = by_name(signature, args, kwargs)
            weights = [given[f"{who}_lm_head_weight"] for who in ("student", "teacher")]
            called = [
                override
                for override, module in heads
                if any(follow(module, (*override.path, "weight")) is x for x in weights)
            ]
            if (reason := PARAMETERS.refusal(signature, given)) is not None:
                reason = trl_head.falling_back(reason)
            elif any(hasattr(x, "ds_id") or not is_plain(_gathered(x, peek=True)) for x in weights):
                reason = trl_head.falling_back(
                    Decline("a head's weight is quantised, or sharded by DeepSpeed")
                )
                self.obstacle = reason
            for override in called:
                override.history.note(reason)
            if reason is not None:
                patch._record.tell("head", reason)
                return None
            patch.calls["head"] += 1
            return divergence_loss(given, **memory)

        @functools.wraps(stock)
        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            for override, _ in heads:  # TRL runs this method in place of each model's forward
                override.visits += 1
            with trl_head.served_by(serve, MODULE, NAME):
                return stock(*args, **kwargs)

        heads = [(override, x) for override, x in patch._modules().items() if isinstance(override, FusedHead)]
        return compute_loss


def divergence_loss(given: Mapping[str, Any], **memory: Any) -> tuple[Tensor, ...]:
    """The seam's results: the loss, the sum of the student's entropies, and the number of counted tokens."""
    mask, divisor = given["completion_mask"] != 0, given["num_items_in_batch"]
    student, teacher = _model(given, "student"), _model(given, "teacher")
    loss, entropy = divergence_and_entropy(
        student, teacher, given["beta"], given["temperature"], mask, "sum", **memory
    )
    divisor = mask.sum().clamp(min=1) if divisor is None else divisor
    return (
        loss / (divisor.to(loss.device) if isinstance(divisor, Tensor) else divisor),
        entropy.sum(),
        mask.sum(),
    )


def _model(given: Mapping[str, Any], who: str) -> Model:
    hidden, weight, bias, scale, cap = (given[f"{who}_{name}"] for name in _OF_A_MODEL)
    weight, bias = scored_rows(_gathered(weight), _gathered(bias), given.get("vocab_size"))
    if not is_autocasting(hidden):
        weight = weight.to(hidden.dtype)
        bias = None if bias is None else bias.to(hidden.dtype)
    return Model(hidden, weight, bias, scale, cap)


def _gathered(x: Any, peek: bool = False) -> Any:
    """FSDP2's sharded parameter, whole. With `peek`, only this rank's part, to show its kind."""
    if not hasattr(x, "full_tensor"):
        return x
    return x.to_local() if peek else x.full_tensor()


def obstacle(device: torch.device) -> Decline | None:
    """Why TRL's head must stay, if it must. Both heads run on a tiny batch, on the trainer's device."""
    return obstacle_to(lambda: _check(device))


def _check(device: torch.device) -> None:
    if (function := trl_head.trl_function(MODULE, NAME)) is None:
        raise Decline(f"it has no {NAME}")
    signature = inspect.signature(function)
    PARAMETERS.check(signature)
    if NAME not in inspect.unwrap(getattr(sys.modules[MODULE].DistillationTrainer, METHOD)).__code__.co_names:
        raise Decline(f"its {METHOD} does not call {NAME}")
    given: dict[str, Any] = {"completion_mask": torch.tensor([[1, 1, 0], [0, 1, 1]]).to(device)}
    for who, width, *options in ("student", 16, 1.5, 4.0), ("teacher", 32, 0.5, 3.0):
        tensors = [(torch.randn(shape) / 2).to(device) for shape in [(2, 3, width), (32, width), (32,)]]
        given |= zip([f"{who}_{name}" for name in _OF_A_MODEL], [*tensors, *options], strict=True)
    leaves = [given[f"student_{name}"].requires_grad_() for name in _OF_A_MODEL[:3]]
    for beta, divisor, vocab_size in (0.0, None, None), (0.3, 7, 24), (1.0, torch.tensor(3.0), None):
        given |= {"beta": beta, "num_items_in_batch": divisor, "temperature": 0.7}
        if "vocab_size" in signature.parameters:
            given["vocab_size"] = vocab_size
        both = [[*y, *torch.autograd.grad(y[0], leaves)] for y in (divergence_loss(given), function(**given))]
        for ours, theirs in zip(*both, strict=True):
            if not (ours - theirs).float().norm() <= 5e-3 * theirs.float().norm():  # room for TF32
                raise Decline("its head computes something else than ours")

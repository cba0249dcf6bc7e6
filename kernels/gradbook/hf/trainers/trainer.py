"""`patch_trainer`: patches a trainer's models, and makes its loss use our head."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from gradbook.hf.core.record import FusionLostError, FusionLostWarning
from gradbook.hf.core.subclass import override_of
from gradbook.hf.head import smoothing
from gradbook.hf.head.override import FusedHead
from gradbook.hf.head.wrappers import has_trl_forward
from gradbook.hf.patching import fuse, new_patch
from gradbook.hf.report import Patch
from gradbook.hf.settings import Settings
from gradbook.hf.trainers import trl_distil, trl_head
from gradbook.hf.trainers.trl_probe import distillation_obstacle, head_obstacle

_OTHER_MODELS = ("ref_model", "teacher_model")
_FP8_IS_NOISE = (
    "fp8 is left off, since this trainer would take its rounding for a difference between two models"
)


def patch_trainer(trainer: Any, **keywords: Any) -> Patch:
    """Patch a trainer's models, and make that trainer's loss use gradbook's head.

    It takes transformers' `Trainer`, and TRL's SFT, DPO, KTO, GRPO, RLOO and distillation trainers. Their
    losses, gradients and logged metrics stay the same. Other trainers in the process are untouched.

    Args:
        trainer: A trainer that has been built.
        **keywords: As for [`patch`][gradbook.hf.patch], but `pack` and `replay` default to True.

    Returns:
        One record for the policy and any reference or teacher model. Its `undo` restores the trainer too.

    Raises:
        TypeError: if `trainer` is no `Trainer`, and as in `patch`.
        FusionLostError: with `strict=True`, if this version of TRL must keep its own head, if `fp8` is set
            for a trainer that compares two models, or as in `patch`.

    Examples:
        >>> import gradbook.hf
        >>> def train(trainer):
        ...     patch = gradbook.hf.patch_trainer(trainer)
        ...     trainer.train()
        ...     print(patch)
    """
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"patch_trainer: trainer is of type {type(trainer).__name__}, but must be a Trainer")
    unknown = keywords.keys() - set(Settings._fields)
    if unknown:
        raise TypeError(f"patch_trainer: {min(unknown)} is no keyword of patch; those are {Settings._fields}")
    settings = Settings(**{"pack": True, "replay": True, **keywords})
    settings.check("patch_trainer")
    if settings.fp8 and _compares_models(trainer):
        _tell(_FP8_IS_NOISE, settings.strict, stacklevel=3)
        settings = settings._replace(fp8=False)
    earlier = vars(trainer).get("_gradbook_patch")
    if earlier is not None:
        earlier.undo()
    patch = new_patch(trainer.model, settings)
    _fuse_models(patch, trainer, trainer.model, settings)
    if settings.step_options and trl_distil.is_distiller(trainer) and hasattr(trainer, trl_distil.METHOD):
        _set_until_undo(patch, trainer, trl_distil.METHOD, trl_distil.announcing_reader(trainer))
    if settings.head and _smooths_labels(trainer):
        _set_until_undo(patch, trainer, "label_smoother", smoothing.Smoother(trainer.label_smoother))
        _set_until_undo(patch, trainer, "compute_loss", _sending_labels(trainer))
    if trainer.model_init is not None:
        _set_until_undo(patch, trainer, "call_model_init", _patching_new_models(patch, trainer, settings))
    if patch._undo_trainer:  # so that patching again can undo it, even if the caller has dropped it
        _set_until_undo(patch, trainer, "_gradbook_patch", patch)
    return patch


def _compares_models(trainer: Any) -> bool:
    """A trainer whose reference is the policy without its adapters has a `ref_model` too, which is None."""
    return any(hasattr(trainer, name) for name in _OTHER_MODELS) or trl_distil.is_distiller(trainer)


def _tell(reason: str, strict: bool, stacklevel: int) -> None:
    message = f"gradbook.hf.patch_trainer: {reason}"
    if strict:
        raise FusionLostError(message)
    warnings.warn(message, FusionLostWarning, stacklevel=stacklevel)


def _fuse_models(patch: Patch, trainer: Any, policy: nn.Module, settings: Settings) -> None:
    models = {"": policy} | {f"{name}.": getattr(trainer, name, None) for name in _OTHER_MODELS}
    models |= trl_distil.teachers(trainer)
    seam = _seam(trainer, policy, settings.strict) if settings.head else None
    distils = isinstance(seam, trl_distil.DivergenceSeam)
    for prefix, model in models.items():
        if not isinstance(model, nn.Module):
            continue
        if prefix and model is policy:  # the policy is also its own reference
            continue
        uses_seam = distils or _has_trl_head(model)
        fuse(patch, model, settings, prefix, seam if uses_seam else None)
    if isinstance(seam, trl_distil.DivergenceSeam):
        _set_until_undo(
            patch, trainer, trl_distil.METHOD, seam.serving(trainer, patch, settings.head_options or {})
        )


def _has_trl_head(model: nn.Module) -> bool:
    return any(map(has_trl_forward, model.modules()))


def _seam(trainer: Any, policy: nn.Module, strict: bool) -> trl_head.Seam | None:
    """What serves TRL's head. None for a trainer that calls the model's own forward."""
    distils = trl_distil.is_distiller(trainer)
    if not (distils or _has_trl_head(policy)):
        return None
    device = trainer.args.device
    obstacle = distillation_obstacle(device) if distils else head_obstacle(device)
    if obstacle is not None:
        _tell(str(obstacle), strict, stacklevel=5)
    if distils:
        return trl_distil.DivergenceSeam(summed=False, obstacle=obstacle)
    is_sft = any(kind.__name__ == "SFTTrainer" for kind in type(trainer).__mro__)
    summed = is_sft and trainer.args.loss_type != "dft"
    return trl_head.Seam(summed, obstacle)


def _set_until_undo(patch: Patch, trainer: object, name: str, value: object) -> None:
    """Set an attribute of this trainer, and have `patch.undo` restore it."""
    own = vars(trainer)
    before = {name: own[name]} if name in own else {}
    patch._undo_trainer += [functools.partial(own.update, before), functools.partial(own.pop, name, None)]
    own[name] = value


def _smooths_labels(trainer: Any) -> bool:
    """Whether the loss is Trainer's or SFTTrainer's own smoothed one, on labels that it shifts."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from transformers.trainer_pt_utils import LabelSmoother

    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    return (
        type(trainer.label_smoother) is LabelSmoother
        and trainer.compute_loss_func is None
        and inspect.ismethod(trainer.compute_loss)
        and trainer.compute_loss.__module__ in ("transformers.trainer", "trl.trainer.sft_trainer")
        and type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    )


def _sending_labels(trainer: Any) -> Callable[..., Any]:
    """Wrap `compute_loss`, so that the fused head gets the labels, which Trainer keeps from the model."""
    stock = trainer.compute_loss
    smoother = trainer.label_smoother

    @functools.wraps(stock)
    def compute_loss(model: nn.Module, inputs: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "labels" in inputs and any(isinstance(override_of(m), FusedHead) for m in model.modules()):
            request = smoothing.Request(inputs["labels"], smoother.epsilon, smoother.ignore_index)
            inputs = {**inputs, smoothing.KEYWORD: request}
        return stock(model, inputs, *args, **kwargs)

    return compute_loss


def _patching_new_models(patch: Patch, trainer: Any, settings: Settings) -> Callable[..., nn.Module]:
    """Wrap `call_model_init`, so that the new model of each `train()` is patched too."""
    stock = trainer.call_model_init

    def call_model_init(*args: Any, **kwargs: Any) -> nn.Module:
        patch.model = stock(*args, **kwargs)
        patch._clear()
        _fuse_models(patch, trainer, patch.model, settings)
        return patch.model

    return call_model_init

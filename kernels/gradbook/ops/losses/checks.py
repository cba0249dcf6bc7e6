"""Checks of the arguments that the losses share: options, weights and labels."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradbook.backends import implementation
from gradbook.ops.core.checks import (
    check_choice,
    check_constant,
    check_flag,
    check_float,
    check_integer,
    check_number,
    check_tensor,
)
from gradbook_reference.labels import Labels
from gradbook_reference.loss import Options
from gradbook_reference.pieces import has_values
from gradbook_reference.statistics import IGNORED

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)
_LARGEST = 2**63 - 1


class Weights(NamedTuple):
    class_weights: Tensor | None = None
    token_weights: Tensor | None = None


def check_scale_and_cap(op: str, logit_scale: float, softcap: float | None) -> tuple[float, float | None]:
    """The scale and the cap, as floats."""
    scale = check_number(op, "logit_scale", logit_scale, positive=True)
    cap = None if softcap is None else check_number(op, "softcap", softcap, positive=True)
    if cap is not None and cap > 1e12:  # its slope holds cap², in float32
        raise ValueError(f"{op}: softcap is {cap}, but must be at most 1e12, or None for no cap")
    return scale, cap


def check_tempered(
    op: str, logit_scale: float, softcap: float | None, temperature: float
) -> tuple[float, float | None]:
    """The scale s/T and the cap c/T, which give the map c·tanh(s·z/c)/T."""
    scale, cap = check_scale_and_cap(op, logit_scale, softcap)
    temperature = check_number(op, "temperature", temperature, positive=True)
    return scale / temperature, None if cap is None else cap / temperature


def check_ignore_index(op: str, value: int) -> int:
    """`value` as an int that a label can be compared with."""
    index = check_integer(op, "ignore_index", value)
    if not -_LARGEST - 1 <= index <= _LARGEST:
        raise ValueError(f"{op}: ignore_index is {index}, but must fit in int64")
    return index


def check_options(op: str, given: Options, vocab: int | None = None) -> Options:
    """`given`, with plain Python values. Without `vocab`, the excluded class is only checked from below."""
    check_choice(op, "reduction", given.reduction, ("mean", "sum", "none"))
    excluded = given.excluded_class
    if excluded is not None:
        excluded = check_integer(op, "excluded_class", excluded)
        if excluded < 0 or (vocab is not None and excluded >= vocab):
            classes = "a class" if vocab is None else f"one of the {vocab} classes"
            raise ValueError(f"{op}: excluded_class is {excluded}, but must be {classes}, counted from 0")
        if vocab == 1:
            raise ValueError(f"{op}: excluded_class is the only class, but another must remain")
    l2warp = check_number(op, "l2warp", given.l2warp, low=0)
    if l2warp != 0 and given.reduction == "none":
        raise ValueError(f"{op}: l2warp needs a scalar loss, but reduction is 'none'; use 'mean' or 'sum'")
    return Options(
        check_ignore_index(op, given.ignore_index),
        given.reduction,
        check_number(op, "label_smoothing", given.label_smoothing, low=0, high=1),
        *check_scale_and_cap(op, given.logit_scale, given.softcap),
        check_number(op, "z_loss", given.z_loss, low=0),
        excluded,
        l2warp,
        check_flag(op, "return_stats", given.return_stats),
    )


def check_integers(op: str, name: str, labels: Tensor, like: Tensor) -> None:
    """`labels` is a tensor of class indices on the device of `like`."""
    check_tensor(op, name, labels, like)
    if labels.dtype not in _INTEGERS:
        raise TypeError(f"{op}: {name} has dtype {labels.dtype}, but must hold integer classes")


def check_target(op: str, target: Tensor, name: str, like: Tensor) -> Tensor:
    """`target` has a class for each row of `like`. Returns it flattened, as int64."""
    check_integers(op, "target", target, like)
    if target.shape != like.shape[:-1]:
        raise ValueError(
            f"{op}: target has shape {tuple(target.shape)}, but must have shape {tuple(like.shape[:-1])}: "
            f"that of {name}, {tuple(like.shape)}, without its last dimension"
        )
    return target.reshape(-1).long()


def check_weights(
    op: str, class_weights: Tensor | None, token_weights: Tensor | None, target: Tensor, vocab: int
) -> Weights:
    """The class weights, and the token weights flattened. Neither gets a gradient."""
    if class_weights is not None:
        check_float(op, "class_weights", class_weights, target)
        if class_weights.shape != (vocab,):
            raise ValueError(
                f"{op}: class_weights has shape {tuple(class_weights.shape)}, "
                f"but must have shape ({vocab},), a weight for each class"
            )
        check_constant(op, "class_weights", class_weights)
    if token_weights is not None:
        check_tensor(op, "token_weights", token_weights, target)  # a mask of bools or integers will do
        if token_weights.is_complex():
            raise TypeError(f"{op}: token_weights has dtype {token_weights.dtype}, but must be real")
        if token_weights.shape != target.shape:
            raise ValueError(
                f"{op}: token_weights has shape {tuple(token_weights.shape)}, "
                f"but must have the target's shape, {tuple(target.shape)}"
            )
        check_constant(op, "token_weights", token_weights, ", or multiply by it after reduction='none'")
        token_weights = token_weights.reshape(-1)
    return Weights(class_weights, token_weights)


class BadLabelError(ValueError):
    """A label that is no class. Its arguments are the tensor's name, the label, and what labels must be."""

    def __str__(self) -> str:
        name, label, needs = self.args
        return f"{name} holds the label {label}, but each label must be {needs}"


def checked_labels(
    fused: bool, target: Tensor, vocab: int, ignore_index: int, excluded: int | None, sort: bool = False,
    name: str = "target",
) -> Labels:  # fmt: skip
    """The labels, each known to be a class or `ignore_index`. An error calls the tensor `name`."""
    labels = implementation(fused).labels.read(target, vocab, ignore_index, excluded, sort)
    check_labels(labels, target, vocab, ignore_index, excluded, name)
    return labels


def check_labels(
    labels: Labels, target: Tensor, vocab: int, ignore_index: int, excluded: int | None, name: str = "target"
) -> None:
    """The `labels` that were read from `target` are valid. On a GPU the check is a device-side assert."""
    needs = f"a class from 0 to {vocab - 1}, or ignore_index ({ignore_index})"
    if excluded is not None:
        needs += f", and not excluded_class ({excluded})"
    if target.is_cuda:
        torch._assert_async(labels.valid, f"gradbook: each label in {name} must be {needs}")
    elif has_values(target) and not labels.valid:
        bad = target[(labels.target == IGNORED) & (target != ignore_index)]
        raise BadLabelError(name, int(bad[0]), needs)


def check_probabilities(name: str, probs: Tensor) -> None:
    """None of `probs` is negative. On a GPU the check is a device-side assert."""
    if probs.numel() == 0 or not has_values(probs):
        return
    least = probs.amin()  # NaN passes, and makes the loss NaN
    if probs.is_cuda:
        torch._assert_async(~(least < 0), f"gradbook: each probability in {name} must be at least 0")
    elif least < 0:
        raise ValueError(f"{name} holds {least.item():g}, but each probability must be at least 0")


def saved_labels(fused: bool, target: Tensor, sort: bool = False) -> Labels:
    """The labels again, from the `target` of checked ones, which is all that backward keeps of them."""
    return implementation(fused).labels.read(target, _LARGEST, IGNORED, None, sort)

"""Walks a model, probes its layers, and keeps the record of what was replaced."""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from gradbook.hf import head as heads
from gradbook.hf import mlp as mlps
from gradbook.hf import norm as norms
from gradbook.hf import probe
from gradbook.hf import rope as ropes
from gradbook.hf.override import Override, Unfusable, override_in
from gradbook.ops.checks import check_choice, check_flag

_HEAD_OPTIONS = ("workspace_bytes", "accumulate_fp32", "skip_ignored")
_RECORD = "_gradbook_patch"
_REPLICATE = "_replicate_for_data_parallel"


class Finding(NamedTuple):
    """The state of one layer.

    Attributes:
        kind: `"norm"`, `"rope"`, `"mlp"`, `"experts"` or `"head"`.
        name: The layer's name in the model when it was patched.
        fused: Whether it runs a gradbook op.
        detail: The op, or the reason why not.
    """

    kind: str
    name: str
    fused: bool
    detail: str


class Patch:
    """What `patch` did to one model. Print it for a report; call `undo` to take it back."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._layers: list[tuple[str, str, Override | str]] = []
        self._switches: dict[str, bool] = {}

    @property
    def findings(self) -> list[Finding]:
        """Each layer that was considered, as things stand now: an adapter added after patching shows here."""
        return [Finding(kind, name, *_state(outcome)) for kind, name, outcome in self._layers]

    def undo(self) -> None:
        """Give the model its own code back. Undoing twice is harmless."""
        if vars(self.model).get(_RECORD) is self:
            _strip(self.model)

    def __repr__(self) -> str:
        title = f"gradbook patch of {type(self.model).__name__}"
        if not self._switches:
            return f"{title}: undone"
        groups = defaultdict(list)
        for kind, name, fused, detail in self.findings:
            groups[kind, fused, detail].append(name)
        lines = [title]
        for kind, on in self._switches.items():
            found = [(key[1:], names) for key, names in groups.items() if key[0] == kind]
            for (fused, detail), names in found:
                lines.append(f"  {kind:<8}{'fused' if fused else 'not fused':<11}{detail}")
                lines.append(f"  {'':<19}{len(names)} × {_abbreviate(names)}")
            if not found and kind != "experts":
                lines.append(f"  {kind:<8}{'not fused':<11}{'none found' if on else 'switched off'}")
        return "\n".join(lines)


def patch(
    model: nn.Module,
    norm: bool = True,
    rope: bool = True,
    mlp: bool = True,
    head: bool = True,
    *,
    fuse_evaluation: bool = False,
    fuse_compiled: bool = False,
    head_options: Mapping[str, Any] | None = None,
) -> Patch:
    """Make one model run gradbook's kernels, wherever a probe shows that they compute the same thing.

    Only this instance changes. Its parameters, state dict and `save_pretrained` stay as they were. Patching
    again probes again, with the new switches, and returns the same `Patch`.

    Args:
        model: A Hugging Face model, or a module that holds one, such as a PEFT or DDP wrapper.
        norm: Fuse RMSNorm layers.
        rope: Fuse the rotary embedding in attention layers, and save passes over memory on the way to it.
        mlp: Fuse the activation of gated MLPs and of experts.
        head: Fuse the output projection with the loss, in training mode when the model is given labels.
            Such a step has no logits: using `output.logits` raises `LogitsUnavailableError`.
        fuse_evaluation: Fuse the head in evaluation too, which then has a loss but no logits.
        fuse_compiled: Use the ops in norms, RoPE and MLPs under `torch.compile` too. By default those run the
            model's own code there, which the compiler fuses with its neighbours, and only the head is ours.
        head_options: `workspace_bytes`, `accumulate_fp32` or `skip_ignored`, for `linear_cross_entropy`.

    Returns:
        The record of what was fused, what was not, and why.

    Raises:
        TypeError: if `model` is not a module, or a switch is not True or False.
        ValueError: for an unknown key in `head_options`.

    Examples:
        >>> import gradbook.hf
        >>> model = torch.nn.Sequential(torch.nn.RMSNorm(8, eps=1e-5), torch.nn.LayerNorm(8))
        >>> patch = gradbook.hf.patch(model)
        >>> [(layer.fused, layer.detail) for layer in patch.findings]
        [(True, 'rms_norm(eps=1e-05)'), (False, 'it is not an RMSNorm')]
        >>> patch.undo()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model is of type {type(model).__name__}, but must be a torch.nn.Module")
    switches = {"norm": norm, "rope": rope, "mlp": mlp, "experts": mlp, "head": head}
    for name, value in {
        **switches,
        "fuse_evaluation": fuse_evaluation,
        "fuse_compiled": fuse_compiled,
    }.items():
        check_flag("patch", name, value)
    options = dict(head_options or {})
    for name in options:
        check_choice("patch", "a key of head_options", name, _HEAD_OPTIONS)

    record = vars(model).get(_RECORD) or Patch(model)
    _strip(model)
    fuse_head = functools.partial(heads.FusedHead, options=options, fuse_evaluation=fuse_evaluation)
    vars(model).update({_RECORD: record, _REPLICATE: _refuse_data_parallel})
    record._switches = switches
    probed: dict[type, list[Override]] = defaultdict(list)
    with probe.isolated():
        for kind, name, module, fuse, expected in _candidates(model, fuse_head):
            if not switches[kind]:
                continue
            outcome = _attempt(kind, module, fuse, probed[type(module)])
            if isinstance(outcome, Override):
                outcome.fuse_compiled = fuse_compiled or kind == "head"
                outcome.install(is_root=module is model)
            if isinstance(outcome, Override) or expected:
                record._layers.append((kind, name, outcome))
    return record


def _strip(model: nn.Module) -> None:
    """Remove every override: those on record, which may since be wrapped, and copies, such as PEFT makes."""
    for module in model.modules():
        found = [override_in(vars(module).get(method)) for method in ("forward", "_apply_gate")]
        if (record := vars(module).pop(_RECORD, None)) is not None:
            del vars(module)[_REPLICATE]
            found += [outcome for _, _, outcome in record._layers]
            record._layers, record._switches = [], {}
        for override in found:
            if isinstance(override, Override) and override.active:
                override.remove()


def _candidates(model: nn.Module, fuse_head: Any) -> list[tuple[str, str, nn.Module, Any, bool]]:
    """The layers worth a probe, and whether a refusal belongs in the report. Names decide nothing else."""
    names = {module: name for name, module in model.named_modules()}
    found: list[tuple[str, str, nn.Module, Any, bool]] = []
    seen_heads = set()
    for module, name in names.items():
        if type(module).__module__ == "gradbook.nn":
            continue
        with contextlib.suppress(Exception):  # a scripted or lazy module may refuse to be looked at
            if (head := heads.find_head(module)) is not None and head not in seen_heads:
                seen_heads.add(head)
                found.append(("head", names[head], module, fuse_head, True))
            elif mlps.is_experts(module):
                found.append(("experts", name, module, mlps.FusedExperts, True))
            elif ropes.is_candidate(module):
                found.append(("rope", name, module, ropes.FusedRope, True))
            elif mlps.is_candidate(module):
                found.append(("mlp", name, module, mlps.FusedMLP, mlps.is_named_so(module)))
            elif norms.is_candidate(module):
                found.append(("norm", name, module, norms.FusedNorm, norms.is_named_so(module)))
    return found


def _attempt(
    kind: str, module: nn.Module, fuse: Callable[[nn.Module], Override], probed: list[Override]
) -> Override | str:
    present = vars(module).get("_apply_gate" if kind == "experts" else "forward")
    if present is not None and kind != "head":
        return "another library has replaced its forward"
    try:
        for earlier in probed if kind != "head" else ():
            if (sibling := earlier.for_sibling(module)) is not None:
                return sibling
        probed.append(fuse(module))
        return probed[-1]
    except Unfusable as reason:
        return str(reason)
    except Exception as error:  # code that we have never seen may fail in any way on a stand-in
        return f"it could not be probed ({probe.summary(error)})"


def _state(outcome: Override | str) -> tuple[bool, str]:
    if isinstance(outcome, str):
        return False, outcome
    obstacle = outcome.obstacle() if outcome.is_reached() else "its forward has since been replaced"
    return (True, outcome.describe()) if obstacle is None else (False, obstacle)


def _abbreviate(names: list[str]) -> str:
    patterns = list(
        dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", ".*", name) if names[1:] else name for name in names)
    )
    return ", ".join(patterns[:3]) + (", ..." if patterns[3:] else "")


def _refuse_data_parallel() -> None:
    raise RuntimeError(
        "gradbook.hf.patch does not support nn.DataParallel, whose replicas would all run the first copy's "
        "layers. Use DistributedDataParallel (torchrun, accelerate launch), or show the process one GPU."
    )

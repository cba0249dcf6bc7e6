"""Walks a model, probes its layers, and installs the overrides."""

import contextlib
import functools
import numbers
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from gradbook.hf.core import hub, probe
from gradbook.hf.core.override import REPLACED, Decline, Override
from gradbook.hf.core.record import Tally
from gradbook.hf.head.override import FusedHead
from gradbook.hf.head.probe import find_head
from gradbook.hf.layers import attention as ropes
from gradbook.hf.layers import mlp as mlps
from gradbook.hf.layers import norm as norms
from gradbook.hf.layers.norm_readers import mark_norms
from gradbook.hf.linear import adapter as adapters
from gradbook.hf.memory.install import Decoder
from gradbook.hf.report import Finding, Patch, _refuse_data_parallel, strip
from gradbook.hf.step.install import fuse_decoders
from gradbook.hf.trainers.trl_head import Seam
from gradbook.ops.core.checks import check_choice, check_flag, check_integer

__all__ = ["Finding", "Patch", "_refuse_data_parallel", "patch"]  # pickles look the first three up here

_HEAD_OPTIONS = ("workspace_bytes", "accumulate_fp32", "skip_ignored")
# By the id of the model. A reference from the model would be a cycle, which `del` cannot free.
_patches: "weakref.WeakValueDictionary[int, Patch]" = weakref.WeakValueDictionary()


class Settings(NamedTuple):
    """The arguments of `patch`."""

    norm: bool = True
    rope: bool = True
    mlp: bool = True
    head: bool = True
    fuse_evaluation: bool = False
    fuse_compiled: bool = False
    head_options: Mapping[str, Any] | None = None
    strict: bool = False
    adapter: bool = True
    pack: bool = False
    replay: bool = False
    activation_bytes: float | str | None = None
    offload: bool = False
    trust_code: bool = False

    def check(self, op: str) -> None:
        for name, default in self._field_defaults.items():
            if isinstance(default, bool):
                check_flag(op, name, getattr(self, name))
        if self.head_options is not None:
            _check_head_options(op, self.head_options)
        limit = self.activation_bytes
        problem = f'{op}: activation_bytes is {limit!r}, but must be a number of bytes, "auto" or None'
        if isinstance(limit, bool) or not isinstance(limit, numbers.Real | str | None):
            raise TypeError(problem)
        if limit not in (None, "auto") and (isinstance(limit, str) or not limit >= 0):  # type: ignore[operator]
            raise ValueError(problem)

    @property
    def has_budget(self) -> bool:
        return self.activation_bytes is not None or self.offload

    @property
    def switches(self) -> dict[str, bool]:
        layers = {"norm": self.norm, "rope": self.rope, "mlp": self.mlp, "experts": self.mlp}
        step = {"pack": self.pack, "replay": self.replay, "memory": self.has_budget}
        return (
            layers
            | {"adapter": self.adapter, "head": self.head}
            | {kind: True for kind in step if step[kind]}
        )


def _check_head_options(op: str, options: object) -> None:
    """Whatever the head's ops would refuse at any shape is refused now, before the first step."""
    if not isinstance(options, Mapping):
        raise TypeError(f"{op}: head_options is of type {type(options).__name__}, but must be a dict or None")
    for key, value in options.items():
        check_choice(op, "a key of head_options", key, _HEAD_OPTIONS)
        name = f"head_options[{key!r}]"
        if key != "workspace_bytes":
            check_flag(op, name, value)
        elif value is not None and check_integer(op, name, value) <= 0:
            raise ValueError(f"{op}: {name} is {value}, but must be a number of bytes above 0, or None")


def patch(
    model: nn.Module,
    norm: bool = True,
    rope: bool = True,
    mlp: bool = True,
    head: bool = True,
    *,
    adapter: bool = True,
    fuse_evaluation: bool = False,
    fuse_compiled: bool = False,
    head_options: Mapping[str, Any] | None = None,
    strict: bool = False,
    pack: bool = False,
    replay: bool = False,
    activation_bytes: float | str | None = None,
    offload: bool = False,
    trust_code: bool = False,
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
        adapter: Fuse PEFT's LoRA layers, on float or 4-bit weights, whether added before or after this call.
        fuse_evaluation: Fuse the head in evaluation too, which then has a loss but no logits.
        fuse_compiled: Use the ops in norms, RoPE and MLPs under `torch.compile` too. By default those run the
            model's own code there, which the compiler fuses with its neighbours, and only the head is ours.
        head_options: `workspace_bytes`, `accumulate_fp32` or `skip_ignored`, for `linear_cross_entropy`.
        strict: Raise `FusionLostError` whenever a fused layer has to run the model's own code, or `pack` or
            `replay` cannot run for a reason that lasts. By default each cause gives one `FusionLostWarning`.
        pack: Leave padding out of a training step's layers. A step for which that could change the loss or
            the gradients runs padded, and the report says why.
        replay: Run a training step's layers from CUDA graphs. Where that cannot be done, the step runs
            eagerly, and the report says why.
        activation_bytes: The most that the decoder may keep between forward and backward, or `"auto"` for
            what the card has room for. It takes the place of the model's own checkpointing setting, and
            recomputes only what it must. A training step raises `ValueError` if the number is too small.
        offload: Keep the layers' inputs in pinned host memory, where they do not count against the budget.
        trust_code: Let `pack` and `replay` run with your own layers and loss. You vouch that those layers
            treat each token alone and keep no state in Python, and that nothing reads a padded position.

    Returns:
        The record of what was fused, what was not, and why.

    Raises:
        TypeError: if `model` is not a module, a switch is not True or False, or a value in `head_options` has
            the wrong type.
        ValueError: for an unknown key or a bad size in `head_options`, a bad `activation_bytes`, or a budget
            for a model that has no decoder layers.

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
    settings = Settings(norm, rope, mlp, head, fuse_evaluation, fuse_compiled, head_options, strict, adapter)
    settings = settings._replace(pack=pack, replay=replay, activation_bytes=activation_bytes, offload=offload)
    settings = settings._replace(trust_code=trust_code)
    settings.check("patch")
    record = new_record(model, settings)
    fuse(record, model, settings)
    return record


def new_record(model: nn.Module, settings: Settings) -> Patch:
    """The model's `Patch`, with all that it did before undone."""
    record = _patches.get(id(model))
    if record is None or record.model is not model:  # a trainer's record moves on to each new model
        record = _patches[id(model)] = Patch(model)
    record.undo()
    record._switches, record._tally = settings.switches, Tally(settings.strict)
    record._tally.adapters, record._tally.fuse_compiled = settings.adapter, settings.fuse_compiled
    return record


def fuse(
    record: Patch, model: nn.Module, settings: Settings, prefix: str = "", seam: Seam | None = None
) -> None:
    """Patch `model`, and add its layers to `record`."""
    decoder = Decoder(model) if settings.has_budget and not prefix else None  # a teacher has no backward
    strip(model)
    vars(model)["_replicate_for_data_parallel"] = _refuse_data_parallel
    record._models[prefix] = model
    options = dict(settings.head_options or {})
    fuse_head = functools.partial(FusedHead, options=options, fuse_evaluation=settings.fuse_evaluation)
    probed: dict[type, list[tuple[Override, nn.Module]]] = defaultdict(list)
    with probe.isolated():  # nothing is installed meanwhile, so each probe meets the model's own classes
        outcomes = [
            (kind, name, module, _attempt(kind, module, make, probed[type(module)]), expected)
            for kind, name, module, make, expected in _candidates(model, fuse_head)
            if settings.switches[kind] and not (decoder and module in decoder.layers)
        ]
        fused = {module: outcome for _, _, module, outcome, _ in outcomes if isinstance(outcome, Override)}
        mark_norms(model, fused)
    if decoder is not None:
        layers = decoder.overrides(settings.activation_bytes, settings.offload, fused)
        outcomes += [("memory", name, m, layers[m], True) for name, m in model.named_modules() if m in layers]
    for kind, name, module, outcome, expected in outcomes:
        if isinstance(outcome, FusedHead):
            outcome.seam, outcome.shows_labels = seam, settings.pack or settings.replay
        if isinstance(outcome, Override):
            outcome.install(module, record._tally, settings.fuse_compiled)
        if isinstance(outcome, Override) or expected:
            record._layers.append((kind, prefix + name, outcome))
    adapters.adopt(model.modules(), record._tally, late=False)
    for name, step in fuse_decoders(
        model, record._tally, settings.pack, settings.replay, settings.trust_code
    ):
        record._steps += [
            (kind, prefix + name, step) for kind in ("pack", "replay") if kind in settings.switches
        ]


def _candidates(model: nn.Module, fuse_head: Any) -> list[tuple[str, str, nn.Module, Any, bool]]:
    """The layers worth a probe, and whether a refusal belongs in the report. Names decide nothing else."""
    names = {module: name for name, module in model.named_modules()}
    found: list[tuple[str, str, nn.Module, Any, bool]] = []
    seen_heads = set()
    for module, name in names.items():
        if type(module).__module__.startswith("gradbook.nn.") or adapters.is_candidate(module):
            continue
        with contextlib.suppress(Exception):  # a scripted or lazy module may refuse to be looked at
            if (head := find_head(module)) is not None and head not in seen_heads:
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
    kind: str,
    module: nn.Module,
    make: Callable[[nn.Module], Override],
    probed: list[tuple[Override, nn.Module]],
) -> Override | str:
    if kind == "experts" and "_apply_gate" in vars(module):
        return REPLACED
    if kind not in ("experts", "head") and hub.has_foreign_forward(module):
        return REPLACED
    try:
        for earlier, its_module in probed if kind != "head" else ():
            if (sibling := earlier.for_sibling(module, its_module)) is not None:
                return sibling
        probed.append((make(module), module))
        return probed[-1][0]
    except Decline as reason:
        return str(reason)
    except Exception as error:  # code that we have never seen may fail in any way on a stand-in
        return probe.crashed(error)

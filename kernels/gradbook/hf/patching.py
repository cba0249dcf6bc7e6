"""Walks a model, probes its layers, and installs the overrides."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Override
from gradbook.hf.core.record import Record
from gradbook.hf.core.subclass import override_of, refuse_data_parallel
from gradbook.hf.head.model import Seam
from gradbook.hf.head.override import FusedHead
from gradbook.hf.head.probe import find_head
from gradbook.hf.layers import table
from gradbook.hf.layers.attention import SteeredAttention
from gradbook.hf.layers.norm_readers import mark_norms
from gradbook.hf.layers.shared_keys import shares_keys
from gradbook.hf.linear import adapter as adapters
from gradbook.hf.linear.fp8 import Fp8Layer, fp8_layers
from gradbook.hf.memory.install import DecoderLayers
from gradbook.hf.report import Entry, Patch, strip
from gradbook.hf.settings import Settings
from gradbook.hf.step.install import override_decoders

# By the id of the model. A reference from the model would be a cycle, which `del` cannot free.
_patches: "weakref.WeakValueDictionary[int, Patch]" = weakref.WeakValueDictionary()


def patch(
    model: nn.Module,
    norm: bool = True,
    rope: bool = True,
    mlp: bool = True,
    head: bool = True,
    *,
    attention: bool = True,
    linear_attention: bool = True,
    adapter: bool = True,
    fp8: bool = False,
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
        attention: Run `gradbook.attention` where PyTorch has no fast kernel: for sinks, a cap, a window,
            heads wider than 256, and rows that hold several sequences. `pack` needs it.
        linear_attention: Fuse gated delta-rule layers and short convolutions.
        adapter: Fuse PEFT's LoRA layers, on float or 4-bit weights, whether added before or after this call.
        fp8: Multiply in FP8 where that gains: in the layers' projections, and a trained head's gradients.
            That changes the loss and the gradients by much more than bfloat16's rounding does.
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
    settings = Settings(
        norm=norm,
        rope=rope,
        mlp=mlp,
        head=head,
        attention=attention,
        linear_attention=linear_attention,
        adapter=adapter,
        fp8=fp8,
        fuse_evaluation=fuse_evaluation,
        fuse_compiled=fuse_compiled,
        head_options=head_options,
        strict=strict,
        pack=pack,
        replay=replay,
        activation_bytes=activation_bytes,
        offload=offload,
        trust_code=trust_code,
    )
    settings.check("patch")
    result = new_patch(model, settings)
    fuse(result, model, settings)
    return result


def new_patch(model: nn.Module, settings: Settings) -> Patch:
    """The model's `Patch`, with all that it did before undone."""
    result = _patches.get(id(model))
    if result is None or result.model is not model:  # a trainer's patch moves on to each new model
        result = _patches[id(model)] = Patch(model)
    result.undo()
    result._lines = settings.lines
    result._record = Record(settings.strict, settings.adapter, settings.fuse_compiled, settings.attention)
    return result


class _Candidate(NamedTuple):
    kind: type[Override]
    name: str  # in the report. A head has its own name there, though the override is on the model.
    module: nn.Module


def fuse(
    patch: Patch, model: nn.Module, settings: Settings, prefix: str = "", seam: Seam | None = None
) -> None:
    """Patch `model`, and add its layers to `patch`.

    Args:
        prefix: For the names of a trainer's other models, as in "ref_model.". They have no backward.
        seam: What serves TRL's head.
    """
    record = patch._record
    budgeted = DecoderLayers(model) if settings.has_budget and not prefix else None
    strip(model)
    vars(model)["_replicate_for_data_parallel"] = refuse_data_parallel
    patch._models[prefix] = model
    outcomes: dict[_Candidate, Override | Decline] = {}
    with probe.isolated():  # nothing is installed meanwhile, so each probe meets the model's own classes
        for candidate in _candidates(model):
            is_budgeted = budgeted is not None and candidate.module in budgeted.layers
            if settings.lines[candidate.kind.kind] and not is_budgeted:
                outcomes[candidate] = _probed(candidate, settings, record, seam)
        fused = {each.module: outcome for each, outcome in outcomes.items() if isinstance(outcome, Override)}
        mark_norms(model, fused, settings.fp8 and not prefix)
    if settings.fp8 and not prefix:
        for name, module, in_fp8 in fp8_layers(model):
            outcomes[_Candidate(Fp8Layer, name, module)] = in_fp8
    if budgeted is not None:
        layers = budgeted.overrides(settings.activation_bytes, settings.offload, fused)
        for name, module in model.named_modules():
            if module in layers:
                outcomes[_Candidate(type(layers[module]), name, module)] = layers[module]
    for (kind, name, module), outcome in outcomes.items():
        if isinstance(outcome, Override):
            outcome.install(module, record)
        if isinstance(outcome, Override) or kind.is_expected(module):
            patch._layers.append(Entry(kind.kind, prefix + name, outcome))
    adapters.adopt(model.modules(), record, late=False)
    for module in model.modules():
        if override_of(module) is not None:
            continue
        if shares_keys(module) or (settings.attention and SteeredAttention.may_gain(module)):
            SteeredAttention(module).install(module, record)
    if settings.step_options:
        for name, outcome in override_decoders(model, record, settings.step_options, settings.trust_code):
            patch._steps += [Entry(option, prefix + name, outcome) for option in settings.step_options]


def _candidates(model: nn.Module) -> Iterator[_Candidate]:
    """The modules that are worth a probe."""
    names = {module: name for name, module in model.named_modules()}
    heads = set()
    for module, name in names.items():
        if type(module).__module__.startswith("gradbook.nn.") or adapters.FusedAdapter.is_candidate(module):
            continue
        head = kind = None
        with contextlib.suppress(Exception):  # a scripted or lazy module may refuse to be looked at
            head = find_head(module)
            kind = table.kind_of(module)
        if head is not None and head not in heads:
            heads.add(head)
            yield _Candidate(FusedHead, names[head], module)
        elif kind is not None:
            yield _Candidate(kind, name, module)


def _probed(
    candidate: _Candidate, settings: Settings, record: Record, seam: Seam | None
) -> Override | Decline:
    kind, _, module = candidate
    try:
        if kind is not FusedHead:
            return table.probed(kind, module, record)
        with probe.declining():
            options = dict(settings.head_options or {})
            announces = bool(settings.step_options)
            return FusedHead(module, announces, seam, options, settings.fuse_evaluation, settings.fp8)
    except Decline as reason:
        return reason.copy()

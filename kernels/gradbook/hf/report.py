"""The record of a patch: what was fused, how often it has run, and how to take it back."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Override
from gradbook.hf.core.record import Record
from gradbook.hf.core.subclass import override_of, refuse_data_parallel
from gradbook.hf.layers.attention_op import AttentionOverride
from gradbook.hf.linear import adapter
from gradbook.hf.memory.budget import MemoryPlan
from gradbook.hf.memory.layer import BudgetedLayer

_ALWAYS_LISTED = ("norm", "rope", "mlp", "head", "pack", "replay", "memory", "fp8")  # even if there is none
_UNCOUNTED = ("pack", "replay", "memory")


class Finding(NamedTuple):
    """The state of one layer.

    Attributes:
        kind: `"norm"`, `"rope"`, `"mlp"`, `"experts"`, `"delta_rule"`, `"conv"`, `"adapter"` or `"head"`;
            `"fp8"` or `"memory"`, under those options; or `"attention"`, once a call has needed that op. In
            `Patch.step_findings` it is `"pack"` or `"replay"`.
        name: The layer's name in the model when it was patched.
        fused: Whether it runs a gradbook op. Once the model has run, that is what its latest call did.
        detail: The op, or the reason why not.
    """

    kind: str
    name: str
    fused: bool
    detail: str


class Entry(NamedTuple):
    """What patching made of one layer."""

    kind: str
    name: str
    outcome: Override | Decline

    def finding(self, modules: dict[Override, nn.Module]) -> Finding:
        """Its state now. `modules` has the module of each override that is installed."""
        if isinstance(self.outcome, Decline):
            return Finding(self.kind, self.name, False, self.outcome.text)
        if self.outcome not in modules:
            return Finding(self.kind, self.name, False, "it has left the model, or has been patched again")
        return Finding(self.kind, self.name, *self.outcome.finding(self.kind, modules[self.outcome]))


class Patch:
    """What `patch` or `patch_trainer` did. Print it for a report; call `undo` to take it back."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._record = Record()
        self._lines: dict[str, bool] = {}  # the kinds in the report, and whether each is on
        self._undo_trainer: list[Callable[[], Any]] = []
        self._clear()

    def _clear(self) -> None:
        self._models: dict[str, nn.Module] = {}  # by the prefix of their layers' names, such as "ref_model."
        self._layers: list[Entry] = []
        self._steps: list[Entry] = []

    @property
    def calls(self) -> Counter[str]:
        """The fused calls since patching, by kind. A layer that a checkpoint runs again counts again."""
        return self._record.calls

    @property
    def memory(self) -> MemoryPlan | None:
        """What the latest training step kept and recomputed, under `activation_bytes` or `offload`."""
        for entry in self._layers:
            if isinstance(entry.outcome, BudgetedLayer):
                return entry.outcome.budget.latest
        return None

    @property
    def findings(self) -> list[Finding]:
        """Each layer that was considered, as things stand now: an adapter added after patching shows here."""
        modules = self._modules()
        found = [entry.finding(modules) for entry in self._layers]
        for prefix, model in self._models.items():
            for name, module in model.named_modules():
                override = override_of(module)
                state = override.attention_state() if isinstance(override, AttentionOverride) else None
                if state is not None:
                    found.append(Finding("attention", prefix + name, *state))
                elif self._record.adapters and adapter.FusedAdapter.is_candidate(module):
                    found.append(Finding("adapter", prefix + name, *adapter.state_of(module)))
        return found

    @property
    def step_findings(self) -> list[Finding]:
        """For each decoder, `pack` and `replay` if on: whether the latest training step used them."""
        modules = self._modules()
        return [entry.finding(modules) for entry in self._steps]

    def undo(self) -> None:
        """Give the model its own code back. Undoing twice is harmless."""
        records = {override.record for override in self._modules()}
        if not records or self._record in records:  # else they are a later patch's
            for model in self._models.values():
                strip(model)
        while self._undo_trainer:
            self._undo_trainer.pop()()
        self._clear()
        self._lines = {}

    def _modules(self) -> dict[Override, nn.Module]:
        modules = [module for model in self._models.values() for module in model.modules()]
        return {override_of(module): module for module in modules if override_of(module) is not None}

    def __repr__(self) -> str:
        title = f"gradbook patch of {type(self.model).__name__}"
        if not self._lines:
            return f"{title}: undone"
        findings = self.findings + self.step_findings
        lines = [title]
        width = max([8, *(len(finding.kind) + 1 for finding in findings)])
        for kind, is_on in self._lines.items():
            lines += _lines_of(kind, is_on, [finding for finding in findings if finding.kind == kind], width)
        if self.calls:
            kinds = {*(finding.kind for finding in findings), *self.calls} - {*_UNCOUNTED}
            in_order = dict.fromkeys([*self._lines, *self.calls])
            counts = [f"{kind} {self.calls[kind]:,}" for kind in in_order if kind in kinds]
            lines.append(f"  {'fused calls':<{width + 11}}{', '.join(counts)}")
        memory = self.memory
        if memory is not None:
            sizes = {"kept": memory.kept, "budget": memory.budget, "offloaded": memory.offloaded or None}
            shown = [f"{name} {size:,}" for name, size in sizes.items() if size is not None]
            lines.append(f"  {'activation bytes':<{width + 11}}{', '.join(shown)}")
        return "\n".join(lines)


def strip(model: nn.Module) -> None:
    """Remove every override, and those on copies of layers too, such as PEFT makes."""
    for module in model.modules():
        if vars(module).get("_replicate_for_data_parallel") is refuse_data_parallel:
            del vars(module)["_replicate_for_data_parallel"]
        override = override_of(module)
        if override is not None:
            override.remove(module)


def _lines_of(kind: str, is_on: bool, findings: list[Finding], width: int) -> list[str]:
    """The report's lines for one kind. Layers in the same state share two."""
    if not findings and kind in _ALWAYS_LISTED:
        return [f"  {kind:<{width}}{'not fused':<11}{'none found' if is_on else 'switched off'}"]
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.fused, finding.detail].append(finding.name)
    lines = []
    for (fused, detail), names in groups.items():
        lines.append(f"  {kind:<{width}}{'fused' if fused else 'not fused':<11}{detail}")
        lines.append(f"  {'':<{width + 11}}{len(names)} x {_abbreviate(names)}")
    return lines


def _abbreviate(names: list[str]) -> str:
    """Up to three patterns, with a star for each layer's number."""
    if len(names) == 1:
        return names[0]
    patterns = list(dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in names))
    return ", ".join(patterns if len(patterns) <= 3 else [*patterns[:3], "..."])

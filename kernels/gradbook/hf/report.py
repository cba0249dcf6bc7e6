"""The record of a patch: what was fused, how often it has run, and how to take it back."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from gradbook.hf.core.override import Override
from gradbook.hf.core.record import Tally
from gradbook.hf.core.subclass import override_of
from gradbook.hf.linear import adapter
from gradbook.hf.memory.budget import MemoryPlan


class Finding(NamedTuple):
    """The state of one layer.

    Attributes:
        kind: `"norm"`, `"rope"`, `"mlp"`, `"experts"`, `"adapter"` or `"head"`; or `"memory"`, under a
            budget. In `Patch.step_findings` it is `"pack"` or `"replay"`.
        name: The layer's name in the model when it was patched.
        fused: Whether it runs a gradbook op. Once the model has run, that is what its latest call did.
        detail: The op, or the reason why not.
    """

    kind: str
    name: str
    fused: bool
    detail: str


class Patch:
    """What `patch` or `patch_trainer` did. Print it for a report; call `undo` to take it back."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._models: dict[str, nn.Module] = {}  # by the prefix of their layers' names, such as "ref_model."
        self._layers: list[tuple[str, str, Override | str]] = []
        self._steps: list[tuple[str, str, Override | str]] = []
        self._switches: dict[str, bool] = {}
        self._tally = Tally()
        self._undo_trainer: list[Callable[[], Any]] = []

    @property
    def calls(self) -> Counter[str]:
        """The fused calls since patching, by kind. A layer that a checkpoint runs again counts again."""
        return self._tally.calls

    @property
    def memory(self) -> MemoryPlan | None:
        """What the latest training step kept and recomputed, under `activation_bytes` or `offload`."""
        layers: list[Any] = [outcome for kind, _, outcome in self._layers if kind == "memory"]
        return layers[0].budget.latest if layers else None

    @property
    def findings(self) -> list[Finding]:
        """Each layer that was considered, as things stand now: an adapter added after patching shows here."""
        modules = self._modules()
        found = [Finding(kind, name, *_state(kind, outcome, modules)) for kind, name, outcome in self._layers]
        for prefix, model in self._models.items() if self._tally.adapters else ():
            layers = [
                (name, module) for name, module in model.named_modules() if adapter.is_candidate(module)
            ]
            found += [Finding("adapter", prefix + name, *adapter.state_of(module)) for name, module in layers]
        return found

    @property
    def step_findings(self) -> list[Finding]:
        """For each decoder, `pack` and `replay` if on: whether the latest training step used them."""
        modules = self._modules()
        return [Finding(kind, name, *_state(kind, outcome, modules)) for kind, name, outcome in self._steps]

    def undo(self) -> None:
        """Give the model its own code back. Undoing twice is harmless."""
        tallies = {override.tally for override in self._modules()}
        if not tallies or self._tally in tallies:  # else they are a later patch's
            for model in self._models.values():
                strip(model)
        while self._undo_trainer:
            self._undo_trainer.pop()()
        self._models, self._layers, self._steps, self._switches = {}, [], [], {}

    def _modules(self) -> dict[Override, nn.Module]:
        modules = (module for model in self._models.values() for module in model.modules())
        return {override: module for module in modules if (override := override_of(module)) is not None}

    def __repr__(self) -> str:
        title = f"gradbook patch of {type(self.model).__name__}"
        if not self._switches:
            return f"{title}: undone"
        groups = defaultdict(list)
        for kind, name, fused, detail in self.findings + self.step_findings:
            groups[kind, fused, detail].append(name)
        lines = [title]
        for kind, on in self._switches.items():
            found = [(key[1:], names) for key, names in groups.items() if key[0] == kind]
            for (fused, detail), names in found:
                lines.append(f"  {kind:<8}{'fused' if fused else 'not fused':<11}{detail}")
                lines.append(f"  {'':<19}{len(names)} x {_abbreviate(names)}")
            if not found and kind not in ("experts", "adapter"):
                lines.append(f"  {kind:<8}{'not fused':<11}{'none found' if on else 'switched off'}")
        if self.calls:
            kinds = {*(kind for kind, *_ in groups), *self.calls} - {"pack", "replay", "memory"}
            counts = [f"{kind} {self.calls[kind]:,}" for kind in self._switches if kind in kinds]
            lines.append(f"  {'fused calls':<19}{', '.join(counts)}")
        if (memory := self.memory) is not None:
            sizes = {"kept": memory.kept, "budget": memory.budget, "offloaded": memory.offloaded or None}
            sizes_shown = [f"{name} {size:,}" for name, size in sizes.items() if size is not None]
            lines.append(f"  {'activation bytes':<19}{', '.join(sizes_shown)}")
        return "\n".join(lines)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Patch.__init__(self, state["model"])
        vars(self).update(state)
        if "_tally" not in state:  # a pickle of the first form
            self._models = {"": self.model}
            for *_, outcome in self._layers:
                if isinstance(outcome, Override):
                    outcome.tally = self._tally


def strip(model: nn.Module) -> None:
    """Remove every override, and those on copies of layers too, such as PEFT makes."""
    for module in model.modules():
        vars(module).pop("_gradbook_patch", None)  # where pickles of the first form keep their `Patch`
        if vars(module).get("_replicate_for_data_parallel") is _refuse_data_parallel:
            del vars(module)["_replicate_for_data_parallel"]
        if (override := override_of(module)) is not None:
            override.remove(module)


def _refuse_data_parallel() -> None:
    raise RuntimeError(
        "gradbook.hf.patch does not support nn.DataParallel. Use DistributedDataParallel (torchrun, "
        "accelerate launch), or show the process one GPU."
    )


def _state(kind: str, outcome: Override | str, modules: dict[Override, nn.Module]) -> tuple[bool, str]:
    if isinstance(outcome, str):
        return False, outcome
    if outcome not in modules:
        return False, "it has left the model, or has been patched again"
    return outcome.finding(kind, modules[outcome])


def _abbreviate(names: list[str]) -> str:
    patterns = list(
        dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", ".*", name) if names[1:] else name for name in names)
    )
    return ", ".join(patterns[:3]) + (", ..." if patterns[3:] else "")

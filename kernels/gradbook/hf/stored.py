"""How a patched model is pickled, and how the pickles of earlier releases are opened.

A pickle keeps each override's kind and options as plain values, and each layer is probed again when it is
loaded. So of gradbook it names only this module. Those names, and the keys of the states below,
are stored data: they must not change.
"""

import sys
import weakref
from collections import Counter
from types import ModuleType
from typing import Any

from torch import nn

from gradbook.hf import patching  # noqa: F401  (it has old names, and must be there before they are added)
from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Override
from gradbook.hf.core.record import History, Record
from gradbook.hf.core.subclass import attach, detach, empty_module, refuse_data_parallel
from gradbook.hf.head.model import ModelOverride
from gradbook.hf.head.override import FusedHead
from gradbook.hf.head.own_loop import ModelHead
from gradbook.hf.layers import table
from gradbook.hf.layers.attention import SteeredAttention
from gradbook.hf.linear.adapter import override_for
from gradbook.hf.linear.fp8 import Fp8Layer
from gradbook.hf.memory import free_memory
from gradbook.hf.memory.budget import Budget, MemoryPlan
from gradbook.hf.memory.layer import BudgetedLayer
from gradbook.hf.report import Entry, Patch
from gradbook.hf.step.decoder import DecoderOverride
from gradbook.hf.trainers.trl_distil import DivergenceSeam
from gradbook.hf.trainers.trl_head import Seam

State = dict[str, Any]
_OTHERS: tuple[type[Override], ...] = (
    FusedHead,
    Fp8Layer,
    ModelOverride,
    BudgetedLayer,
    DecoderOverride,
    SteeredAttention,
)


def _become(saved: object, real: object) -> None:
    """Turn `saved` into `real`. Other objects of the pickle refer to it already."""
    saved.__class__ = type(real)
    saved.__dict__ = real.__dict__


# The third form. Each class below is what an object is pickled as.


class SavedOverride:
    """It waits in its module until that is whole."""

    method = "forward"

    @staticmethod
    def state_of(override: Override) -> State:
        return {
            "kind": override.kind,
            "options": override.options(),
            "record": override.record,
            "history": override.history,
            "hub_kernel": override.displaced,
        }

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)

    def loaded(self, module: nn.Module) -> None:
        state = dict(vars(self))
        record = state["record"]
        detach(module)
        try:
            with probe.isolated(), probe.declining():
                override = _probed(state["kind"], module, record, state["options"])
        except Decline as reason:
            record.warn(state["kind"], reason)
            return
        override.history = state["history"]
        override.displaced = state["hub_kernel"]
        _become(self, override)
        self.install(module, record)  # type: ignore[attr-defined]


def _probed(name: str, module: nn.Module, record: Record, options: State) -> Override:
    if name == "adapter":
        return override_for(module)
    (kind,) = [kind for kind in (*table.LAYERS, *_OTHERS) if kind.kind == name]
    if kind in _OTHERS:
        return kind(module, **options)
    override = table.probed(kind, module, record)
    vars(override).update(options)
    return override


class SavedRecord:
    @staticmethod
    def state_of(record: Record) -> State:
        return {
            name: getattr(record, name)
            for name in ("strict", "adapters", "fuse_compiled", "attention", "calls", "trained")
        }

    def __setstate__(self, state: State) -> None:
        record: Any = self
        record.__class__ = Record
        record.__init__(
            state["strict"], state["adapters"], state["fuse_compiled"], state.get("attention", True)
        )
        record.calls.update(state["calls"])
        record.trained = state["trained"]


class SavedHistory:
    @staticmethod
    def state_of(history: History) -> State:
        return {"used": history.used, "declined": history.declined, "latest": history.latest}

    def __setstate__(self, state: State) -> None:
        _become(self, History(state["used"], state["declined"], state["latest"]))


class SavedBudget:
    @staticmethod
    def state_of(budget: Budget) -> State:
        state = {
            name: getattr(budget, name) for name in ("layers", "limit", "offload", "uncounted", "on_gpu")
        }
        return state | {"model": budget.model(), "latest": budget.latest and tuple(budget.latest)}

    def __setstate__(self, state: State) -> None:
        budget = Budget(nn.Module(), state["layers"], state["limit"], state["offload"], state["uncounted"])
        if state["model"] is not None:
            budget.model = weakref.ref(state["model"])
        budget.on_gpu = state["on_gpu"]
        budget.latest = state["latest"] and MemoryPlan(*state["latest"])
        if state["limit"] == "auto":
            free_memory.stepped_optimizers()
        _become(self, budget)


class SavedSeam:
    @staticmethod
    def state_of(seam: Seam) -> State:
        obstacle = seam.obstacle and seam.obstacle.text
        return {"distils": isinstance(seam, DivergenceSeam), "summed": seam.summed, "obstacle": obstacle}

    def __setstate__(self, state: State) -> None:
        kind = DivergenceSeam if state["distils"] else Seam
        _become(self, kind(state["summed"], state["obstacle"] and Decline(state["obstacle"])))


class SavedPatch:
    @staticmethod
    def state_of(patch: Patch) -> State:
        def plain(entries: list[Entry]) -> list[tuple[str, str, object]]:
            return [(kind, name, x.text if isinstance(x, Decline) else x) for kind, name, x in entries]

        return {
            "model": patch.model,
            "models": patch._models,
            "layers": plain(patch._layers),
            "steps": plain(patch._steps),
            "lines": patch._lines,
            "record": patch._record,
        }

    def __setstate__(self, state: State) -> None:
        def entries(saved: list[tuple[str, str, Any]]) -> list[Entry]:
            return [Entry(kind, name, Decline(x) if isinstance(x, str) else x) for kind, name, x in saved]

        patch = Patch(state["model"])
        patch._models = state["models"]
        patch._layers = entries(state["layers"])
        patch._steps = entries(state["steps"])
        patch._lines = state["lines"]
        patch._record = state["record"]
        _become(self, patch)


def _pickle_as(kind: Any, saved: Any) -> None:
    kind.__reduce__ = lambda self: (saved, (), saved.state_of(self))


_pickle_as(Override, SavedOverride)
_pickle_as(Record, SavedRecord)
_pickle_as(History, SavedHistory)
_pickle_as(Budget, SavedBudget)
_pickle_as(Seam, SavedSeam)
_pickle_as(Patch, SavedPatch)
empty_module.__module__ = refuse_data_parallel.__module__ = __name__


# The first and the second form, of release 0.1.0. They name the classes of their time, with all that a probe
# had found. Each class below turns such a state into one of the third form.


class _Dropped:
    """Something that the probe finds again."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Attributes:
    """An object whose attributes its owner reads."""

    def __setstate__(self, state: State) -> None:
        vars(self).update(state)


class _OldOverride(SavedOverride):
    name: str  # the kind that it has now

    def __setstate__(self, old: State) -> None:
        record = old.get("tally") or Record(fuse_compiled=old.get("fuse_compiled", False))
        history = History(old.get("calls", 0), latest=old.get("lost"))
        state = {
            "kind": self.name,
            "options": _old_options(self.name, old),
            "record": record,
            "history": history,
        }
        super().__setstate__(state | {"hub_kernel": old.get("_displaced")})
        if "module" in old:  # the first form sat in the instance's method, and held its module
            self.method = "_apply_gate" if self.name == "experts" else "forward"
            attach(old["module"], self)  # so that `loaded` is called, once the module is whole

    def loaded(self, module: nn.Module) -> None:
        if "method" in vars(self):
            vars(module).pop(self.method, None)
            vars(module).pop("_gradbook_patch", None)
        super().loaded(module)

    def __call__(self) -> None:
        """The first form looks this name up."""


def _old_options(kind: str, old: State) -> State:
    model = {"announces": old.get("shows_labels", False), "seam": old.get("seam")}
    if kind == "norm":
        return {"feeds_matmuls": old.get("feeds_matmuls", False)}
    if kind == "model":
        return model
    if kind == "head":
        return model | {"head_options": old["options"], "fuse_evaluation": old["fuse_evaluation"]}
    if kind == "memory":
        return {"budget": old["budget"], "index": old["index"]}
    if kind == "decoder":
        log = old["log"]
        steps = {name: _old_steps(log, name) for name in ("pack", "replay") if old[name]}
        return {"steps": steps, "trust_code": False, "tokens": log.tokens, "real": log.real}
    return {}


def _old_steps(log: Any, option: str) -> History:
    declined = Counter({reason: count for reason, count in log.steps[option].items() if reason is not None})
    return History(log.steps[option][None], declined, log.latest.get(option))


def _old_override(kind: str) -> type:
    return type("_OldOverride", (_OldOverride,), {"name": kind})


class _OldRecord(SavedRecord):
    def __setstate__(self, old: State) -> None:
        super().__setstate__({"adapters": False, "fuse_compiled": False} | old)


class _OldSeam(SavedSeam):
    def __setstate__(self, old: State) -> None:
        super().__setstate__({"distils": False} | old)


class _OldDivergenceSeam(SavedSeam):
    def __setstate__(self, old: State) -> None:
        super().__setstate__({"distils": True} | old)


def _set_old_patch(patch: Any, old: State) -> None:
    """`Patch` has kept its name, so only an old pickle sets its state."""
    record = old.get("_tally")
    if record is None:  # the first form had none
        overrides = [x for *_, x in old["_layers"] if not isinstance(x, str)]
        record = Record(fuse_compiled=any(x.record.fuse_compiled for x in overrides))
        for override in overrides:
            override.record = record
    state = {
        "model": old["model"],
        "models": old.get("_models", {"": old["model"]}),
        "layers": old["_layers"],
        "steps": old.get("_steps", []),
        "lines": old["_switches"],
        "record": record,
    }
    SavedPatch.__setstate__(patch, state)


Patch.__setstate__ = _set_old_patch  # type: ignore[attr-defined]

_OLD_NAMES: dict[str, dict[str, object]] = {
    "adapter": {"FusedAdapter": _old_override("adapter")},
    "attention": {"Approach": _Dropped, "BeforeRotation": _Dropped},
    "budget": {"Budget": SavedBudget, "MemoryPlan": MemoryPlan},
    "code": {"Code": _Dropped},
    "head": {"FusedHead": _old_override("head")},
    "layer": {"BudgetedLayer": _old_override("memory")},
    "logits": {"Transform": _Dropped},
    "mlp": {"FusedMLP": _old_override("mlp"), "FusedExperts": _old_override("experts"), "Wiring": _Dropped},
    "norm": {"FusedNorm": _old_override("norm"), "Variant": _Dropped},
    "own_loop": {"ModelHead": ModelHead},
    "override": {"Facts": _Dropped},
    "patching": {"Patch": Patch, "_refuse_data_parallel": refuse_data_parallel},
    "report": {"_refuse_data_parallel": refuse_data_parallel},
    "root": {"RootOverride": _old_override("model")},
    "rope": {"FusedRope": _old_override("rope"), "_forward_or_none": _Dropped},
    "step.attention": {"SteeredAttention": _old_override("steering")},
    "step.decoder": {"FusedDecoder": _old_override("decoder")},
    "step.log": {"Log": _Attributes},
    "subclass": {"_empty": empty_module},
    "tally": {"Tally": _OldRecord},
    "trl_distil": {"DivergenceSeam": _OldDivergenceSeam},
    "trl_head": {"Seam": _OldSeam},
}


def _offer_old_names() -> None:
    """pickle looks a name up in its module, so each of those modules must be there."""
    for name, members in _OLD_NAMES.items():
        path = f"gradbook.hf.{name}"
        vars(sys.modules.setdefault(path, ModuleType(path))).update(members)


_offer_old_names()

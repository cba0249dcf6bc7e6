"""The override of a decoder's forward: it packs a training batch, and replays the layers.

The embedding runs before it, on the padded batch, and the head after it. Both are eager, so the embedding's
hooks still run and the head still skips ignored tokens.
"""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.override import REPLACED, Arguments, Keywords, Override, Stock
from gradbook.hf.step import attention, batch, obstacles
from gradbook.hf.step.log import Log
from gradbook.hf.step.packing import Packing, Rows, Unpackable
from gradbook.hf.step.proof import Proof
from gradbook.hf.step.replay import Eager, Replay
from gradbook.hf.step.snapshot import Snapshot
from gradbook.hf.subclass import stock_class
from gradbook.runtime import graphs


class FusedDecoder(Override):
    """It serves two lines of the report, "pack" and "replay". It probes when it is first used."""

    kind = "pack"
    _proof: Any = None
    _snapshot: Any = None

    def __init__(self, module: nn.Module, pack: bool, replay: bool) -> None:
        super().__init__(module)
        self.pack, self.replay, self.log = pack, Replay() if replay else None, Log()
        self.names = list(inspect.signature(stock_class(module).forward).parameters)[1:]

    def remove(self, module: nn.Module) -> None:
        self._proof = self._snapshot = None
        if self.replay is not None:
            self.replay.forget()
        super().remove(module)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other modules, at other addresses."""
        return {name: x for name, x in vars(self).items() if name not in ("_proof", "_snapshot")}

    def _reprove(self, module: Any) -> None:
        if self._proof is None or not self._proof.holds(module):
            self._proof, self._snapshot = Proof(module, self.tally), None

    def _refresh(self, module: Any) -> None:
        """If anything in the model has changed, drop its graphs."""
        changed = self._snapshot and (self._proof.code.replaced() or self._snapshot.changed(module))
        if changed or self._snapshot is None:
            self._reprove(module)
            self._snapshot = Snapshot(module)
            if self.replay is not None:
                self.replay.forget(changed)

    # One call

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        trains = module.training and torch.is_grad_enabled()
        if trains:
            self._refresh(module)  # before the batch is read, which waits for the GPU
        elif batch.is_scored_by_trl():  # a reference pass must round as its policy does
            self._reprove(module)
        else:
            return stock(module, *args, **kwargs)
        log, named = self.log if trains else Log(), dict(zip(self.names, args, strict=False)) | kwargs
        given = {name: x for name, x in named.items() if x is not None}
        given.setdefault("output_hidden_states", module.config.output_hidden_states)
        compiled = self._snapshot.compiled if trains else obstacles.of_modules(dict(module.named_modules()))
        if (reason := compiled or obstacles.of_call(module, given)) is not None:
            log.note(pack=reason, replay=reason)
            return stock(module, *args, **kwargs)
        packing = self._read(module, given, log)
        if packing is not None and (packing.source is not None or self._has_graphs(packing.positions)):
            output = self._packed(module, stock, packing, given)
        elif self._may_replay(module, given, obstacles.to_dropping_the_cache(module, given)):
            output = self._as_it_is(module, stock, given)
        else:
            return stock(module, *args, **kwargs)
        return output if given.get("return_dict", module.config.return_dict) else output.to_tuple()

    def _has_graphs(self, x: Tensor) -> bool:
        return self.replay is not None and graphs.has_graphs(x.device)

    def _read(self, module: Any, given: Keywords, log: Log) -> Packing | None:
        x, mask, positions = obstacles.batch_of(given), given.get("attention_mask"), given.get("position_ids")
        try:
            if (reason := self._obstacle_to_packing(module)) is not None:
                raise Unpackable(reason)
            packing = batch.read(x, mask, positions, self.pack, self._has_graphs(x))
        except Unpackable as reason:
            log.note(pack=str(reason))
            return None
        log.note_packed(packing)
        return packing

    def _packed(self, module: Any, stock: Stock, packing: Packing, given: Keywords) -> Any:
        starts, longest, states = packing.rows.starts, packing.rows.longest, given["output_hidden_states"]

        def layers(x: Tensor, positions: Tensor, starts: Tensor | None = None) -> Any:
            arguments = attention.arguments(x, positions, Rows(starts, longest))
            return stock(module, **arguments, return_dict=True, output_hidden_states=states)

        inputs = [
            packing.pack(_embeddings(module, given)),
            packing.positions,
            *([] if starts is None else [starts]),
        ]
        if self._may_replay(module, given):
            output = self._replayed(module, layers, inputs, longest)
        else:
            output = layers(*inputs)
        output.last_hidden_state = packing.unpack(output.last_hidden_state)
        if states:
            output.hidden_states = tuple(x if x is None else packing.unpack(x) for x in output.hidden_states)
        return output

    def _as_it_is(self, module: Any, stock: Stock, given: Keywords) -> Any:
        """With its padding, so that a graph serves this one shape."""
        names = tuple(name for name in ("attention_mask", "position_ids") if name in given)

        def layers(x: Tensor, *rest: Tensor) -> Any:
            named = dict(zip(names, rest, strict=True))
            return stock(module, inputs_embeds=x, **named, use_cache=False, return_dict=True)

        inputs = [_embeddings(module, given), *(given[name] for name in names)]
        return self._replayed(module, layers, inputs, names)

    def _may_replay(self, module: Any, given: Keywords, obstacle: str | None = None) -> bool:
        """If a training step may not, the log is told why."""
        if self.replay is None or not (module.training and torch.is_grad_enabled()):
            return False
        reason = (
            "the call has output_hidden_states"
            if given["output_hidden_states"]
            else self._obstacle_to_replay(obstacles.batch_of(given)) or obstacle
        )
        if reason is not None:
            self.log.note(replay=reason)
        return reason is None

    def _replayed(
        self, module: Any, layers: Callable[..., Any], inputs: list[Tensor], settings: Hashable
    ) -> Any:
        """`layers(*inputs)`, from a graph if there is one."""

        def hidden(*inputs: Tensor) -> Tensor:
            output = layers(*inputs)
            if list(output) != ["last_hidden_state"]:
                raise RuntimeError(f"it also returns {list(output)[-1]}")
            self._output_class = type(output)
            return output.last_hidden_state

        assert self.replay is not None
        settings = settings, obstacles.global_settings(inputs[0])
        modules = [module, *self._snapshot.modules]
        try:
            y = self.replay.run(hidden, inputs, settings, modules, self.tally.calls)
        except Eager as reason:
            self.log.note(replay=str(reason))
        else:
            self.log.note(replay=None)
            return self._output_class(last_hidden_state=y)
        return layers(*inputs)

    def _obstacle_to_packing(self, module: Any) -> str | None:
        return self._proof.failure or obstacles.to_packing(module, self._proof.attentions)

    def _obstacle_to_replay(self, x: Tensor) -> str | None:
        unproved = None if self._proof.takes_embeddings else self._proof.failure
        return self._snapshot.uncapturable or unproved or obstacles.of_surroundings(x)

    # The report

    def bypassed(self, module: Any) -> None:
        if module.training and torch.is_grad_enabled() and not self._is_compiled():
            self.log.note(pack=REPLACED, replay=REPLACED)

    def finding(self, kind: str, module: Any) -> tuple[bool, str]:
        if self._is_compiled():
            return False, "it is compiled, and left to the compiler"
        if self.log.steps[kind]:
            return self.log.finding(kind, self.replay.captures if self.replay else 0)
        self._refresh(module)  # no step has run, so this is a forecast
        weight = next(module.parameters())
        reason = self._obstacle_to_packing(module) if kind == "pack" else self._obstacle_to_replay(weight)
        reason = self._snapshot.compiled or reason
        return reason is None, reason or "in training steps"


def _embeddings(decoder: Any, given: Keywords) -> Tensor:
    if "inputs_embeds" in given:
        return given["inputs_embeds"]
    return decoder.get_input_embeddings()(given["input_ids"])

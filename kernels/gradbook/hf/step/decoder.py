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
        log = self.log if trains else Log()
        given = {
            k: x for k, x in (dict(zip(self.names, args, strict=False)) | kwargs).items() if x is not None
        }
        given.setdefault("output_hidden_states", module.config.output_hidden_states)
        if (reason := (trains and self._snapshot.compiled) or obstacles.of_call(module, given)) is not None:
            log.note(pack=reason, replay=reason)
            return stock(module, *args, **kwargs)
        x = given.get("input_ids", given.get("inputs_embeds"))
        bucketed = self.replay is not None and graphs.has_graphs(x.device)
        try:
            if (
                reason := self._proof.failure or obstacles.to_packing(module, self._proof.attentions)
            ) is not None:
                raise Unpackable(reason)
            packing = batch.read(
                x, given.get("attention_mask"), given.get("position_ids"), self.pack, bucketed
            )
        except Unpackable as reason:
            log.note(pack=str(reason))
            output = self._unpacked(module, stock, given)
        else:
            log.note_packed(packing)
            is_needed = packing.index is not None or bucketed
            output = (
                self._packed(module, stock, packing, given)
                if is_needed
                else self._unpacked(module, stock, given)
            )
        if output is None:
            return stock(module, *args, **kwargs)
        return output if given.get("return_dict", module.config.return_dict) else output.to_tuple()

    def _packed(self, module: Any, stock: Stock, packing: Packing, given: Keywords) -> Any:
        starts, longest = packing.rows.starts, packing.rows.longest

        def layers(x: Tensor, positions: Tensor, starts: Tensor | None = None) -> Any:
            return stock(
                module, inputs_embeds=x, position_ids=positions, attention_mask=attention.no_mask(x.device),
                use_cache=False, return_dict=True, output_hidden_states=given["output_hidden_states"],
                **{attention.KEYWORD: Rows(starts, longest)},
            )  # fmt: skip

        x = (
            given["inputs_embeds"]
            if "inputs_embeds" in given
            else module.get_input_embeddings()(given["input_ids"])
        )
        inputs = [packing.pack(x), packing.positions, *([] if starts is None else [starts])]
        output = self._replayed(module, layers, inputs, longest, given) or layers(*inputs)
        output.last_hidden_state = packing.unpack(output.last_hidden_state)
        if given["output_hidden_states"]:
            output.hidden_states = tuple(x if x is None else packing.unpack(x) for x in output.hidden_states)
        return output

    def _unpacked(self, module: Any, stock: Stock, given: Keywords) -> Any:
        """The call as it is, from a graph of exactly its shape; or None."""
        names = tuple(name for name in obstacles.INPUTS if name in given)

        def layers(*inputs: Tensor) -> Any:
            return stock(module, **dict(zip(names, inputs, strict=True)), use_cache=False, return_dict=True)

        return self._replayed(module, layers, [given[name] for name in names], names, given)

    def _replayed(
        self,
        module: Any,
        layers: Callable[..., Any],
        inputs: list[Tensor],
        settings: Hashable,
        given: Keywords,
    ) -> Any:
        """The output of `layers(*inputs)` from a graph, or None if the caller must run it."""
        if self.replay is None or not (module.training and torch.is_grad_enabled()):
            return None
        x = inputs[0]
        below, obstacle = self._snapshot.layers if x.is_floating_point() else self._snapshot.whole

        def hidden(*inputs: Tensor) -> Tensor:
            output = layers(*inputs)
            if list(output) != ["last_hidden_state"]:
                raise RuntimeError(f"it also returns {list(output)[-1]}")
            self._output_class = type(output)
            return output.last_hidden_state

        try:
            if given["output_hidden_states"]:
                raise Eager("the call has output_hidden_states")
            if (reason := obstacle or obstacles.of_surroundings(x)) is not None:
                raise Eager(reason)
            settings = settings, obstacles.global_settings(x)
            y = self.replay.run(hidden, inputs, settings, [module, *below], self.tally.calls)
        except Eager as reason:
            self.log.note(replay=str(reason))
            return None
        self.log.note(replay=None)
        return self._output_class(last_hidden_state=y)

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
        reason = self._proof.failure or obstacles.to_packing(module, self._proof.attentions)
        if kind == "replay":
            _, obstacle = self._snapshot.whole if reason else self._snapshot.layers
            reason = obstacle or obstacles.of_surroundings(next(module.parameters()))
        reason = self._snapshot.compiled or reason
        return reason is None, reason or "in training steps"

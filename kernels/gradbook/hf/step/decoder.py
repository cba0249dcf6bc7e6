"""The override of a decoder's forward: it packs a training batch, and replays the layers.

Both need a known reader, arguments that are all understood, and layers that are library code without hooks.
Any other call runs the model's own forward, with its own arguments.

The embedding runs before the layers, on the padded batch, and the head after them. Both are eager, so the
embedding's hooks still run and the head still skips ignored tokens.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core.override import REPLACED, Arguments, Decline, Keywords, Override, Stock
from gradbook.hf.core.record import report_compiled
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.step import attention, batch, obstacles, readers
from gradbook.hf.step.cache import with_no_cache
from gradbook.hf.step.call import Call, understand
from gradbook.hf.step.log import Log
from gradbook.hf.step.packing import Packing, Rows
from gradbook.hf.step.proof import Proof
from gradbook.hf.step.readers import Reader
from gradbook.hf.step.replay import Replay
from gradbook.hf.step.snapshot import Snapshot
from gradbook.runtime import graphs

_PATIENCE = 16  # batches in a row that run padded for one reason, before the user is told


class FusedDecoder(Override):
    """It serves two lines of the report, "pack" and "replay". It probes when it is first used."""

    kind = "pack"
    is_decoder = True
    trust_code = False
    _proof: Any = None
    _snapshot: Any = None

    def __init__(self, module: nn.Module, pack: bool, replay: bool, trust_code: bool) -> None:
        super().__init__(module)
        self.pack = pack
        self.replay = Replay() if replay else None
        self.trust_code = trust_code
        self.log = Log()
        self.names = list(inspect.signature(stock_class(module).forward).parameters)[1:]

    @property
    def options(self) -> list[str]:
        """Those of the two that are on."""
        return [name for name, on in {"pack": self.pack, "replay": self.replay}.items() if on]

    def remove(self, module: nn.Module) -> None:
        self._proof = self._snapshot = None
        if self.replay is not None:
            self.replay.forget()
        super().remove(module)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other modules, at other addresses."""
        return {name: x for name, x in vars(self).items() if name not in ("_proof", "_snapshot")}

    # The model

    def _check_model(self, module: nn.Module, trains: bool) -> None:
        """Raise `Decline` if the model, as it is now, stands in the way of both options."""
        if trains:
            self._refresh(module)
            obstacle = self._snapshot.obstacle
        else:  # a reference pass switches adapters off, which must not drop the graphs
            obstacle = obstacles.of_layers(module, obstacles.layers_of(module), self.trust_code)
        if (obstacle := obstacle or obstacles.of_process(module)) is not None:
            raise Decline(obstacle)  # before the probe, which must not run a user's code unasked
        is_proved = trains and self._snapshot.proof is self._proof
        if self._proof is None or not (is_proved or self._proof.holds(module)):
            self._proof = Proof(module, self.tally)
            if trains:
                self._snapshot = Snapshot(module, self.trust_code)  # with the attention layers' overrides
        if trains:
            self._snapshot.proof = self._proof
        if not self._proof.takes_embeddings:
            raise Decline(self._proof.failure)

    def _refresh(self, module: nn.Module) -> None:
        """If anything in the model has changed, drop its graphs."""
        changed = self._snapshot and self._snapshot.changed(module)
        if changed or self._snapshot is None:
            self._snapshot = Snapshot(module, self.trust_code)
            if self.replay is not None:
                self.replay.forget(changed)

    def _check_packable(self) -> None:
        if (obstacle := self._proof.failure or obstacles.to_packing(self._proof.attentions)) is not None:
            raise Decline(obstacle)

    def _check_replayable(self, x: Tensor) -> None:
        if not graphs.has_graphs(x.device):
            raise Decline(f"graphs need a CUDA GPU, and the model is on {x.device.type}", lasting=False)
        if (obstacle := self._snapshot.uncapturable or obstacles.of_surroundings(x)) is not None:
            raise Decline(obstacle)
        if obstacles.is_watched():
            reason = "a dispatch mode, anomaly detection or a torch.func transform is watching the step"
            raise Decline(reason, lasting=False)

    # One call

    def enter(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if torch.compiler.is_compiling() and _trains(module):
            report_compiled(self.tally.key, self.kind, obstacles.COMPILED, " and ".join(self.options))
        return super().enter(module, stock, args, kwargs)

    def call(self, module: Any, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        reader = readers.current() or readers.UNKNOWN
        if not (_trains(module) or reader.is_scoring):  # a reference pass must round as its policy does
            return stock(module, *args, **kwargs)
        with readers.reading(None):  # it reads this call, and no decoder that a hook may call
            output = self._step(module, stock, reader, dict(zip(self.names, args, strict=False)) | kwargs)
            return stock(module, *args, **kwargs) if output is None else output

    def _step(self, module: Any, stock: Stock, reader: Reader, arguments: Keywords) -> Any:
        """The decoder's output; or None, if its own forward must run."""
        try:
            call = understand(module, arguments)
            reader = self._vouched(reader, call)
            self._check_model(module, _trains(module))  # before the batch is read, which waits for the GPU
        except Decline as reason:
            self._decline(module, self.options, reason)
            return None
        packing = self._read(module, call, reader)
        replays = self._may_replay(module, call, packing)
        if packing is not None and (packing.source is not None or self._has_graphs(call.batch)):
            output = self._packed(module, stock, call, packing, replays)
        elif replays:
            output = self._as_it_is(module, stock, call)
        else:
            return None
        if call.fills_cache:
            output = with_no_cache(output)
        return output if call.return_dict else output.to_tuple()

    def _vouched(self, reader: Reader, call: Call) -> Reader:
        """`reader`, if it is known or the user vouches for it. Otherwise raises `Decline`."""
        if self.trust_code:
            return dataclasses.replace(reader, returns_logits=False)
        if reader.unknown is not None:
            raise Decline(f"{reader.unknown}; see trust_code")
        if call.hidden_states is not False and call.hidden_states is not None:
            raise Decline("the call has output_hidden_states; see trust_code")
        return reader

    def _decline(self, module: nn.Module, options: list[str], reason: Decline) -> None:
        """Note why a training step runs without those options, and tell the user if that will last."""
        if not _trains(module):
            return
        for option in options:
            self.log.note(option, str(reason))
        if reason.lasting:
            self.tally.report_loss(" and ".join(options), str(reason))
        elif options == ["pack"] and self.log.padded_in_a_row >= _PATIENCE:
            self.tally.warn("pack", str(reason))

    def _has_graphs(self, x: Tensor) -> bool:
        return self.replay is not None and graphs.has_graphs(x.device)

    def _read(self, module: nn.Module, call: Call, reader: Reader) -> Packing | None:
        try:
            self._check_packable()
            packing = batch.read(call, reader, self._proof.splitting, self.pack, self._has_graphs(call.batch))
        except Decline as reason:
            if self.pack:
                self._decline(module, ["pack"], reason)
            return None
        if self.pack and _trains(module):
            self.log.note_packed(packing)
        return packing

    def _may_replay(self, module: nn.Module, call: Call, packing: Packing | None) -> bool:
        if self.replay is None or not _trains(module):
            return False
        try:
            self._check_replayable(call.batch)
            if call.hidden_states is not False and call.hidden_states is not None:
                raise Decline("the call has output_hidden_states")
            is_flattened = call.boundaries or (call.positions is not None and call.mask is None)
            if packing is None and call.fills_cache and is_flattened:
                raise Decline(
                    "transformers reads a flattened row otherwise with a cache; pass use_cache=False"
                )
        except Decline as reason:
            self._decline(module, ["replay"], reason)
            return False
        return True

    def _packed(self, module: Any, stock: Stock, call: Call, packing: Packing, replays: bool) -> Any:
        starts, longest = packing.rows.starts, packing.rows.longest

        def layers(x: Tensor, positions: Tensor, starts: Tensor | None = None) -> Any:
            arguments = attention.arguments(x, positions, Rows(starts, longest))
            return stock(module, **arguments, return_dict=True, output_hidden_states=call.hidden_states)

        inputs = [packing.pack(call.embeddings(module)), packing.positions]
        if starts is not None:
            inputs.append(starts)
        output = self._replayed(module, layers, inputs, longest) if replays else layers(*inputs)
        unpack = functools.partial(packing.unpack, check=self.trust_code)
        output.last_hidden_state = unpack(output.last_hidden_state)
        if output.get("hidden_states") is not None:
            output.hidden_states = tuple(x if x is None else unpack(x) for x in output.hidden_states)
        return output

    def _as_it_is(self, module: Any, stock: Stock, call: Call) -> Any:
        """With its padding and its boundaries, so that a graph serves this one shape."""
        tensors = {name: x for name, x in call.layout().items() if isinstance(x, Tensor)}
        numbers = {name: x for name, x in call.layout().items() if name not in tensors}

        def layers(x: Tensor, *rest: Tensor) -> Any:
            named = dict(zip(tensors, rest, strict=True)) | numbers
            return stock(module, inputs_embeds=x, **named, use_cache=False, return_dict=True)

        inputs = [call.embeddings(module), *tensors.values()]
        return self._replayed(module, layers, inputs, (*tensors, *numbers.items()))

    def _replayed(
        self, module: Any, layers: Callable[..., Any], inputs: list[Tensor], settings: Hashable
    ) -> Any:
        """`layers(*inputs)`, from a graph if there is one."""

        def hidden(*inputs: Tensor) -> Tensor:
            output = layers(*inputs)
            if list(output) != ["last_hidden_state"]:
                raise Decline(f"it also returns {list(output)[-1]}")
            self._output_class = type(output)
            return output.last_hidden_state

        assert self.replay is not None
        settings = settings, obstacles.global_settings(inputs[0])
        try:
            y = self.replay.run(hidden, inputs, settings, [module, *self._snapshot.modules], self.tally.calls)
        except Decline as reason:
            self._decline(module, ["replay"], reason)
        else:
            self.log.note("replay", None)
            return self._output_class(last_hidden_state=y)
        output = layers(*inputs)
        if self.replay.is_rehearsing:
            self.replay.rehearsed(self._snapshot.changed(module))
        return output

    # The report

    def bypassed(self, module: Any) -> None:
        if not self._is_compiled():
            self._decline(module, self.options, Decline(REPLACED))

    def finding(self, kind: str, module: Any) -> tuple[bool, str]:
        if self._is_compiled():
            return False, obstacles.COMPILED
        if self.log.steps[kind]:
            return self.log.finding(kind, self.replay.captures if self.replay else 0)
        try:  # no step has run, so this is a forecast
            self._check_model(module, trains=True)
            if kind == "pack":
                self._check_packable()
            else:
                self._check_replayable(next(module.parameters()))
        except Decline as reason:
            return False, str(reason)
        return True, "in training steps"


def _trains(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()

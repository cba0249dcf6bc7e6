"""The override of a decoder's forward: it packs a training batch, and replays the layers.

Both need a known reader, arguments that are all understood, and layers that are library code without hooks.
Any other call runs the model's own forward, with its own arguments.

The embedding runs before the layers, on the padded batch, and the head after them. Both are eager, so the
embedding's hooks still run and the head still skips ignored tokens.
"""

import dataclasses
import inspect
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core.context import context
from gradbook.hf.core.decline import EVALUATING, REPLACED, Decline
from gradbook.hf.core.override import Arguments, Keywords, Override, Stock, is_training, on_backward
from gradbook.hf.core.reader import Reader
from gradbook.hf.core.record import History, note_compiled, tell_compiled
from gradbook.hf.core.subclass import stock_class
from gradbook.hf.step import batch, obstacles, tokens
from gradbook.hf.step.cache import with_no_cache
from gradbook.hf.step.call import Call, understand
from gradbook.hf.step.layers import Layers, as_it_is, packed
from gradbook.hf.step.packing import Packing
from gradbook.hf.step.proof import Proof
from gradbook.hf.step.replay import Replay
from gradbook.hf.step.state import State
from gradbook.runtime import graphs

_ALONE = Reader(
    None, unknown=Decline("the decoder's output goes to something else than the model's own loss")
)
_COMPILED = "it is compiled, and left to the compiler"
_PATIENCE = 16  # batches in a row that run padded, before the user is told


class DecoderOverride(Override):
    """It serves two lines of the report, "pack" and "replay". It probes when it is first used.

    Attributes:
        steps: The history of each of the two options that is on.
        tokens: How many the packed batches had, and `real` how many of those were not padding.
    """

    kind = "decoder"

    def __init__(
        self, module: nn.Module, steps: dict[str, History], trust_code: bool, tokens: int = 0, real: int = 0
    ) -> None:
        super().__init__(module)
        self.steps = steps
        self.trust_code = trust_code
        self.tokens = tokens
        self.real = real
        self._names = list(inspect.signature(stock_class(module).forward).parameters)[1:]

    def _reset(self) -> None:
        super()._reset()
        self.replay = Replay()
        self._forms: dict[Hashable, tokens.Form] = {}  # of the graphs' outputs
        self._padded_in_a_row = 0
        self._proof: Proof | None = None
        self._state: State | None = None

    def options(self) -> Keywords:
        return {"steps": self.steps, "trust_code": self.trust_code, "tokens": self.tokens, "real": self.real}

    def remove(self, module: nn.Module) -> None:
        self._proof = None
        self._state = None
        self.replay.forget()
        super().remove(module)

    # The model

    def _current_state(self, module: nn.Module) -> State:
        """If anything in the model has changed, this drops its graphs."""
        change = None if self._state is None else self._state.guard.change(module)
        if self._state is None or change is not None:
            self._state = State(module, self.trust_code)
            self.replay.forget(change)
        return self._state

    def _proved(self, module: nn.Module, trains: bool) -> Proof:
        """The proof for the model as it is now. Raises `Decline` if neither option can run."""
        state = self._current_state(module) if trains else None
        if state is not None:
            obstacle = state.obstacle
        else:  # a reference pass switches adapters off, which must not drop the graphs
            obstacle = obstacles.of_layers(module, obstacles.layers_of(module), self.trust_code)
        _check(obstacle or obstacles.of_process(module))  # before the probe, which would run a user's code
        proof = self._proof
        is_known = state is not None and state.proof is proof
        if proof is None or not (is_known or proof.holds(module)):
            proof = self._proof = Proof(module, self.record)
            if trains:  # the proof may have given the attention layers overrides
                state = self._state = State(module, self.trust_code)
        if state is not None:
            state.proof = proof
        if not proof.takes_embeddings:
            _check(proof.failure)
        return proof

    def _obstacle_to_replay(self, x: Tensor) -> Decline | None:
        assert self._state is not None
        return obstacles.of_device(x) or self._state.uncapturable or obstacles.of_surroundings(x)

    # One call

    def enter(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        if not torch.compiler.is_compiling():
            self.visits += 1
            return self.call(module, stock, args, kwargs)
        note_compiled(self.record.key, self.kind)
        if is_training(module):
            tell_compiled(self.record.key, " and ".join(self.steps), _COMPILED)
        return stock(module, *args, **kwargs)

    def call(self, module: nn.Module, stock: Stock, args: Arguments, kwargs: Keywords) -> Any:
        reader = context.reader or _ALONE
        if not (is_training(module) or reader.is_scoring):  # a reference pass must round as its policy does
            output = stock(module, *args, **kwargs)
            on_backward(output, lambda: self._record([*self.steps], EVALUATING))
            return output
        with context.having("reader", None):  # it reads this call, and no decoder that a hook may call
            output = self._step(module, stock, reader, dict(zip(self._names, args, strict=False)) | kwargs)
            return stock(module, *args, **kwargs) if output is None else output

    def _step(self, module: nn.Module, stock: Stock, reader: Reader, arguments: Keywords) -> Any:
        """The decoder's output; or None, if its own forward must run."""
        try:
            call = understand(module, arguments)
            reader = self._vouched(reader, call)
            proof = self._proved(module, is_training(module))  # before reading the batch waits for the GPU
            unproved = set(call.extras) - proof.extras
            if unproved:
                raise Decline(f"the call has {min(unproved)}")
        except Decline as reason:
            self._note(module, [*self.steps], reason)
            return None
        has_graphs = "replay" in self.steps and graphs.has_graphs(call.batch.device)
        packing = self._read(module, call, reader, proof, has_graphs)
        replays = self._may_replay(module, call, packing)
        if packing is not None and (packing.source is not None or has_graphs):
            layers = packed(module, stock, call, packing)
            output = self._replayed(module, layers) if replays else layers.run(layers.inputs)
            output = tokens.unpacked(output, packing, self.trust_code)
        elif replays:
            output = self._replayed(module, as_it_is(module, stock, call))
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
        if call.returns_hidden_states:
            raise Decline("the call has output_hidden_states; see trust_code")
        return reader

    def _note(self, module: nn.Module, options: list[str], reason: Decline | None) -> None:
        """Note that a training step uses those options, or why it does not."""
        if is_training(module):
            self._record(options, reason)

    def _record(self, options: list[str], reason: Decline | None) -> None:
        for option in options:
            self.steps[option].note(reason)
        if "pack" in options:
            self._padded_in_a_row = 0 if reason is None else self._padded_in_a_row + 1
        if reason is not None:
            self.record.tell(" and ".join(options), reason)
            if options == ["pack"] and self._padded_in_a_row >= _PATIENCE:
                self.record.warn("pack", reason)

    def _read(
        self, module: nn.Module, call: Call, reader: Reader, proof: Proof, bucketed: bool
    ) -> Packing | None:
        packs = "pack" in self.steps
        try:
            _check(proof.obstacle_to_packing())
            packing = batch.read(call, reader, proof.splitting, packs, bucketed)
        except Decline as reason:
            if packs:
                self._note(module, ["pack"], reason)
            return None
        if packs and is_training(module):
            self._note(module, ["pack"], None)
            self.tokens += packing.shape.numel()
            self.real += packing.real
        return packing

    def _may_replay(self, module: nn.Module, call: Call, packing: Packing | None) -> bool:
        if "replay" not in self.steps or not is_training(module):
            return False
        reason = self._obstacle_to_replay(call.batch) or call.obstacle_to_replay(
            is_packed=packing is not None
        )
        if reason is None and self._state is not None:
            reason = self._state.trained.obstacle(
                call.batch.shape[:2].numel() if packing is None else packing.real
            )
        if reason is not None:
            self._note(module, ["replay"], reason)
        return reason is None

    def _replayed(self, module: nn.Module, layers: Layers) -> Any:
        """The layers' output, from a graph if there is one."""
        run, inputs, settings = layers
        state = self._state
        assert state is not None
        key = settings, *inputs, obstacles.global_settings(inputs["inputs_embeds"])

        def tensors(*values: Tensor) -> list[Tensor]:
            output = run(dict(zip(inputs, values, strict=True)))
            self._forms[key] = tokens.Form(output)
            return tokens.tensors_of(output)

        try:
            outputs = self.replay.run(
                tensors, [*inputs.values()], key, [module, *state.modules], self.record.calls
            )
        except Decline as reason:
            self._note(module, ["replay"], reason)
        else:
            self._note(module, ["replay"], None)
            return self._forms[key].filled(*outputs)
        output = run(inputs)
        if self.replay.is_rehearsing:
            self.replay.rehearsed(state.guard.change(module))
        return output

    # The report

    def bypassed(self, module: nn.Module) -> None:
        if not self.is_compiled():
            self._note(module, [*self.steps], REPLACED)

    def finding(self, kind: str, module: nn.Module) -> tuple[bool, str]:
        history = self.steps[kind]
        if self.is_compiled():
            return False, _COMPILED
        if history.used or history.declined:
            return history.latest is None, self._summary(kind)
        try:  # no step has run, so this is a forecast
            proof = self._proved(module, trains=True)
            weight = next(module.parameters())
            _check(proof.obstacle_to_packing() if kind == "pack" else self._obstacle_to_replay(weight))
        except Decline as reason:
            return False, reason.text
        return True, "in training steps"

    def _summary(self, option: str) -> str:
        """How many steps used that option, and why the others did not."""
        history = self.steps[option]
        reasons = history.declined.most_common()
        if not history.used:
            return "; ".join(reason for reason, _ in reasons)
        if option == "pack":
            detail = f"which were {1 - self.real / self.tokens:.0%} padding"
        else:
            detail = (
                "after 1 capture" if self.replay.captures == 1 else f"after {self.replay.captures} captures"
            )
        used = f"{history.used:,} of {history.used + history.declined.total():,} steps, {detail}"
        return "; ".join([used, *(f"not {count:,}, as {reason}" for reason, count in reasons)])


def _check(obstacle: Decline | None) -> None:
    if obstacle is not None:
        raise obstacle.copy()

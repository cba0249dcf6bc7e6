"""Finds how a gated MLP is wired: which projection is which, and the unit between them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import Facts
from gradbook.hf.layers import units
from gradbook.hf.linear.describe import projections_of
from gradbook_reference.glu import Unit


class Wiring(NamedTuple):
    inputs: tuple[str, ...]  # the projections of x, in the order of their calls: one packed, or two
    up_first: bool
    down: str
    unit: Unit


class _Call(NamedTuple):
    """One call of a projection, in a trial."""

    name: str
    x: Tensor
    y: Tensor


def probe_mlp(module: nn.Module, facts: Facts) -> Wiring:
    """The wiring of `module`, or else `Decline`."""
    projections = projections_of(module)
    widths = {name: child.out_features for name, child in projections.items()}
    input_widths = {child.in_features for child in projections.values()}
    if len(widths) == 2 and set(widths.values()) == input_widths:
        raise Decline("it has no gate")
    answers: dict[str, object] = {}
    spy = facts.spy(module, answers)

    def trials(widths: dict[str, int], hidden: int) -> Wiring:
        return units.in_every_mode(spy, functools.partial(_trial, spy, facts, answers, widths, hidden))

    def read_a_width() -> bool:
        return any(type(value) is int for _, value in facts.values)

    # The real widths can be large. Code that slices at a stored width needs them; chunk and multiply do not.
    widest = max(widths.values())
    try:
        wiring = trials({name: 64 if width == widest else 32 for name, width in widths.items()}, 32)
        if not read_a_width():
            return wiring
    except Decline:
        if not read_a_width():
            raise
    return trials(widths, min(input_widths))


def _trial(
    spy: nn.Module,
    facts: Facts,
    answers: dict[str, object],
    widths: dict[str, int],
    hidden: int,
    dtype: torch.dtype,
) -> Wiring | None:
    """Run the MLP's code with projections that answer with known values. None if `dtype` only checks."""
    calls: list[_Call] = []

    def project(name: str, y: Tensor, x: Tensor) -> Tensor:
        calls.append(_Call(name, x, y))
        return y.clone()

    for name, width in widths.items():
        answers[name] = functools.partial(project, name, units.sample(width, dtype))
    x = units.sample(hidden, dtype)
    given = x.clone()
    y = probe.run(spy.forward, given)
    if sorted(call.name for call in calls) != sorted(widths):
        raise Decline("it does not call each projection once")
    *inputs, down = calls
    if any(call.x is not given for call in inputs) or not torch.equal(given, x):
        raise Decline("it changes its input before the projections")
    probe.check_dtype(dtype, down.x, y)
    if dtype is not torch.float32:
        return None
    if not probe.agree([y], [down.y.clone()], [down.y]):
        raise Decline(f"it changes the output of {down.name}")
    halves = [call.y for call in inputs]
    for up_first in (False, True)[: len(inputs)]:
        unit = units.which(down.x, halves[::-1] if up_first else halves, facts)
        if unit is not None:
            return Wiring(tuple(call.name for call in inputs), up_first, down.name, unit)
    raise Decline(units.UNKNOWN)

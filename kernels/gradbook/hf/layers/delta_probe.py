"""Finds how a Gated DeltaNet layer is wired: which projection gives what, and the sizes of its heads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import Facts
from gradbook.hf.layers.mixer_functions import RULE
from gradbook.hf.layers.mixer_probe import Keywords, Layer, Trial, convolution_of
from gradbook.hf.linear.describe import is_projection
from gradbook.ops.mixers.delta_layer import Filter, Heads, gates, without_norm

_OTHER = "it is not a Gated DeltaNet layer"


class Wiring(NamedTuple):
    """The names of a layer's children and parameters, by their roles.

    Attributes:
        wide: The projections that give q, k, v and z, as `delta_layer.unpack` takes them.
        narrow: Those that give b and a, as `delta_layer.gates` takes them.
        largest_step: What beta, a sigmoid, is multiplied by.
    """

    wide: tuple[str, ...]
    narrow: tuple[str, ...]
    out: str
    norm: str
    log_rate: str
    dt_bias: str
    heads: Heads
    activation: str | None
    largest_step: float


def _norm_stand_in(o: Tensor, z: Tensor) -> Tensor:
    """Any function of both would do. The norm is a layer of its own, with its own probe."""
    return o * z.sigmoid()


def probe_delta_layer(module: nn.Module, facts: Facts) -> tuple[Wiring, Keywords]:
    """The wiring of `module`, or else `Decline`."""
    conv = convolution_of(module)
    others = [name for name, child in module._modules.items() if name != conv and not is_projection(child)]
    if len(others) != 1 or len(module._parameters) != 2:
        raise Decline(_OTHER)
    normalised: list[tuple[Tensor, Tensor]] = []

    def norm(o: Tensor, z: Tensor) -> Tensor:
        normalised.append((o, z))
        return _norm_stand_in(o, z)

    layer = Layer(module, facts, {others[0]: norm})
    trial = layer.run()
    if len(normalised) != 1:
        raise Decline(_OTHER)
    wiring = _wiring(trial, others[0], normalised[0][1])

    def ours(trial: Trial) -> Tensor:
        wide = [trial.projected[name] for name in wiring.wide]
        conv = Filter(trial.weight.squeeze(1), trial.bias, wiring.activation, None)
        o, z = without_norm(wide, *_gates(trial, wiring), wiring.heads, conv, None)
        return _norm_stand_in(o, z).view(*wide[0].shape[:2], -1)

    layer.check(ours, trial, _OTHER)
    return wiring, trial.keywords()


def _gates(trial: Trial, wiring: Wiring) -> tuple[Tensor, Tensor]:
    narrow = [trial.projected[name] for name in wiring.narrow]
    log_rate, dt_bias = trial.parameters[wiring.log_rate], trial.parameters[wiring.dt_bias]
    return gates(narrow, log_rate, dt_bias, wiring.heads, wiring.largest_step)


def _names(trial: Trial, tensors: Sequence[Tensor]) -> tuple[str, ...]:
    """The projections that those tensors come from, each once."""
    return tuple(dict.fromkeys(name for x in tensors for name in trial.sources(x)))


def _wiring(trial: Trial, norm: str, z: Tensor) -> Wiring:
    """What the arguments of the rule and of the norm suggest. The caller then checks the whole."""
    arguments = trial.call_of(RULE).arguments
    q, k, v = list(arguments.values())[:3]
    g, beta = arguments["g"], arguments["beta"]
    wide, narrow = _names(trial, (q, k, v, z)), _names(trial, (beta, g))
    value_heads, value_dim = v.shape[2:]
    key_heads = (len(trial.weight) - value_heads * value_dim) // (2 * q.shape[3])  # q may have been repeated
    is_known = len(wide) in (1, 2, 4) and len(narrow) in (1, 2) and z.shape[1:] == (value_dim,)
    if not is_known or g.shape != beta.shape or sorted((*wide, *narrow)) != sorted(trial.projected):
        raise Decline(_OTHER)
    heads = Heads(key_heads, q.shape[3], value_heads, value_dim)
    names = list(trial.parameters)
    for log_rate, dt_bias in names, names[::-1]:
        for largest_step in 1.0, 2.0:
            wiring = Wiring(
                wide, narrow, trial.out, norm, log_rate, dt_bias, heads, trial.activation(), largest_step
            )
            with torch.no_grad():
                if all(map(torch.allclose, _gates(trial, wiring), (g, beta))):
                    return wiring
    raise Decline("its decay or its step is not computed as in Gated DeltaNet")

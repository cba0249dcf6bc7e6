"""The probe's verdict on a decoder, for as long as it holds."""

from torch import nn

from gradbook.hf.core import code
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.record import Record
from gradbook.hf.core.subclass import override_of, stock_class
from gradbook.hf.layers.attention import SteeredAttention
from gradbook.hf.layers.steering import budget_of, is_mixer
from gradbook.hf.linear.describe import is_projection
from gradbook.hf.step import obstacles
from gradbook.hf.step.batch import Splitting
from gradbook.hf.step.probe import Trial

_SWITCHED_OFTEN = ("training", "gradient_checkpointing", "_disable_adapters", "_active_adapter")


class Proof:
    """Making one probes the decoder, and readies its attention layers for packed rows.

    Attributes:
        failure: Why the decoder cannot run on packed rows, if it cannot.
        takes_embeddings: Whether it may be given embeddings in place of ids. A replay needs only that.
        splitting: How the stock decoder finds the sequences of a flattened row.
        extras: Those of `Call.extras` that may be packed.
    """

    def __init__(self, decoder: nn.Module, record: Record) -> None:
        self.failure: Decline | None = None
        self.takes_embeddings = False
        self.attentions: list[nn.Module] = []
        self.mixers = [module for module in decoder.modules() if is_mixer(module)]
        self.extras: set[str] = set()
        flash = obstacles.uses_flash(decoder)
        self.splitting = Splitting(flash)
        try:
            trial = Trial(decoder)
            self.takes_embeddings = True
            if not record.attention:
                raise Decline("it needs gradbook's attention, which is switched off")
            self.attentions = [decoder.get_submodule(name) for name in trial.packed()]
            self.extras = trial.extras
            self.splitting = Splitting(
                flash,
                all(each.has_positions for each in trial.seen) if flash else trial.mask_has_positions,
                {each.layer_type: each.window for each in trial.seen},
                frozenset(override_of(module).splits_by for module in self.mixers),
                getattr(decoder.config, "_attn_implementation", None) == "sdpa",
                frozenset(trial.splitting_axes),
                trial.mask_has_boundaries,
                min((x for x in map(budget_of, self.attentions) if x is not None), default=None),
                tuple(self.mixers) if trial.masks_mixers else (),
            )
        except Decline as reason:
            self.failure = reason.copy()
        for layer in self.attentions:
            if override_of(layer) is None:
                SteeredAttention(layer).install(layer, record)
        self._outline = _outline(decoder)

    def obstacle_to_packing(self) -> Decline | None:
        return self.failure or obstacles.to_packing(self.attentions, self.mixers)

    def holds(self, decoder: nn.Module) -> bool:
        """Whether the decoder has the same layers, settings and code."""
        return self._outline == _outline(decoder)


def _outline(decoder: nn.Module) -> object:
    """All that the probe's verdict depends on, in a form that `==` compares."""
    modules = list(decoder.modules())
    held = [vars(m)["config"] for m in modules if "config" in vars(m)]
    configs = {id(config): config for config in held if hasattr(config, "to_dict")}
    return (
        [(m, stock_class(m)) for m in modules[1:]],
        [_settings(m) for m in modules if not is_projection(m)],
        [(config.to_dict(), getattr(config, "_attn_implementation", None)) for config in configs.values()],
        {kind: code.of(kind) for kind in set(map(stock_class, modules))},
    )


def _settings(module: nn.Module) -> dict[str, object]:
    """Its plain attributes, such as a window. A schedule may change a float at each step, so all that counts
    of one is whether it is 0, as a dropout must be.
    """
    return {
        name: x == 0 if isinstance(x, float) else x
        for name, x in vars(module).items()
        if isinstance(x, int | float | str | None) and name not in _SWITCHED_OFTEN
    }

"""The optimizer: it gives each batch of weights to the reference or to its twin, and loads states."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gradbook.optim import groups, state
from gradbook.optim.batches import Batch, Sorter, is_capturing, seed_of
from gradbook.optim.groups import Group
from gradbook_reference.adamw import Settings

_alive: "weakref.WeakSet[AdamW]" = weakref.WeakSet()


class AdamW(torch.optim.Optimizer):
    """AdamW that trains bfloat16 weights as `torch.optim.AdamW` trains float32 ones.

    The state keeps the 8 bits that follow a 16-bit weight's own, and all that it stores is rounded
    stochastically. So small updates and weight decay add up, and the moments can decay. The rounding draws
    nothing from PyTorch's generator. A step never waits for the GPU.

    Args:
        params: The parameters, or dicts with `"params"` and any of the options below.
        lr: The learning rate. To change it between replays of a CUDA graph, make it a tensor on the GPU.
        betas: How slowly the gradient's mean and its mean square forget.
        eps: Added to the root of the mean square.
        weight_decay: Each step shrinks a weight by `lr * weight_decay` of itself.
        moment_bits: With 16, the state takes 5 bytes for a 16-bit weight, and a wider weight has moments of
            its own dtype. With 8, it takes 3.1 bytes, or 2.1 for a wider weight.
        max_grad_norm: Clip by the norm of all the groups' gradients, as `clip_grad_norm_` does. The gradients
            themselves are left as they are.

    Attributes:
        grad_norm: The norm that the last step clipped by, as a tensor. None without `max_grad_norm`.

    Raises:
        ValueError: for an option outside its range, or a complex parameter.

    Examples:
        >>> weight = torch.nn.Parameter(torch.ones(1000, dtype=torch.bfloat16))
        >>> optimizer = gb.optim.AdamW([weight], lr=1e-3, weight_decay=0)
        >>> for _ in range(100):  # bfloat16 alone would round each of these steps away
        ...     weight.grad = torch.ones_like(weight)
        ...     optimizer.step()
        >>> round(weight.mean().item(), 2)
        0.9
    """

    _step_supports_amp_scaling = True  # GradScaler then hands over its tensors, and does not read them
    grad_norm: Tensor | None = None

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        moment_bits: int = 16,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # The version is in each group, since torch.distributed.checkpoint keeps no other key.
        defaults |= {"moment_bits": moment_bits, "max_grad_norm": max_grad_norm}
        defaults["state_version"] = state.VERSION
        groups.check_options(defaults)
        super().__init__(params, defaults)
        self._sorters: dict[int, Sorter] = defaultdict(Sorter)
        _alive.add(self)

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)
        self._sorters = defaultdict(Sorter)
        _alive.add(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with options of their own."""
        super().add_param_group(param_group)
        try:
            groups.check_options(param_group)
            groups.check_weights(param_group["params"])
        except ValueError:
            self.param_groups.pop()
            raise

    @torch._disable_dynamo  # the kernels are given addresses, which a traced tensor lacks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure` does, which is called first."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.inference_mode(False), torch.no_grad():
            batches, weights = self._batches()
            scale, skip = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            self.grad_norm = None
            if any(batch.group["max_grad_norm"] is not None for batch in batches):
                self.grad_norm = _sum_of_squares(batches, scale).sqrt()
            settings = [_settings(batch, self.grad_norm, scale, skip) for batch in batches]
            for batch, its_settings in zip(batches, settings, strict=True):
                batch.code.step(batch.slots, its_settings, batch.notes)
            torch.autograd.graph.increment_version(weights)
        return loss

    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of a parameter, with the bits that the state keeps for it."""
        return state.master_weight(param, self.state.get(param, {}))

    def moments(self, param: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 copies of a parameter's moments: PyTorch's `exp_avg` and `exp_avg_sq`."""
        return state.moments(param, self.state.get(param) or state.new(param, 16))

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, or of `torch.optim.AdamW`. It is converted to this one's `moment_bits`.

        Raises:
            ValueError: if the state is of a newer version, of another optimizer, or for other parameters.
        """
        states: dict[Tensor, state.State] = {}
        rates = [group["lr"] for group in self.param_groups]

        # PyTorch would cast each tensor to its weight's dtype. So the states go round it, inside any hooks.
        def take_out(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            options, read = self._read(saved)
            states.update(read)
            return {"state": {}, "param_groups": options}

        def put_back(_: Any) -> None:
            self.state.update(states)
            for group, rate in zip(self.param_groups, rates, strict=True):
                if isinstance(rate, Tensor):  # it stays on its device
                    group["lr"] = torch.empty_like(rate).fill_(float(group["lr"]))

        with (
            torch.inference_mode(False),
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def _read(self, saved: dict[str, Any]) -> tuple[list[Group], dict[Tensor, state.State]]:
        theirs, ours = saved["param_groups"], self.param_groups
        options = [groups.loaded(*pair) for pair in zip(theirs, ours, strict=False)]
        sizes = [[len(group["params"]) for group in side] for side in (theirs, ours)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"AdamW: the saved groups have {sizes[0]} parameters, but these have {sizes[1]}")
        states = {}
        names = [name for group in theirs for name in group["params"]]
        weights = [(weight, group["moment_bits"]) for group in ours for weight in group["params"]]
        for number, (name, (weight, bits)) in enumerate(zip(names, weights, strict=True)):
            if its_state := saved["state"].get(name):
                try:
                    states[weight] = state.loaded(weight, its_state, bits, seed_of(number, weight))
                except ValueError as error:
                    raise ValueError(f"AdamW: cannot load the state of parameter {name}: {error}") from None
        return options, states

    def _batches(self) -> tuple[list[Batch], list[Tensor]]:
        batches, written, count = [], [], 0
        for i, group in enumerate(self.param_groups):
            groups.check_switches(group)
            its_batches, its_weights = self._sorters[i].sort(group, count, self.state)
            batches += its_batches
            written += its_weights
            count += len(group["params"])
        return batches, written


def state_to_come() -> dict[int, int]:
    """By the id of each weight that an `AdamW` holds: the bytes of state that it has yet to allocate."""
    return {
        id(weight): 0 if optimizer.state.get(weight) else state.bytes_for(weight, group["moment_bits"])
        for optimizer in _alive
        for group in optimizer.param_groups
        for weight in group["params"]
    }


def _sum_of_squares(batches: list[Batch], scale: Tensor | None) -> Tensor:
    """Σ g² over every gradient, on the first one's device. A value that several ranks hold counts once.

    The loss scale comes off first: a large one would make the squares overflow.
    """
    device = batches[0].device
    sums: dict[tuple[Any, tuple[int, ...]], Tensor] = {}
    for batch in batches:
        factor = None if scale is None else 1 / scale.to(batch.device).reshape(())
        part = batch.code.sum_of_squares(batch.slots.grads, factor).to(device)
        ranks = batch.mesh, batch.cuts
        sums[ranks] = sums[ranks] + part if ranks in sums else part
    for (mesh, cuts), part in sums.items():
        for dimension in cuts:
            torch.distributed.all_reduce(part, group=mesh.get_group(dimension))
    first, *others = sums.values()
    return sum(others, first)


def _settings(batch: Batch, norm: Tensor | None, scale: Tensor | None, skip: Tensor | None) -> Settings:
    group, device = batch.group, batch.device

    def here(x: Tensor) -> Tensor:
        return x.to(device).reshape(())

    if "max_momentum" in group and is_capturing(device):
        raise RuntimeError(
            "AdamW: a captured step would keep today's betas for good. Schedule with cycle_momentum=False"
        )
    lr = group["lr"]
    if isinstance(lr, Tensor) and not lr.is_cpu:
        lr = here(lr)
    elif is_capturing(device) and (isinstance(lr, Tensor) or "initial_lr" in group):
        raise RuntimeError(
            "AdamW: a captured step would keep today's learning rate for good. To change it between replays, "
            "pass lr=torch.tensor(rate, device='cuda')"
        )
    else:
        lr = float(lr)
    factor = None
    if norm is not None and group["max_grad_norm"] is not None:
        factor = (group["max_grad_norm"] / (here(norm) + 1e-6)).clamp(max=1)
    if scale is not None:
        factor = (1 if factor is None else factor) / here(scale)
    beta1, beta2 = map(float, group["betas"])
    eps, decay = float(group["eps"]), float(group["weight_decay"])
    return Settings(lr, beta1, beta2, eps, decay, factor, None if skip is None else here(skip))

"""Error limits for the head's bfloat16 gradients against float64, and inputs to test them on.

"Within twice eager's error" is too weak: on a real model it passes a kernel that skips a whole vocabulary
tile. So three measures have fixed limits. Gaussian rows hide cancellation, so there are confident rows too.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradbook_reference import cross_entropy

# The head's paths and schedules, by the names that they have in the benchmark.
PATHS: dict[str, dict[str, Any]] = {
    "gradbook_fast": {"path": "fast", "schedule": "precompute"},
    "gradbook_general": {"path": "general", "schedule": "precompute"},
    "gradbook_recompute": {"path": "fast", "schedule": "recompute"},
    "gradbook_general_recompute": {"path": "general", "schedule": "recompute"},
}


def loss_scale(dtype: torch.dtype) -> float:
    """What a loss is multiplied by before backward, so that its float16 gradients do not underflow."""
    return 2.0**12 if dtype == torch.float16 else 1.0


def relative_error(got: Tensor, want: Tensor) -> float:
    """‖got − want‖ / ‖want‖, in float64."""
    error, size = (got.double() - want.double()).norm().item(), want.double().norm().item()
    return error / size if size else 0.0 if error == 0 else math.inf


class Rows(NamedTuple):
    """The inputs of a head."""

    hidden: Tensor  # [tokens, hidden]
    weight: Tensor  # [vocab, hidden]
    target: Tensor  # [tokens]
    bias: Tensor | None = None

    def to(self, device: torch.device | str) -> "Rows":
        return Rows._make(None if x is None else x.to(device) for x in self)


class Errors(NamedTuple):
    """One gradient's distance from float64."""

    norm: float  # ‖error‖ / ‖truth‖
    projection: float  # the error's component along the true gradient: a bias, which averaging keeps
    row: float  # the worst row's error, relative to that row's size if none of its terms cancelled

    def within(self, eager: "Errors | None" = None) -> bool:
        """Whether all three are within `LIMITS`. NaN is not.

        Pass eager's errors for code that rounds its logits as eager does: it may then match those instead.
        """
        allowed = [0.0] * 3 if eager is None else [e * k for e, k in zip(eager, BESIDE_EAGER, strict=True)]
        return all(e <= limit or e <= other for e, limit, other in zip(self, LIMITS, allowed, strict=True))


LIMITS = Errors(norm=6e-3, projection=2.5e-3, row=2.5e-2)
BESIDE_EAGER = Errors(norm=1.25, projection=1.5, row=1.5)


def share_of_limit(errors: dict[str, Errors], baseline: dict[str, Errors], path: str) -> float:
    """The largest error / limit. The general path rounds logits as eager does, so may match its errors."""
    shares = [
        error / (max(limit, slack * theirs) if path == "general" else limit)
        for name in errors
        for error, theirs, limit, slack in zip(
            errors[name], baseline[name], LIMITS, BESIDE_EAGER, strict=True
        )
    ]
    return math.inf if any(map(math.isnan, shares)) else max(shares)


def gaussian(
    tokens: int, hidden: int, vocab: int, *, device: torch.device | str = "cpu", seed: int = 0
) -> Rows:
    """Logits of unit variance and random targets, in bfloat16: a model at the start of training."""
    generator = torch.Generator(device).manual_seed(seed)
    x = torch.randn(tokens, hidden, device=device, generator=generator)
    weight = torch.randn(vocab, hidden, device=device, generator=generator) / hidden**0.5
    return Rows(
        x.bfloat16(), weight.bfloat16(), torch.randint(vocab, (tokens,), device=device, generator=generator)
    )


def confident(
    tokens: int, hidden: int, vocab: int, *, device: torch.device | str = "cpu", seed: int = 0
) -> Rows:
    """Hidden states that point at their targets, which get probabilities of about 0.99 to 0.999999."""
    x, weight, target, _ = gaussian(tokens, hidden, vocab, device=device, seed=seed)
    aim = weight[target].float()
    aim = aim / aim.square().sum(1, keepdim=True)
    others = aim @ weight.float().T
    others.scatter_(1, target[:, None], 0)
    lead = torch.linspace(5, 14, tokens, device=device) + torch.tensor(vocab).log()
    return Rows((x / 4 + aim * (lead / (1 - others.amax(1) / 2))[:, None]).bfloat16(), weight, target)


def eager(
    hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, **options: Any
) -> Tensor:
    """The loss as training scripts write it: 16-bit logits, then float32."""
    return cross_entropy.definition(torch.nn.functional.linear(hidden, weight, bias), target, **options)


class Truth:
    """The float64 gradients of a head's loss. `options` are loss options, such as `softcap`."""

    def __init__(self, rows: Rows, **options: Any) -> None:
        self.rows, self.options = rows, options
        x, weight = rows.hidden.detach().double(), rows.weight.detach().double()
        z = torch.nn.functional.linear(x, weight, None if rows.bias is None else rows.bias.detach().double())
        loss = cross_entropy.definition(z.requires_grad_(), rows.target, **options).sum()
        (g,) = torch.autograd.grad(loss, z)
        self.loss = loss.item()
        self.gradients = {"dX": g @ weight, "dW": g.T @ x}
        self.sizes = {"dX": g.abs_() @ weight.norm(dim=1), "dW": g.T @ x.norm(dim=1)}

    def errors(self, loss: Callable[..., Tensor], **keywords: Any) -> dict[str, Errors]:
        """The errors in "dX" and "dW" of `loss(hidden, weight, target, bias=bias, **options, **keywords)`."""
        x, weight = self.rows.hidden.detach().requires_grad_(), self.rows.weight.detach().requires_grad_()
        value = loss(x, weight, self.rows.target, bias=self.rows.bias, **self.options, **keywords)
        scale = loss_scale(x.dtype)
        dx, dw = torch.autograd.grad(value.sum() * scale, (x, weight))
        return {"dX": self.compare("dX", dx.double() / scale), "dW": self.compare("dW", dw.double() / scale)}

    def compare(self, name: str, gradient: Tensor) -> Errors:
        """The errors of a gradient that has been computed already. `name` is "dX" or "dW"."""
        truth, size = self.gradients[name], self.sizes[name]
        error = gradient.double() - truth
        floor = 1e-6 * size.max() / LIMITS.row  # a row a million times smaller than the largest may be lost
        return Errors(
            norm=(error.norm() / truth.norm()).item(),
            projection=((error * truth).sum() / truth.square().sum()).abs().item(),
            row=(error.norm(dim=1) / (size + floor)).max().item(),
        )

"""Our head in place of TRL's.

TRL gives a model a forward that ends in one private autograd function, the seam. It returns numbers for each
token, from which each trainer builds its own loss. For the length of a patched model's call, and for that
thread alone, the seam's name means our ops. The losses stay TRL's.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradbook.hf.core.context import context
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Arguments, Keywords, Stock
from gradbook.hf.head import smoothing
from gradbook.hf.head.wrappers import TRL_MODULE
from gradbook.hf.trainers.token_values import scored, token_values
from gradbook.hf.trainers.trl_arguments import Parameters, by_name, scored_rows
from gradbook.ops.core.autocast import is_autocasting
from gradbook.plain import is_plain

MODULE = TRL_MODULE
NAME = "_ChunkedLogProbFunction"
PARAMETERS = Parameters(
    required=(
        "hidden", "weight", "bias", "targets", "temperature", "final_logit_softcapping", "logit_scale",
        "outputs",
    ),
    optional=("chunk_size", "support_ids", "score_ids", "vocab_size"),
)  # fmt: skip
# A release without `score_ids` lacks the last result.
RESULTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")
SERVED = frozenset({"log_probs", "entropy", "mean_logits", "is_top1"})


def trl_function(module: str = MODULE, name: str = NAME) -> Any:
    """TRL's own function, or None."""
    found = getattr(sys.modules.get(module), name, None)
    return found.stock if isinstance(found, _Switch) else found


def seam_signature() -> inspect.Signature:
    """The parameters of the seam's `apply`, which are those of its `forward` after the context."""
    signature = inspect.signature(trl_function().forward)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


class _Switch:
    """Holds the seam's name while any thread is inside a patched model."""

    def __init__(self, name: str, stock: Any) -> None:
        self.name = name
        self.stock = stock
        self.users = 0

    @torch.compiler.disable
    def apply(self, *args: Any, **kwargs: Any) -> Any:
        """For a seam that is an autograd function."""
        return self._run(self.stock.apply, args, kwargs)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For a seam that is a plain function."""
        return self._run(self.stock, args, kwargs)

    def _run(self, stock: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        serve = context.servers.get(self.name)
        results = None if serve is None else serve(*args, **kwargs)
        return stock(*args, **kwargs) if results is None else results


_lock = threading.Lock()


@contextlib.contextmanager
def served_by(serve: Callable[..., Any], module: str = MODULE, name: str = NAME) -> Iterator[None]:
    """In the block, and on this thread, that name of TRL's means `serve`, unless it returns None."""
    names = vars(sys.modules[module])
    with _lock:
        if not isinstance(names[name], _Switch):
            names[name] = _Switch(name, names[name])
        switch = names[name]
        switch.users += 1
    try:
        with context.having("servers", {name: serve, **context.servers}):  # the outermost block serves
            yield
    finally:
        with _lock:
            switch.users -= 1
            if switch.users == 0:
                names[name] = switch.stock


class Seam:
    """How one trainer's models are served.

    Attributes:
        summed: The trainer's loss is expected to be the plain sum, which takes a matmul less.
        obstacle: Why TRL's head stays, if there is a reason.
    """

    def __init__(self, summed: bool, obstacle: Decline | None = None) -> None:
        self.summed, self.obstacle = summed, obstacle

    def describe(self) -> str:
        op = "linear_cross_entropy with its entropy and accuracy" if self.summed else "linear_token_stats"
        return f"{op}, in place of TRL's head"

    def call(self, override: Any, model: Any, forward: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """TRL's `forward`, with our head. `override` has the head's options, and is told what ran."""
        if not kwargs.get("fused_lm_head"):
            return override.call(model, forward, args, kwargs, opaque=True)
        kwargs.pop(smoothing.KEYWORD, None)
        if self.obstacle is not None:
            return forward(model, *args, **kwargs)
        shifted, labels = kwargs.get("shift_labels"), kwargs.get("labels")
        shifted = labels[:, 1:] if shifted is None and labels is not None else shifted

        def serve(*seam_args: Any, **seam_kwargs: Any) -> list[Tensor | None] | None:
            signature = seam_signature()
            given = by_name(signature, seam_args, seam_kwargs)
            if (reason := PARAMETERS.refusal(signature, given)) is not None:
                override.lose(falling_back(reason))
                return None
            if (reason := _refusal(given)) is not None:
                self.obstacle = falling_back(reason)  # a policy and its reference must round alike
                override.lose(self.obstacle)
                return None
            override.count(model)
            return self._results(shifted, override.head_options, given)

        with served_by(serve):
            return forward(model, *args, **kwargs)

    def _results(self, shifted: Tensor | None, options: Keywords, given: Keywords) -> list[Tensor | None]:
        hidden, target = given["hidden"], given["targets"]
        weight, bias = scored_rows(given["weight"], given["bias"], given.get("vocab_size"))
        if shifted is not None and shifted.numel() == len(target):  # TRL scores all, and masks afterwards
            target = target.masked_fill(shifted.reshape(-1).to(target.device) == -100, -100)
        if not is_autocasting(hidden):
            weight = weight.to(hidden.dtype)
            bias = None if bias is None else bias.to(hidden.dtype)
        temperature, cap, wanted = given["temperature"], given["final_logit_softcapping"], given["outputs"]
        logits = {"logit_scale": given["logit_scale"] / temperature, "softcap": cap and cap / temperature}
        results, score_ids = {}, given.get("score_ids")
        if score_ids is None or set(wanted) - {"log_probs"}:
            summed = self.summed and score_ids is None
            stats = token_values(hidden, weight, bias, target, logits, options, summed)
            results = {
                "log_probs": stats.logprob,
                "entropy": stats.entropy,
                "is_top1": stats.argmax == target,
            }
            results["mean_logits"] = stats.mean_logit.detach()
        if score_ids is not None:  # one op for both, so that one backward pass serves both
            scores = scored(hidden, weight, bias, target, score_ids, logits, options)
            results["log_probs"], results["score_log_probs"] = scores[:, 0], scores[:, 1:]
        names = RESULTS if "score_ids" in given else RESULTS[:-1]
        return [results.get(n) if n in (*wanted, "log_probs", "score_log_probs") else None for n in names]


def falling_back(reason: Decline) -> Decline:
    return Decline(f"{reason}, so TRL's own head runs")


def _refusal(given: Keywords) -> Decline | None:
    if unserved := sorted(set(given["outputs"]) - SERVED):
        return Decline(f"the trainer asks for {' and '.join(unserved)}")
    if given.get("support_ids") is not None:
        return Decline("the trainer passes support_ids")
    if not is_plain(given["weight"]) or hasattr(given["weight"], "ds_id"):
        return Decline("the head's weight is quantised, or sharded by DeepSpeed")
    return None

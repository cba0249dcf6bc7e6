"""Our head in place of TRL's.

TRL gives a model a forward that ends in one private autograd function, the seam. It returns numbers for each
token, from which each trainer builds its own loss. While a patched model runs, that thread's calls of the
seam go to our ops. The losses stay TRL's.
"""

import inspect
from typing import Any

from torch import Tensor, nn

from gradbook.hf.core.decline import Decline
from gradbook.hf.core.override import Arguments, Keywords, Stock
from gradbook.hf.head import smoothing
from gradbook.hf.head.wrappers import TRL_MODULE
from gradbook.hf.trainers.token_values import scored_logprobs, token_logprobs, token_values
from gradbook.hf.trainers.trl_arguments import Parameters, by_name, unpadded_head
from gradbook.hf.trainers.trl_switch import served_by, trl_function
from gradbook.ops.core.autocast import is_autocasting
from gradbook.plain import is_plain

MODULE = TRL_MODULE
NAME = "_ChunkedLogProbFunction"
PARAMETERS = Parameters(
    required=(
        "hidden",
        "weight",
        "bias",
        "targets",
        "temperature",
        "final_logit_softcapping",
        "logit_scale",
        "outputs",
    ),
    optional=("chunk_size", "support_ids", "score_ids", "vocab_size"),
)
# A release without `score_ids` lacks the last result.
RESULTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")
SERVED = frozenset({"log_probs", "entropy", "mean_logits", "is_top1"})


def seam_signature() -> inspect.Signature:
    """The parameters of the seam's `apply`, which are those of its `forward` after the context."""
    signature = inspect.signature(trl_function(MODULE, NAME).forward)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


class Seam:
    """Runs our ops in place of TRL's head, for one trainer's models.

    Attributes:
        summed: The trainer's loss is expected to be the plain sum, which saves a matmul.
        obstacle: Why TRL's head stays, if there is a reason.
    """

    def __init__(self, summed: bool, obstacle: Decline | None = None) -> None:
        self.summed = summed
        self.obstacle = obstacle

    def describe(self) -> str:
        op = "linear_cross_entropy with its entropy and accuracy" if self.summed else "linear_token_stats"
        return f"{op}, in place of TRL's head"

    def call(self, override: Any, model: nn.Module, forward: Stock, args: Arguments, kwargs: Keywords) -> Any:
        """TRL's `forward`, with our head. `override` has the head's options, and is told what ran."""
        if not kwargs.get("fused_lm_head"):
            return override.call(model, forward, args, kwargs, opaque=True)
        kwargs.pop(smoothing.KEYWORD, None)
        if self.obstacle is not None:
            return forward(model, *args, **kwargs)
        shifted = kwargs.get("shift_labels")
        if shifted is None and kwargs.get("labels") is not None:
            shifted = kwargs["labels"][:, 1:]

        def serve(*seam_args: Any, **seam_kwargs: Any) -> list[Tensor | None] | None:
            signature = seam_signature()
            given = by_name(signature, seam_args, seam_kwargs)
            reason = PARAMETERS.refusal(signature, given)
            if reason is not None:
                override.lose(falling_back(reason))
                return None
            reason = _refusal(given)
            if reason is not None:
                self.obstacle = falling_back(reason)  # for good: a policy and its reference must round alike
                override.lose(self.obstacle)
                return None
            override.count(model)
            return self._results(shifted, override.head_options, given)

        with served_by(serve, MODULE, NAME):
            return forward(model, *args, **kwargs)

    def _results(self, shifted: Tensor | None, options: Keywords, given: Keywords) -> list[Tensor | None]:
        """What the seam returns for the arguments `given`, in the order of `RESULTS`."""
        hidden = given["hidden"]
        target = given["targets"]
        weight, bias = unpadded_head(given["weight"], given["bias"], given.get("vocab_size"))
        if shifted is not None and shifted.numel() == len(target):  # TRL scores all, and masks afterwards
            target = target.masked_fill(shifted.reshape(-1).to(target.device) == -100, -100)
        if not is_autocasting(hidden):
            weight = weight.to(hidden.dtype)
            bias = None if bias is None else bias.to(hidden.dtype)
        temperature = given["temperature"]
        softcap = given["final_logit_softcapping"]
        if softcap:
            softcap = softcap / temperature
        logit_options = {"logit_scale": given["logit_scale"] / temperature, "softcap": softcap}

        results: dict[str, Tensor] = {}
        score_ids = given.get("score_ids")
        summed = self.summed and score_ids is None
        if summed or set(given["outputs"]) - {"log_probs"}:
            stats = token_values(hidden, weight, bias, target, logit_options, options, summed)
            results["log_probs"] = stats.logprob
            results["entropy"] = stats.entropy
            results["is_top1"] = stats.argmax == target
            results["mean_logits"] = stats.mean_logit.detach()
        elif score_ids is None:
            results["log_probs"] = token_logprobs(hidden, weight, bias, target, logit_options, options)
        if score_ids is not None:  # one op for both, so that one backward pass serves both
            scores = scored_logprobs(hidden, weight, bias, target, score_ids, logit_options, options)
            results["log_probs"] = scores[:, 0]
            results["score_log_probs"] = scores[:, 1:]
        names = RESULTS if "score_ids" in given else RESULTS[:-1]
        wanted = (*given["outputs"], "log_probs", "score_log_probs")
        return [results.get(name) if name in wanted else None for name in names]


def falling_back(reason: Decline) -> Decline:
    return Decline(f"{reason}, so TRL's own head runs")


def _refusal(given: Keywords) -> Decline | None:
    unserved = sorted(set(given["outputs"]) - SERVED)
    if unserved:
        return Decline(f"the trainer asks for {' and '.join(unserved)}")
    if given.get("support_ids") is not None:
        return Decline("the trainer passes support_ids")
    if not is_plain(given["weight"]) or hasattr(given["weight"], "ds_id"):
        return Decline("the head's weight is quantised, or sharded by DeepSpeed")
    return None

"""The suite `trl`: the head that `patch_trainer` gives TRL's trainers, beside TRL's own."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from gradbook.bench import head, peers
from gradbook.bench.comparison import Candidate, Case, Comparison, Floor
from gradbook.bench.job import Settings
from gradbook.measure import eager

_LOGGED = ("log_probs", "entropy", "is_top1")


def _ours(hidden: Tensor, weight: Tensor, target: Tensor, summed: bool, outputs: tuple[str, ...]) -> Tensor:
    values = peers.load("gradbook.hf.trainers.token_values")
    if outputs == ("log_probs",):
        return values.token_logprobs(hidden, weight, None, target, {}, {})
    return values.token_values(hidden, weight, None, target, {}, {}, summed).logprob


def _case(name: str, weight: str, upstream: tuple[str, ...], outputs: tuple[str, ...]) -> Case:
    summed = upstream == ("d_loss",)

    def reduced(logprobs: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return (lambda *inputs: -logprobs(*inputs).mean()) if summed else logprobs

    candidates = (
        Candidate("gradbook", reduced(partial(_ours, summed=summed, outputs=outputs))),
        Candidate("trl", reduced(partial(peers.trl_logprobs, outputs=outputs))),
    )
    floor = Floor(head.three_matmuls if upstream else head.one_matmul)
    return Case(
        name, ("hidden", weight, "target"), upstream, reduced(eager.linear_logprobs), candidates, floor
    )


def trl(settings: Settings) -> Iterator[Comparison]:
    """SFT's loss, with a trained and a frozen head; a policy's log-probabilities; and a reference model's."""
    cases = (
        _case("sft", "weight", ("d_loss",), _LOGGED),
        _case("sft_frozen_weight", "frozen_weight", ("d_loss",), _LOGGED),
        _case("policy", "weight", ("d_logprobs",), (*_LOGGED, "mean_logits")),
        _case("reference", "weight", (), ("log_probs",)),
    )
    for shape in (head.TINY,) if settings.tiny else head.MAIN_SHAPES[:2]:
        inputs = partial(head.make_inputs, shape, settings.device)
        yield Comparison("trl", str(shape), inputs, cases, settings, 2 / 3)

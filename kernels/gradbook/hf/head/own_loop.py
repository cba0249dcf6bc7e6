"""`model_head`: a model's probed head, for a training loop that builds its own loss."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

import gradbook as gb
from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.core.facts import Path, follow
from gradbook.hf.core.subclass import override_of
from gradbook.hf.head.probe import find_head, path_of, probe_head
from gradbook.hf.head.weight import call_with_forward, head_obstacle, operands
from gradbook.ops.head.low_rank import joined


class ModelHead:
    """A model's head, without its logits. [`model_head`][gradbook.hf.model_head] makes one.

    Each method takes the body's `last_hidden_state`, and a target for each position: nothing is shifted.
    It reads the head's weight as it is at that moment, and passes other keywords on to the op.

    Attributes:
        logit_scale: What the model multiplies its logits by.
        softcap: The cap that it then applies, or None.
    """

    def __init__(
        self, model: nn.Module, path: Path, logit_scale: float, softcap: float | None = None
    ) -> None:
        self._model = model
        self._path = path
        self.logit_scale = logit_scale
        self.softcap = softcap

    def loss(self, hidden: Tensor, target: Tensor, **keywords: Any) -> Any:
        """[`linear_cross_entropy`][gradbook.linear_cross_entropy] on this head."""
        return self._run(gb.linear_cross_entropy, hidden, target, keywords)

    def logprobs(self, hidden: Tensor, target: Tensor, **keywords: Any) -> Tensor:
        """[`linear_logprobs`][gradbook.linear_logprobs] on this head."""
        return self._run(gb.linear_logprobs, hidden, target, keywords)

    def token_stats(self, hidden: Tensor, target: Tensor, **keywords: Any) -> gb.TokenStats:
        """[`linear_token_stats`][gradbook.linear_token_stats] on this head."""
        return self._run(gb.linear_token_stats, hidden, target, keywords)

    def _run(self, op: Callable[..., Any], hidden: Tensor, target: Tensor, keywords: dict[str, Any]) -> Any:
        head = follow(self._model, self._path)
        reason = head_obstacle(head, self._path[-1])
        if reason is not None:
            raise ValueError(f"model_head: {reason}")
        override = override_of(self._model)
        if override is not None:
            override.count(self._model)
        logits = {"logit_scale": self.logit_scale, "softcap": self.softcap}

        def forward(x: Tensor) -> Any:
            found = operands(head, x)
            if found is None:
                raise TypeError(
                    f"model_head: {self._path[-1]} is sharded, or its adapters are merged and disabled"
                )
            weight, bias, term = found
            if op is gb.linear_cross_entropy:
                return op(x, weight, target, bias=bias, low_rank=term, **logits, **keywords)
            if term is not None:
                x, weight = joined(x, weight, term)
            return op(x, weight, target, bias=bias, **logits, **keywords)

        return call_with_forward(head, forward, hidden)


def model_head(model: nn.Module) -> ModelHead:
    """The head of a causal LM, with the scale and cap that a probe finds in the model's own code.

    Args:
        model: A Hugging Face model, patched or not, or a module that holds one, such as a PEFT wrapper.

    Raises:
        ValueError: if the model's logits are anything but a linear layer on its last hidden state, with at
            most a scale and a cap. The message says what else was found.

    Examples:
        >>> import gradbook.hf
        >>> def sequence_logprobs(model, ids):
        ...     hidden = model.get_decoder()(input_ids=ids).last_hidden_state
        ...     return gradbook.hf.model_head(model).logprobs(hidden[:, :-1], ids[:, 1:]).sum(-1)
    """
    owner = next((module for module in model.modules() if find_head(module) is not None), None)
    if owner is None:
        raise ValueError(f"model_head: {type(model).__name__} has no output embeddings")
    path = path_of(find_head(owner), owner)
    try:
        obstacle = head_obstacle(follow(owner, path), path[-1])
        if obstacle is not None:
            raise obstacle
        with probe.isolated():
            probed = probe_head(owner, path)
        if not probed.takes_last_hidden_state:
            raise Decline("the model changes its last hidden state on the way to the head")
    except Decline as reason:
        raise ValueError(f"model_head: {reason}") from None
    return ModelHead(owner, path, **probed.transform.options())

"""Runs TRL's head and ours on a tiny model, to show that this TRL has the seam that `trl_head` expects."""

import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from gradbook.hf import probe, trl_head
from gradbook.hf.override import Unfusable


def trl_obstacle(device: torch.device) -> str | None:
    """Why TRL's head must stay, if it must. TRL's code depends on the device, so the probe runs there."""
    return obstacle_to(lambda: _check_head(device))


def obstacle_to(check: Callable[[], None]) -> str | None:
    """Why `check`, a probe of one of TRL's seams, fails, if it does."""
    version = getattr(sys.modules.get("trl"), "__version__", "?")
    try:
        if not version.startswith("1."):
            raise Unfusable("this major version is unknown")
        with probe.isolated():
            check()
    except Unfusable as reason:
        return f"TRL {version} keeps its own head: {reason}"
    except Exception as error:  # private code may fail in any way
        return f"TRL {version} keeps its own head: it could not be probed ({probe.summary(error)})"
    return None


def _check_head(device: torch.device) -> None:
    if (function := trl_head.trl_function()) is None:
        raise Unfusable(f"it has no {trl_head.NAME}")
    names = tuple(inspect.signature(function.forward).parameters)[1:]
    if "outputs" not in names or names != trl_head.ARGUMENTS[: len(names)]:
        raise Unfusable(f"its head takes unknown arguments ({', '.join(names)})")
    _compare(device, scores=False)
    if "score_ids" in names:
        _compare(device, scores=True)


def _compare(device: torch.device, scores: bool) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = LlamaConfig(**sizes, num_hidden_layers=1, logit_scale=1.5, final_logit_softcapping=4.0)
    model = LlamaForCausalLM(config)
    model.lm_head = torch.nn.Linear(16, 32)
    model.to(device, torch.float32)
    sys.modules[trl_head.MODULE].add_fused_lm_head(model, temperature=0.7, outputs=tuple(trl_head.SERVED))
    ids, upstream = torch.randint(32, (2, 6)).to(device), torch.randn(2, 2, 5).to(device)
    labels = model(input_ids=ids).logits.argmax(-1).roll(1, 1)  # so that some are the likeliest class
    labels[0, :3], labels[1, 2:] = -100, ids[1, 2:]
    keywords = {"input_ids": ids, "labels": labels, "fused_lm_head": True}
    if scores:
        keywords["score_ids"] = torch.randint(-1, 5, (2, 6, 3)).to(device)  # with padding and repeats

    def results(output: Any) -> list[torch.Tensor]:
        loss = (torch.stack([output.log_probs, output.entropy]) * upstream).sum()
        loss = loss + output.score_log_probs.square().sum() / 10 if scores else loss
        gradients = torch.autograd.grad(loss, [model.model.norm.weight, *model.lm_head.parameters()])
        names = [*sorted(trl_head.SERVED), *["score_log_probs"] * scores]
        return [*(output[name].float() for name in names), *gradients]

    calls: list[Any] = []
    override = SimpleNamespace(options={}, count=calls.append, lose=lambda reason: None)
    ours = results(trl_head.Seam(False).call(override, model, model.forward.__func__, (), keywords))
    if not calls:
        raise Unfusable(f"its head does not call {trl_head.NAME} as expected")
    for x, theirs in zip(ours, results(model(**keywords)), strict=True):
        if not (x - theirs).norm() <= 5e-3 * theirs.norm():  # room for TF32
            raise Unfusable("its head computes something else than ours")

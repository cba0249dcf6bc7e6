"""Runs TRL's head and ours on a tiny model, to show that this TRL has the seam that `trl_head` expects."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.trainers import trl_head

_ROWS, _UNPADDED = 32, 24  # the tiny head's rows, and how many of them count when it is padded


def trl_obstacle(device: torch.device) -> Decline | None:
    """Why TRL's head must stay, if it must. TRL's code depends on the device, so the probe runs there."""
    return obstacle_to(lambda: _check_head(device))


def obstacle_to(check: Callable[[], None]) -> Decline | None:
    """Why `check`, a probe of one of TRL's seams, fails, if it does."""
    version = getattr(sys.modules.get("trl"), "__version__", "?")
    try:
        if not version.startswith("1."):
            raise Decline("this major version is unknown")
        with probe.isolated(), probe.declining():
            check()
    except Decline as reason:
        return Decline(f"TRL {version} keeps its own head: {reason}")
    return None


def _check_head(device: torch.device) -> None:
    if trl_head.trl_function() is None:
        raise Decline(f"it has no {trl_head.NAME}")
    signature = trl_head.seam_signature()
    trl_head.PARAMETERS.check(signature)
    _compare(device, scores=False, padded="vocab_size" in signature.parameters)
    if "score_ids" in signature.parameters:
        _compare(device, scores=True, padded=False)


def _compare(device: torch.device, scores: bool, padded: bool) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": _ROWS, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = LlamaConfig(**sizes, num_hidden_layers=1, logit_scale=1.5, final_logit_softcapping=4.0)
    if padded:
        config.unpadded_vocab_size = _UNPADDED
    model = LlamaForCausalLM(config)
    model.lm_head = torch.nn.Linear(16, _ROWS)
    model.to(device, torch.float32)
    sys.modules[trl_head.MODULE].add_fused_lm_head(model, temperature=0.7, outputs=tuple(trl_head.SERVED))
    ids, upstream = torch.randint(_UNPADDED, (2, 6)).to(device), torch.randn(2, 2, 5).to(device)
    logits = model(input_ids=ids).logits[..., :_UNPADDED]
    labels = logits.argmax(-1).roll(1, 1)  # so that some are the likeliest class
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

    calls: list[torch.nn.Module] = []
    refusals: list[Decline] = []
    override = SimpleNamespace(head_options={}, count=calls.append, lose=refusals.append)
    ours = results(trl_head.Seam(False).call(override, model, model.forward.__func__, (), keywords))
    if refusals:
        raise refusals[0].copy()
    if not calls:
        raise Decline(f"its head does not call {trl_head.NAME} as expected")
    for x, theirs in zip(ours, results(model(**keywords)), strict=True):
        if not (x - theirs).norm() <= 5e-3 * theirs.norm():  # room for TF32
            raise Decline("its head computes something else than ours")

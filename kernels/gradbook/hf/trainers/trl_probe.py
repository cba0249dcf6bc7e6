"""Runs TRL's heads and ours on tiny inputs, to check that this TRL has the seams that we expect."""

import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gradbook.hf.core import probe
from gradbook.hf.core.decline import Decline
from gradbook.hf.trainers import trl_distil, trl_head
from gradbook.hf.trainers.trl_switch import trl_function

_ROWS = 32  # of the tiny head
_UNPADDED = 24  # the rows that count when it is padded
_TOLERANCE = 5e-3  # room for TF32


def head_obstacle(device: torch.device) -> Decline | None:
    """Why TRL's head must stay, if it must. TRL's code depends on the device, so the probe runs there."""
    return _obstacle(_check_head, device)


def distillation_obstacle(device: torch.device) -> Decline | None:
    """The same, for the head of the distillation trainer."""
    return _obstacle(_check_distillation, device)


def _obstacle(check: Callable[[torch.device], None], device: torch.device) -> Decline | None:
    version = getattr(sys.modules.get("trl"), "__version__", "?")
    try:
        if not version.startswith("1."):
            raise Decline("this major version is unknown")
        with probe.isolated(), probe.declining():
            check(device)
    except Decline as reason:
        return Decline(f"TRL {version} keeps its own head: {reason}")
    return None


def _check_head(device: torch.device) -> None:
    if trl_function(trl_head.MODULE, trl_head.NAME) is None:
        raise Decline(f"it has no {trl_head.NAME}")
    signature = trl_head.seam_signature()
    trl_head.PARAMETERS.check(signature)
    _compare_heads(device, scores=False, padded="vocab_size" in signature.parameters)
    if "score_ids" in signature.parameters:
        _compare_heads(device, scores=True, padded=False)


def _compare_heads(device: torch.device, scores: bool, padded: bool) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": _ROWS, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = LlamaConfig(**sizes, num_hidden_layers=1, logit_scale=1.5, final_logit_softcapping=4.0)
    if padded:
        config.unpadded_vocab_size = _UNPADDED
    model = LlamaForCausalLM(config)
    model.lm_head = nn.Linear(16, _ROWS)
    model.to(device, torch.float32)
    sys.modules[trl_head.MODULE].add_fused_lm_head(model, temperature=0.7, outputs=tuple(trl_head.SERVED))
    ids = torch.randint(_UNPADDED, (2, 6)).to(device)
    upstream = torch.randn(2, 2, 5).to(device)
    logits = model(input_ids=ids).logits[..., :_UNPADDED]
    labels = logits.argmax(-1).roll(1, 1)  # so that some are the likeliest class
    labels[0, :3] = -100
    labels[1, 2:] = ids[1, 2:]
    keywords = {"input_ids": ids, "labels": labels, "fused_lm_head": True}
    if scores:
        keywords["score_ids"] = torch.randint(-1, 5, (2, 6, 3)).to(device)  # with padding and repeats

    def results(output: Any) -> list[Tensor]:
        loss = (torch.stack([output.log_probs, output.entropy]) * upstream).sum()
        names = sorted(trl_head.SERVED)
        if scores:
            loss = loss + output.score_log_probs.square().sum() / 10
            names.append("score_log_probs")
        gradients = torch.autograd.grad(loss, [model.model.norm.weight, *model.lm_head.parameters()])
        return [*(output[name].float() for name in names), *gradients]

    calls: list[nn.Module] = []
    refusals: list[Decline] = []
    override = SimpleNamespace(head_options={}, count=calls.append, lose=refusals.append)
    seam = trl_head.Seam(summed=False)
    ours = results(seam.call(override, model, model.forward.__func__, (), keywords))
    if refusals:
        raise refusals[0].copy()
    if not calls:
        raise Decline(f"its head does not call {trl_head.NAME} as expected")
    _check_close(ours, results(model(**keywords)))


def _check_distillation(device: torch.device) -> None:
    seam = trl_function(trl_distil.MODULE, trl_distil.NAME)
    if seam is None:
        raise Decline(f"it has no {trl_distil.NAME}")
    signature = inspect.signature(seam)
    trl_distil.PARAMETERS.check(signature)
    method = getattr(sys.modules[trl_distil.MODULE].DistillationTrainer, trl_distil.METHOD)
    if trl_distil.NAME not in inspect.unwrap(method).__code__.co_names:
        raise Decline(f"its {trl_distil.METHOD} does not call {trl_distil.NAME}")

    given = {
        "completion_mask": torch.tensor([[1, 1, 0], [0, 1, 1]]).to(device),
        "temperature": 0.7,
        **_tiny_model("student", device, width=16, scale=1.5, softcap=4.0),
        **_tiny_model("teacher", device, width=32, scale=0.5, softcap=3.0),
    }
    trained = ("student_hidden_states", "student_lm_head_weight", "student_lm_head_bias")
    leaves = [given[name].requires_grad_() for name in trained]
    cases = [(0.0, None, None), (0.3, 7, _UNPADDED), (1.0, torch.tensor(3.0), None)]
    for beta, divisor, vocab_size in cases:
        given["beta"] = beta
        given["num_items_in_batch"] = divisor
        if "vocab_size" in signature.parameters:
            given["vocab_size"] = vocab_size
        ours = trl_distil.divergence_loss(given)
        theirs = seam(**given)
        our_gradients = torch.autograd.grad(ours[0], leaves)
        their_gradients = torch.autograd.grad(theirs[0], leaves)
        _check_close([*ours, *our_gradients], [*theirs, *their_gradients])


def _tiny_model(role: str, device: torch.device, width: int, scale: float, softcap: float) -> dict[str, Any]:
    """The distillation seam's arguments for the student or the teacher."""

    def sample(*shape: int) -> Tensor:
        return (torch.randn(shape) / 2).to(device)

    return {
        f"{role}_hidden_states": sample(2, 3, width),
        f"{role}_lm_head_weight": sample(_ROWS, width),
        f"{role}_lm_head_bias": sample(_ROWS),
        f"{role}_logit_scale": scale,
        f"{role}_final_logit_softcapping": softcap,
    }


def _check_close(ours: list[Tensor], theirs: list[Tensor]) -> None:
    for x, expected in zip(ours, theirs, strict=True):
        if not (x - expected).float().norm() <= _TOLERANCE * expected.float().norm():  # a NaN fails too
            raise Decline("its head computes something else than ours")

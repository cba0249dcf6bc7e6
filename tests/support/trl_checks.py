"""Trains two of TRL's trainers, and compares what they log and learn."""

import copy

import pytest
import torch

from tiny_models import error


def text(i, length):
    return "".join(f" w{3 + (7 * i + j * j) % 90}" for j in range(length))


def train(trainer):
    """All that it logged, apart from times; and how far each weight moved."""
    start = copy.deepcopy(trainer.model.state_dict())
    torch.manual_seed(0)
    trainer.train()
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    logged = {
        (i, name): value
        for i, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if not any(word in name for word in ("time", "second"))
    }
    return logged, {name: x - start[name] for name, x in trainer.model.state_dict().items()}


def assert_trains_alike(trainer, stock, bf16=False):
    (logged, updates), (expected, expected_updates) = train(trainer), train(stock)
    if bf16:  # this counts the signs of margins near 0, which any rounding flips; the margins are compared
        for entries in logged, expected:
            for key in [(i, name) for i, name in entries if i > 0 and name.endswith("rewards/accuracies")]:
                del entries[key]
    assert logged == pytest.approx(
        expected, rel=3e-2 if bf16 else 1e-4, abs=3e-2 if bf16 else 2e-5, nan_ok=True
    )
    assert any(x.any() for x in expected_updates.values())
    assert error(updates, expected_updates) < (5e-2 if bf16 else 2e-4)


def head_findings(patch):
    return [finding for finding in patch.findings if finding.kind == "head"]

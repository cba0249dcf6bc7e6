"""The suites `optimizer` and `quality`, on tiny shapes."""

from dataclasses import replace

import pytest
import torch

from gradbook.bench import optimizer, quality, recipes
from gradbook.bench.job import Settings

TINY = Settings(device="cpu", tiny=True, rounds=2)


def measured(suite, **filters):
    return [row for job in suite(replace(TINY, **filters)) for row in job.measure({})]


@pytest.mark.parametrize("rank", [0, 16])
def test_the_shapes_are_those_of_the_model(rank):
    pytest.importorskip("peft")
    recipe = recipes.Recipe(recipes.SMALL, 1, rank=rank, full=not rank).shrunk()
    trained = [p.shape for p in recipes.build(recipe, "eager", "cpu").parameters() if p.requires_grad]
    assert sorted(optimizer.shapes_of(recipe)) == sorted(map(tuple, trained))


def test_a_step_has_its_bytes_and_a_wrong_one_gets_no_time(monkeypatch):
    monkeypatch.setitem(
        optimizer.OPTIMIZERS, "torchao", lambda weights, lr: torch.optim.AdamW(weights, lr / 2)
    )
    *right, wrong = measured(
        optimizer.optimizer,
        cases=("step",),
        candidates=("gradbook", "gradbook_8bit", "torch_float32", "torchao"),
    )
    assert [row["bytes"] for row in right] == pytest.approx([9, 7.1, 16], abs=0.02)
    assert wrong.ms is None and "wrong result" in wrong.failure


def test_a_whole_step_runs_our_optimizer_and_is_checked_against_mixed_precision(monkeypatch):
    pytest.importorskip("transformers")
    made, make = [], optimizer.OPTIMIZERS["gradbook_8bit"]
    monkeypatch.setitem(optimizer.OPTIMIZERS, "gradbook_8bit", lambda *x: made.append(make(*x)) or made[0])
    _, ours = optimizer.checked(measured(optimizer.optimizer, cases=("full-8bit",)))
    assert ours["error"] < 0.1 and {int(state["step"]) for state in made[0].state.values()} == {12}


def test_each_gain_is_a_share_of_float32s():
    pytest.importorskip("transformers")
    rows = measured(quality.quality, cases=("1e-5-seed0",), candidates=("gradbook", "torch_bf16"))
    full, ours, plain = quality.with_shares(rows)
    assert (full["share"], ours["share"]) == (1, ours["gain"] / full["gain"])
    assert plain["moved"] < 0.8 * ours["moved"] and ours["moved"] == pytest.approx(full["moved"], rel=0.02)

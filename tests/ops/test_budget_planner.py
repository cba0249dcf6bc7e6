"""The planner of `activation_bytes`, and the total that the site's calculator shows."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradbook.measure.results import recorded
from gradbook_reference import budget, step_memory
from gradbook_reference.budget import LAYER, LEVELS, Cost, Decoder

THREE = st.lists(st.integers(0, 50), min_size=3, max_size=3).map(sorted)
SMALL = Decoder(16, 2048, 8192, head_dim=64, tied=True)


@given(THREE, THREE, st.integers(1, 5), st.integers(0, 250))
def test_for_like_layers_no_choice_repeats_less(kept, work, n, limit):
    def total(figures, levels):
        return sum(figures[level] for level in levels)

    kept, choices = kept[::-1], itertools.product(LEVELS, repeat=n)
    fitting = [total(work, levels) for levels in choices if total(kept, levels) <= limit]
    levels = budget.plan([Cost(tuple(kept), tuple(work))] * n, limit)
    if fitting:
        assert total(kept, levels) <= limit and total(work, levels) == min(fitting)
    else:
        assert levels == [LAYER] * n


@pytest.mark.parametrize("model", [SMALL, Decoder()])
def test_four_fifths_of_any_budget_are_used(model):
    cost = budget.layer_cost(model, 16384, 2048)
    least, most, ends = *(model.layers * cost.kept[level] for level in (2, 0)), cost.kept[LAYER]
    for limit in range(least, most, (most - least) // 300):
        kept = sum(cost.kept[level] for level in budget.plan([cost] * model.layers, limit))
        assert 0.8 * (limit + ends) <= kept + ends <= limit + ends


@pytest.mark.parametrize(
    ("case", "run"),
    [
        ("full", (SMALL, "bf16", 16384, 2048, 80 * 2**30)),
        ("lora-8b", (Decoder(), "lora", 4096, 2048, 80 * 2**30)),
        ("longest-8b", (Decoder(), "qlora", 65536, 65536, 15 * 2**30, True)),
    ],
)
def test_the_total_is_a_close_upper_bound_on_the_recorded_peak(case, run):
    peak = recorded().one(suite="memory", case=case, candidate="gradbook")["peak_gib"] * 2**30
    assert peak <= step_memory.step(*run).total <= 1.15 * peak

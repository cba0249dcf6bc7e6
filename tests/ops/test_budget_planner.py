"""The planner of `activation_bytes`."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradbook_reference import budget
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

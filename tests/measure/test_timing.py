from collections import Counter
from itertools import pairwise

from gradbook.measure import timing


def test_each_key_gets_its_rounds_and_its_predecessor_varies():
    order = list(timing.interleave({"a": 1, "b": 1, "c": 1, "slow": 8, "slowest": 100}, 24))
    assert Counter(order) == {"a": 24, "b": 24, "c": 24, "slow": 3, "slowest": 1}
    assert {before for before, key in pairwise(order) if key == "a"} >= {"b", "c"}


def test_a_summary_is_the_median_and_the_quartiles():
    assert timing.summarise([100, 1, 2, 3, 4]) == (3, 2 / 3, 5)
    assert timing.summarise([7]) == (7, 0, 1)

import pytest
import torch

from gradbook.measure import accuracy
from gradbook.measure.accuracy import LIMITS, Errors


def test_only_the_general_path_may_be_as_wrong_as_eager():
    twice = {"dX": Errors(*(2 * limit for limit in LIMITS))}
    assert accuracy.share_of_limit(twice, twice, "fast") == 2
    assert accuracy.share_of_limit(twice, twice, "general") == pytest.approx(1 / 1.25)
    assert accuracy.share_of_limit({"dX": Errors(0, torch.nan, 0)}, twice, "general") == torch.inf

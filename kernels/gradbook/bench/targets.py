"""Judges results against the project's targets, which are in a checkout's `results/targets.py`."""

import operator
import runpy
from typing import NamedTuple

from gradbook.measure.results import CHECKOUT, Results

_RELATIONS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge, ">": operator.gt}


class Verdict(NamedTuple):
    """One target at one shape. `value` is None if the results lack a row that it needs."""

    suite: str
    what: str
    where: str
    value: float | None
    relation: str
    limit: float
    stretch: bool = False  # an extra aim, which is not counted as met or missed

    @property
    def met(self) -> bool | None:
        return None if self.value is None else _RELATIONS[self.relation](self.value, self.limit)

    def cells(self, missed: str) -> list[str]:
        """For a table: the target, the shape, the measurement, the goal and the outcome."""
        value = "" if self.value is None else f"{self.value:.{3 if self.value < 10 else 0}f}"
        outcome = {None: "not measured", True: "met", False: "not yet" if self.stretch else missed}[self.met]
        what = self.what + " (stretch)" * self.stretch
        return [what, self.where, value, f"{self.relation} {self.limit:g}", outcome]


def verdicts(results: Results) -> list[Verdict]:
    """Every target of the suites in `results`, beside what was measured. An installed wheel has none."""
    if CHECKOUT is None or not (file := CHECKOUT / "results/targets.py").is_file():
        return []
    return runpy.run_path(str(file))["verdicts"](results)

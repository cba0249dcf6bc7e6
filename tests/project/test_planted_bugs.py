"""The tests can fail: each planted bug fails a check that the real code passes."""

import random
import re

import pytest

import in_a_copy
from gradbook.backends import HAS_TRITON
from in_a_copy import ROOT
from planted_bugs import BUGS, FUSED, Bug

# A sample is planted on every run, and the others with `-m slow`. Some contract tests reserve gigabytes.
QUICK = sorted(bug for bug in BUGS if not bug.test.startswith("contract/"))
SAMPLE = random.Random(0).sample(QUICK, 2)


def name_of(bug):
    return re.sub(r"\W+", "_", bug.name)


needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


def with_the_bug(bug):
    source = (ROOT / bug.file).read_text(encoding="utf-8")
    count = source.count(bug.right)
    assert count == 1, f"{bug.file} has {bug.right!r} {count} times, not once: update planted_bugs.py"
    return source.replace(bug.right, bug.wrong)


def plant(bug, folder):
    (in_a_copy.copy_to(folder) / bug.file).write_text(with_the_bug(bug), encoding="utf-8")
    return in_a_copy.run(folder, [bug.test])


@pytest.mark.parametrize("bug", BUGS, ids=name_of)
def test_it_still_fits_the_source(bug):
    compile(with_the_bug(bug), bug.file, "exec")
    file, name = bug.test.split("[")[0].split("::")
    assert f"def {name}(" in (ROOT / "tests" / file).read_text(encoding="utf-8")


@needs_triton
@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=() if bug in SAMPLE else pytest.mark.slow) for bug in BUGS], ids=name_of
)
def test_it_is_caught(bug, tmp_path):
    outcome = plant(bug, tmp_path / "wrong")
    assert not outcome.broken
    assert outcome.failed, f"the bug survived {len(outcome.passed)} runs of {bug.test}"
    same_test = [test.removeprefix("tests/") for test in outcome.failed]
    control = in_a_copy.run(in_a_copy.copy_to(tmp_path / "right"), same_test)
    assert control.passed == outcome.failed, "that test fails without the bug too"


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(("wrong", "breaks"), [("import triton  #", False), ("import tritton  #", True)])
def test_neither_a_harmless_edit_nor_an_import_error_counts_as_caught(wrong, breaks, tmp_path):
    test = "ops/test_glu.py::test_situ_saturates"
    outcome = plant(Bug("", FUSED + "elementary.py", "import triton\n", wrong + "\n", test), tmp_path)
    assert not outcome.failed
    assert bool(outcome.broken) == breaks

"""Likely wrong answers to the lessons' exercises, each made by editing the solution, and the hint it gets."""

import json
import linecache
import re
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("no_gpu")

LESSONS = Path(__file__).parents[2] / "lessons"


def fault(lesson, check, right, wrong):
    """What `check` says of the lesson's solution, with `wrong` in place of `right`."""
    (path,) = LESSONS.glob(f"*_{lesson}.ipynb")
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    sources = ["".join(cell["source"]) for cell in cells]
    (at,) = [i for i, source in enumerate(sources) if f"{check}.accepts(" in source]
    assert right in sources[at]
    edited = re.sub(rf"(?s){check}\.accepts(\(.*?\)\n).*", rf"said = {check}.fault\1", sources[at])
    definitions = [
        source for source in sources[1 : at - 2] if re.search(r"(?m)^def (definition|mean_abs)", source)
    ]
    names = {"__name__": "lesson"}
    for i, source in enumerate(
        [sources[0], *definitions, *sources[at - 2 : at], edited.replace(right, wrong)]
    ):
        file = f"<{lesson} {wrong} {i}>"  # Triton reads a kernel's source
        linecache.cache[file] = len(source), None, f"{source}\n".splitlines(keepends=True), file
        exec(compile(source, file, "exec"), names)
    return names["said"] or "accepted"


@pytest.mark.parametrize(
    ("lesson", "check", "right", "wrong", "hint"),
    [
        ("swiglu", "check_kernel", "s + 1.702 * a", "s + a", "brings out the 1.702"),
        ("swiglu", "check_kernel", "(u + 1)", "u", "u + 1, not u"),
        ("swiglu", "check_kernel", "tl.sigmoid", "torch.sigmoid", "not a PyTorch tensor"),
        ("rms_norm", "check_kernel", "tl.where(x < 0, -1.0, 1.0)", "r * x", "RMSNorm's dx"),
        ("rms_norm", "check_kernel", "dw + dy * r * x", "dw + dy * x", "r x, not x"),
        ("online_logsumexp", "check_average", "weighted / total", "weighted", "Divide it by S"),
        ("online_logsumexp", "check_average", "fused.finite(new_top)", "new_top", "all −∞"),
        ("precomputed_gradients", "check_spread", "range(0, width,", "range(0, BLOCK,", "Loop along"),
        ("precomputed_gradients", "check_spread", "OUT + row", "OUT + i", "POSITIONS[i]"),
        ("softmax_in_the_product", "check_epilogue", "col != tl.load(TARGET + row)", "col >= 0", "must be 0"),
        ("logprobs", "check_entropy", "tl.exp(drop) * (K + MOVE * drop * S)", "K", "old maximum"),
        ("train_a_model", "check_share", "* ranks / total_count", "/ count", "mean of means"),
        ("capstone", "check_forward", " + eps)", ")", "Add `eps`"),
        ("capstone", "check_forward", "c * c, 0) / width", "x * x, 0) / width - mean * mean", "centre first"),
        ("capstone", "check_forward", "RSTD + row, rstd", "RSTD + row, 1 / rstd", "reciprocal"),
        ("capstone", "check_forward", "* w + b", "* w", "Add the bias"),
        ("capstone", "check_forward", "c * c", "c**2", "`v * v`"),
    ],
)
def test_a_likely_mistake_is_named(lesson, check, right, wrong, hint):
    assert hint in fault(lesson, check, right, wrong)

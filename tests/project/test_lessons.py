"""The conventions of docs/writing-lessons.md. nbval shows that the stored outputs, read here, are true."""

import html
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from gradbook.measure.results import recorded

LESSONS = sorted((Path(__file__).parents[2] / "lessons").glob("*.ipynb"))
FOLDED = {"folded", "checker", "solution"}
TITLES = {"checker": "# The checker", "solution": "# Solution"}
NO_HINT = re.compile(
    r"is wrong in|times what it|zero everywhere|or infinite in|wrong sign|is too (high|low)"
    r"|should be [-\d.e]+\.<"
)
EQUATION = re.compile(r"(?:<!-- eq: ([^>]*?) -->\n\n)?^\$\$\n(.*?)\n\$\$$", re.MULTILINE | re.DOTALL)

WITHOUT_TRITON = """
import json, sys
sys.modules["triton"] = None
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for source in json.load(sys.stdin):
    shell.run_cell(source).raise_error()
"""

each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


class Cell(NamedTuple):
    source: str
    metadata: dict
    outputs: list
    count: int | None

    @property
    def tags(self):
        return set(self.metadata.get("tags", []))

    def shown(self, mime="text/plain"):
        return "\n".join("".join(output.get("data", {}).get(mime, "")) for output in self.outputs)


def cells(path, kind):
    return [
        Cell("".join(cell["source"]), cell["metadata"], cell.get("outputs", []), cell.get("execution_count"))
        for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]
        if cell["cell_type"] == kind
    ]


def prose(path):
    return "\n\n".join(cell.source for cell in cells(path, "markdown")) + "\n\n"


@each_lesson
def test_it_is_stored_as_make_lessons_leaves_it(path):
    code = cells(path, "code")
    assert [cell.count for cell in code] == list(range(1, len(code) + 1)), "run `make lessons`"
    text = path.read_text(encoding="utf-8")
    assert set(json.loads(text)["metadata"]) == {"kernelspec"}, "run `make lessons`"
    assert not re.search(r"site-packages|/(home|Users|tmp|work)/", text), "it holds a machine's path"
    for cell in code:
        assert cell.tags <= FOLDED | {"exercise", "break-it"}
        assert bool(cell.tags & FOLDED) == cell.metadata.get("jupyter", {}).get("source_hidden", False)
        for output in cell.outputs:
            assert output["output_type"] != "error" and output.get("name") != "stderr", cell.source
            assert "image/png" not in output.get("data", {}), "draw with lab.figure"


@each_lesson
def test_title_links_and_pictures(path):
    text = prose(path)
    assert text.startswith(f"# {path.name[:2]} · ")
    for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+\.(?:ipynb|md))", text):
        assert (path.parent / target).exists(), f"dead link: {target}"
    assert any(cell.shown("image/svg+xml") for cell in cells(path, "code"))


@each_lesson
def test_no_part_of_a_picture_is_called_dark(path):
    """It is bright on a dark page."""
    assert not any(
        re.search(r"(?i)\bdark", cell.source) for kind in ("markdown", "code") for cell in cells(path, kind)
    )


@each_lesson
def test_equations_are_set_apart_and_numbered_in_order(path):
    text = prose(path)
    equations = list(EQUATION.finditer(text))
    assert 2 * len(equations) == text.count("$$"), "`$$` goes on a line of its own, not indented"
    for match in equations:
        assert text[: match.start()].endswith("\n\n") and text[match.end() :].startswith("\n\n"), match[0]
        assert "\n\n" not in match[2], match[0]
    numbers = [int(number) for number in re.findall(r"\\tag\{(\d+)\}", text)]
    assert numbers == list(range(1, text.count(r"\tag") + 1))


@each_lesson
def test_every_tag_that_an_equation_names_is_in_a_pane(path):
    text = prose(path)
    named = [match for match in EQUATION.finditer(text) if match[1]]
    assert len(named) == text.count("<!-- eq"), "the comment, a blank line, then the equation"
    panes = "".join(cell.shown("text/html") for cell in cells(path, "code"))
    lit = set(" ".join(re.findall(r'data-eq="([^"]*)"', panes)).split())
    for match in named:
        assert r"\tag" in match[2], f"an equation that names source lines needs a number: {match[0]}"
        assert set(match[1].split(", ")) <= lit, f"the panes have {sorted(lit)}"


def lit_lines(lesson, number):
    (path,) = [path for path in LESSONS if path.stem.endswith(lesson)]
    (names,) = [match[1] for match in EQUATION.finditer(prose(path)) if rf"\tag{{{number}}}" in match[2]]
    panes = "".join(cell.shown("text/html") for cell in cells(path, "code"))
    lines = re.findall(r'class="gb-line"[^>]* data-eq="([^"]*)">(.*)', panes)
    lit = [line for tags, line in lines if set(tags.split()) & set((names or "").split(", "))]
    return html.unescape(re.sub(r"<[^>]+>", "", "\n".join(lit)))


@pytest.mark.parametrize(
    ("lesson", "number", "lit", "dark"),
    [
        ("rope", 7, "-sin2, -sin1", "pairs("),
        ("rope", 8, "x1 * cos1", "pairs("),
        ("cross_entropy", 2, "loss.sum() / self.divisor", "upstream"),
        ("cross_entropy", 4, "du = terms.softmax", "share"),
        ("cross_entropy", 8, "share * stats.other_sum", "du ="),
        ("precomputed_gradients", 3, "db += G.sum(0)", "log_softmax"),
        ("precomputed_gradients", 6, "dx[rows]", "cols"),
        ("precomputed_gradients", 9, "dw[cols]", "rows"),
        ("loss_family", 14, "d.peak", "d.max_logit"),
        ("logprobs", 1, "self.gap - self.log_sum", "chain("),
        ("logprobs", 10, "other_sum * drop", "_replace(moment"),
        ("experts", 7, "product(m, down.weight", "Extras("),
        ("attention_backward", 2, "dp = products(", "dz = p * (dp"),
        ("attention_backward", 3, "dz = p * (dp", "dp = products("),
        ("chunks", 6, "to_end = ", "overlap = "),
        ("convolution_and_gate", 4, "later(dz", "rstd"),
        ("convolution_and_gate", 5, "dtaps = ", "x_met"),
    ],
)
def test_an_equation_lights_its_own_lines_and_not_their_neighbours(lesson, number, lit, dark):
    lines = lit_lines(lesson, number)
    assert lit in lines and dark not in lines


def test_rms_norm_takes_the_host_longer_than_the_gpu_as_the_lessons_say():
    ours = recorded().select(suite="layers", candidate="gradbook")
    (host,), (gpu,) = ours.select(case="tiny_rms_norm"), ours.select(case="rms_norm", shape="16384x4096")
    assert host.ms > gpu.ms


def ladder(case):
    """The recorded shares of the copy rate, in the order of the candidates."""
    return [row.share_of_floor for row in recorded().select(suite="ladder", case=case)]


def test_the_recorded_copies_are_as_lesson_03_says():
    for stride in (1, 2, 4, 8):
        assert ladder(f"stride_{stride}") == [pytest.approx(2 / (stride + 1), abs=0.04)]
    one, two, four, *more = ladder("programs_per_sm")
    assert 0.45 < one < 0.6 < two < 0.9 < four and max(more) - four < 0.05


def test_the_recorded_ladder_is_as_lesson_08_says():
    eager, first, atomic, loop, two, pipelined, warps, own_sum, shipped = ladder("rungs")
    assert 5 * eager < first < 5 / 9 < atomic < loop < 0.8 < two < pipelined < own_sum < shipped < 2 * first
    assert two - loop > 2 * (pipelined - two) and abs(warps - pipelined) < 0.01 and shipped - own_sum < 0.02
    one, spilling, *plateau, most = ladder("warps")
    assert max(plateau) - min(plateau) < 0.02 and max(spilling, most) < 0.85 * min(plateau)
    assert one == pytest.approx(eager, rel=0.2)


@each_lesson
def test_a_folded_answer_shows_only_a_title(path):
    for cell in cells(path, "code"):
        for tag in cell.tags & TITLES.keys():
            assert cell.source.startswith(f"{TITLES[tag]}\n"), "JupyterLab shows a folded cell's first line"
        if "solution" in cell.tags:
            # Running a cell unfolds its outputs, and a folded output's title is its first line of raw HTML.
            assert cell.metadata.keys() == {"jupyter", "tags"} and len(cell.metadata["jupyter"]) == 1
            for output in cell.outputs:
                shown = "".join(output.get("data", {}).get("text/html", ""))
                assert shown.startswith("<details>"), "a solution shows only verdicts, which fold themselves"


@each_lesson
def test_each_wrong_answer_gets_a_hint(path):
    for cell in cells(path, "code"):
        for said in re.findall(r"The checker says: (.*)", cell.shown("text/html")):
            assert not NO_HINT.search(said), f"give the checker `mistakes`: {said}"


@each_lesson
def test_each_broken_version_fails(path):
    code = cells(path, "code")
    assert any("break-it" in cell.tags for cell in code)
    for cell in code:
        assert ("break-it" in cell.tags) == ("✗ Broken" in cell.shown()), cell.source


@each_lesson
def test_each_checker_rejects_the_stub_and_a_wrong_answer_and_accepts_the_solution(path):
    parts = [cell for cell in cells(path, "code") if cell.tags & {"checker", "exercise", "solution"}]
    assert len(parts) >= 9, "a lesson has three exercises"
    assert [cell.tags for cell in parts] == [{"checker"}, {"exercise"}, {"solution"}] * (len(parts) // 3)
    for checker, stub, solution in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        assert "✗ Not yet" in stub.shown() and "✓ Correct" not in stub.shown(), stub.source
        assert "✓ Correct" in solution.shown() and "✗ Rejected" in solution.shown(), solution.source
        (name,) = set(re.findall(r"(\w+)\.(?:accepts|rejects)\(", solution.source))
        assert name in checker.source and f"{name}(" in stub.source


@pytest.mark.parametrize(  # every lesson also runs with Triton, so a sample will do outside the full suite
    "path",
    [pytest.param(path, marks=[pytest.mark.slow] * (i % 24 != 2)) for i, path in enumerate(LESSONS)],
    ids=lambda path: path.stem,
)
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["IPython", "matplotlib"])), reason="needs the `lessons` extra"
)
def test_it_runs_to_its_end_without_triton_outside_the_checkout(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONUTF8", "1")
    sources = [cell.source for cell in cells(path, "code")]
    command = [sys.executable, "-c", WITHOUT_TRITON]
    run = subprocess.run(
        command, input=json.dumps(sources), cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-1000:]
    if any("have_triton()" in source for source in sources):
        assert "needs Triton, which is not installed" in run.stdout

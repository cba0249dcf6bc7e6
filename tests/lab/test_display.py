import re
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

import gradbook as gb
from gradbook import lab
from gradbook.measure.results import Results, Row, Run

pytestmark = pytest.mark.usefixtures("no_gpu")

SOURCE = '''
import a_package_that_is_not_installed

@jit
def kernel(x):
    """A docstring."""

    y = x < 1  # small  (eq: first, second)
    return (
        y + 1  # (eq: third)
    )

class Op:
    def forward(self):
        return 1
'''


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "shelf").mkdir()
    (tmp_path / "shelf" / "__init__.py").write_text("raise ImportError")
    (tmp_path / "shelf" / "ops.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "shelf"


@pytest.fixture
def drawing():
    pytest.importorskip("matplotlib")


def test_each_item_of_a_long_tuple_has_its_own_tags(package):
    (package / "ops.py").write_text("def f(x):\n    return (\n        x,  # (eq: dx)\n        1,\n    )\n")
    (pane,) = ElementTree.fromstring(lab.panes("shelf.ops:f").html.partition("</style>")[2])
    assert [line.get("data-eq") for line in pane[1]] == [None, None, "dx", None, None]


def test_panes_read_without_importing_and_tag_whole_statements(package):
    shown = lab.panes("shelf.ops:kernel", "shelf.ops:Op.forward")
    assert "shelf" not in sys.modules
    left, right = ElementTree.fromstring(shown.html.partition("</style>")[2])
    assert [("".join(line.itertext()), line.get("data-eq")) for line in left[1]] == [
        ("@jit", None),
        ("def kernel(x):", None),
        ("    y = x < 1  # smallfirstsecond", "first second"),
        ("    return (", "third"),
        ("        y + 1third", "third"),
        ("    )", "third"),
    ]
    assert "".join(right[1][0].itertext()) == "def forward(self):"
    assert "A docstring" in lab.panes("shelf.ops:kernel", docstrings=True).text


@pytest.mark.parametrize("change", [("y + 1", "y + 2"), ("eq: third", "eq: fourth")])
def test_a_changed_kernel_changes_the_plain_form(package, change):
    before = lab.panes("shelf.ops:kernel").text
    (package / "ops.py").write_text(SOURCE.replace(*change))
    assert lab.panes("shelf.ops:kernel").text != before


@pytest.mark.parametrize(
    ("name", "message"),
    [("shelf.ops:kernal", "has kernel, Op"), ("shelf.ops", "module:function"), ("shelf.no:f", "'shelf.no'")],
)
def test_panes_name_what_is_missing(package, name, message):
    with pytest.raises(LookupError, match=message):
        lab.panes(name)


def test_a_table_keeps_noise_out_of_its_plain_form():
    shown = lab.table(["a", "b", "c", "d"], [["`x<y`", 1234, torch.tensor(0.12345), lab.Noisy("9 ms")]])
    assert shown.text.splitlines()[1] == "`x<y` | 1,234 | ~ | ~"
    assert all(text in shown.html for text in ["<code>x&lt;y</code>", "0.123", "9 ms"])
    with pytest.raises(ValueError, match="2 columns"):
        lab.table(["a", "b"], [[1]])


def words(output):
    return [element.text for element in ElementTree.fromstring(output.svg).findall(".//{*}text")]


def test_a_picture_is_small_repeatable_described_and_takes_the_pages_colour(drawing):
    first, second = (lab.plot_bars({"a": 2048, "b": 1024}, alt='"a" < b').svg for _ in range(2))
    assert first == second and len(first) < 8000
    assert ElementTree.fromstring(first).get("aria-label") == '"a" < b'
    assert all("currentColor" in tag and "font-family" not in tag for tag in re.findall("<text[^>]*>", first))
    assert first.count("<style") == 1 and "svg:root" in first
    with pytest.raises(ValueError, match="alt"):
        lab.plot_bars({"a": 1}, alt="")


@pytest.mark.parametrize("depth", [2, 300])
def test_pictures_of_memory_state_the_measured_sizes(drawing, depth):
    def chain(x):
        for _ in range(depth):
            x = x.sin()
        return x

    memory = {"chain": lab.measure(chain, torch.ones(256, requires_grad=True))}
    assert f"peak {lab.format_bytes(memory['chain'].peak)}" in words(lab.plot_memory(memory, alt="."))
    assert f"{depth} KiB" in words(lab.plot_saved(memory, alt="."))


def test_the_map_of_programs_numbers_each_program_in_each_tensor(drawing):
    pytest.importorskip("triton")
    with gb.backend("interpret"), lab.trace() as traffic:
        gb.swiglu(torch.ones(8, 2048), torch.ones(8, 2048))
    (kernel,) = traffic.kernels
    numbers = [int(word) for word in words(lab.plot_programs(kernel, alt=".")) if word.isdigit()]
    assert sorted(numbers) == sorted(3 * list(kernel.by_program()))
    with pytest.raises(ValueError, match="the kernel touches"):
        lab.plot_programs(kernel, alt=".", tensors=["nothing"])


def made_up(suite, case, shape):
    rows = [
        Row(suite, case, shape, name, ms, memory_mib=mib, floor_ms=1.0)
        for name, ms, mib in [("gradbook", 1.25, 0.0), ("compile", 2.0, 2048.0)]
    ]
    rows = [replace(row, metrics={"tokens_per_s": 1e4 / row.ms, "peak_gib": row.ms}) for row in rows]
    failed = Row(suite, case, shape, "liger", failure="not installed")
    return Results((Run(suite, "Test Card", {}, "", "", ""),), (*rows, failed))


@pytest.mark.parametrize(
    ("plot", "results", "figure"),
    [
        (lab.plot_head, made_up("head", "default", "8192x4096x128256"), "2.0 ms, 2 GiB"),
        (lab.plot_copy_rate, made_up("layers", "swiglu", "16x32"), "80%"),
        (lab.plot_training, made_up("train", "qwen3-0.6b", "8x2048"), "8,000"),
    ],
)
def test_benchmark_pictures_name_the_card_and_go_stale_with_the_results(drawing, plot, results, figure):
    shown = plot(results=results)
    assert figure in words(shown) and any("Test Card" in word for word in words(shown))
    slower = replace(results, rows=(replace(results.rows[0], ms=1.2501), *results.rows[1:]))
    assert plot(results=slower).text != shown.text
    assert "No recorded results" in plot(results=Results()).text


def test_a_benchmark_table_shows_failures_and_refuses_an_unknown_case():
    results = made_up("head", "default", "8x16")
    lines = lab.benchmark_table("head", "default", results=results).text.splitlines()
    assert lines[1].startswith("gradbook | 1.25 | 1.25 | 0") and lines[3].endswith("not installed")
    assert "Test Card" in lines[-1]
    with pytest.raises(LookupError, match="it has"):
        lab.benchmark_table("head", "defualt", results=results)

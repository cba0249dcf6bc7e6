"""What the site and the README compute from the results, and the build's refusals."""

import html
import logging

import pytest

from gradbook.bench.targets import verdicts
from gradbook.measure.results import Results, Row, Run, recorded
from site_tools import need_modules, need_program

need_modules("mkdocs", "matplotlib")
from mkdocs.exceptions import PluginError  # noqa: E402

from book import benchmarks, drawn, equations, front, shortfalls, vendor  # noqa: E402


def contest(**candidates):
    rows = [Row("rows", "logsumexp", "8x8", name, **figures) for name, figures in candidates.items()]
    return Results((Run("rows", "card", {}, "commit", "date", "method"),), tuple(rows))


def test_the_readme_is_current():
    assert front.README.read_text(encoding="utf-8") == front.readme(recorded()), "run `make readme`"
    picture = front.PICTURE.read_text(encoding="utf-8")
    assert f'aria-label="{html.escape(front.description(recorded()))}"' in picture, "run `make readme`"


def test_each_peer_that_is_ahead_is_a_loss():
    results = contest(
        gradbook={"ms": 2.0, "memory_mib": 100.0},
        gradbook_compile={"ms": 0.5, "memory_mib": 1.0},  # ours, so no peer
        eager={"ms": 1.5, "memory_mib": 400.0},
        compile={"ms": 1.0, "memory_mib": 99.5},
        liger={"ms": 1.99, "memory_mib": 10.0},
        fla={"failure": "not installed"},
    )
    (slower,), (larger,) = shortfalls.slower(results), shortfalls.larger(results)
    assert [row.candidate for row in slower.ahead] == ["compile", "eager"]
    assert [row.candidate for row in larger.ahead] == ["liger"]
    assert "torch.compile, 1.00 ms (we take 2.00×)" in shortfalls.listed(results)


def test_a_win_is_no_loss_but_a_failure_of_ours_is_listed():
    won = contest(gradbook={"ms": 1.0, "memory_mib": 1.0}, eager={"ms": 2.0, "memory_mib": 9.0})
    assert shortfalls.slower(won) == shortfalls.larger(won) == []
    failed = contest(gradbook={"failure": "out of memory"}, eager={"ms": 2.0})
    assert "**gradbook failed** on `logsumexp` at 8 × 8: out of memory" in shortfalls.listed(failed)


def test_every_target_is_shown_and_every_miss_is_listed_as_a_loss():
    found = verdicts(recorded())
    table = benchmarks.targets(recorded())
    assert table.count("| met |") == sum(verdict.met is True for verdict in found)
    missed = sum(verdict.met is False and not verdict.stretch for verdict in found)
    assert table.count("**missed**") == shortfalls.listed(recorded()).count("**missed**") == missed


@pytest.mark.parametrize(
    ("directive", "message"), [("heads", "can draw"), ("copy-rate nothing", "nothing of the suite")]
)
def test_a_wrong_directive_stops_the_build(directive, message):
    with pytest.raises(PluginError, match=message):
        drawn.fill(f"<!-- draw: {directive} -->")


def test_bad_tex_is_a_warning_that_names_its_page(caplog):
    need_program("npm")
    vendor.fetch()
    with caplog.at_level(logging.WARNING):
        equations.typeset(r'<span class="arithmatex">\(\nosuch\)</span>', "page.md")
    assert "page.md: cannot typeset" in caplog.text


def test_without_node_the_build_says_what_it_needs(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PluginError, match=r"needs Node\.js"):
        vendor.run("node")

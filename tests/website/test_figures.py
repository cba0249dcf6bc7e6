"""What the site and the README compute from the results, and the build's refusals."""

import html
import logging
from dataclasses import replace

import pytest

from gradbook.bench.targets import verdicts
from gradbook.measure.results import Results, Row, Run, recorded
from site_tools import need_modules, need_program

need_modules("mkdocs", "matplotlib", "bs4", "pymdownx")
from bs4 import BeautifulSoup  # noqa: E402
from markdown import markdown  # noqa: E402
from mkdocs.exceptions import PluginError  # noqa: E402

from book import benchmarks, drawn, equations, front, held, recipes, shortfalls, vendor  # noqa: E402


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
    assert "**gradbook failed** on <code>logsumexp</code> at 8 × 8: out of memory" in shortfalls.listed(
        failed
    )


@pytest.mark.parametrize(
    ("ms", "spread", "score"),
    [(36.5, 0.05, (0, 1, 0)), (35.0, 0.05, (0, 1, 0)), (36.5, 0.005, (1, 0, 0)), (35.0, 0.005, (0, 0, 1))],
)
def test_a_difference_within_the_spread_is_a_tie_whoever_leads(ms, spread, score):
    results = contest(gradbook={"ms": 35.7}, compile={"ms": ms, "spread": spread}, eager={"ms": 50.0})
    assert "fastest in {}, tie in {} and are slower in {}.".format(*score) in shortfalls.score(results)


def test_the_headline_compares_like_with_like_and_names_what_did_not_run():
    figures = {"gradbook": 35.7, "compile": 36.5, "liger": 66.1, "liger_tuned": 39.7, "fla": 202, "cce": 162}
    shape, old = "8192x4096x128256", recorded()
    rows = [Row("head", "default", shape, who, ms, 0.05, memory_mib=ms) for who, ms in figures.items()]
    rows.append(Row("head", "default", shape, "torch_chunked", failure="too old"))
    results = Results(old.runs, (*rows, *(row for row in old if row.suite != "head")))
    assert "| 35.7 ms | 36.5 ms (tie) | 66.1 ms, or 39.7 ms |" in front.headlines(results)
    assert "Cut" not in front.description(results) and "fla" not in front.description(results)
    absent = benchmarks.not_run(results, "head")
    assert absent["PyTorch, chunked"] == "too old" and "Liger, sm90" in absent and "Liger" not in absent


def test_a_peer_gets_the_fastest_of_the_padded_and_the_flattened_batches():
    speeds = {("chat", "gradbook_replay"): 50, ("chat", "gradbook"): 10, ("chat-flat", "gradbook_replay"): 60}
    speeds |= {
        ("chat", "compile"): 18,
        ("chat-flat", "compile"): 12,
        ("chat", "liger"): 11,
        ("chat-flat", "liger"): 14,
        ("chat-flex", "liger"): 13,
        ("chat-flex", "eager"): 9,
    }
    rows = [
        Row("host", case, "8xany", who, 1 / x, metrics={"tokens_per_s": 1e3 * x})
        for (case, who), x in speeds.items()
    ]
    results = Results((Run("host", "card", {}, "commit", "date", "method"),), tuple(rows))
    assert "| 50.0 | 10.0 | 18.0 | not run | not run | 14.0 | 9.0 |" in recipes.steps(results, "chat")
    assert shortfalls.slower(results) == []
    assert "or `flex_attention`" in recipes.notes(results)
    assert "was not run" in recipes.notes(results.select(case="chat"))


def test_the_steps_say_which_checkpoint_and_tell_a_failure_from_an_absence():
    def row(case, who, speed):
        return Row("adapters", case, "s", who, 1 / speed, metrics={"tokens_per_s": 1e3 * speed})

    rows = [row("lora", "gradbook_replay", 80), row("lora", "compile_graphs", 80.1)]
    rows.append(Row("adapters", "lora-8b", "s", "compile_graphs", failure="Inductor skipped CUDA graphs"))
    rows.append(Row("adapters", "lora-8b", "s", "unsloth", failure="unsloth is not installed"))
    results = Results((Run("adapters", "card", {}, "commit", "date", "method"),), tuple(rows))
    drawn = recipes.steps(results, "lora", "lora-8b", plain=False)
    assert "Llama 3.2 1B | 80.0 | not run | 80.1, a tie |" in drawn
    assert "Llama 3.1 8B, checkpointed | not run | not run | failed | not run |" in drawn


def test_a_result_files_words_stay_text():
    words = '<b>x</b> *y* `z` [a](b) $c$ "d" | {: .e} &amp;\n\n# f'
    old, new = recorded(), ("case", "shape", "candidate")
    rows = [
        replace(row, **{key: words}) for row in old.select(suite="head").measured().rows[:1] for key in new
    ]
    rows += [replace(rows[0], candidate="eager", ms=1.0), replace(rows[0], shape="1", failure=words)]
    rows.append(replace(old.select(suite="accuracy").rows[0], case=words))
    runs = [Run(run.suite, words, {words: words}, words, words, words) for run in old.runs]
    results = Results(tuple(runs), (*old.rows, *rows))
    extensions = ["attr_list", "md_in_html", "tables", "pymdownx.arithmatex", "pymdownx.tabbed"]
    for draw in (
        benchmarks.method, benchmarks.accuracy, benchmarks.head, shortfalls.listed, front.headlines,
        lambda results: benchmarks.comparison(results, "head"),
    ):  # fmt: skip
        page = BeautifulSoup(held.release(markdown(draw(results), extensions=extensions)), "html.parser")
        assert words.partition("\n")[0] in page.get_text()
        assert page.select("b, em, a, h1, .e, .arithmatex") == []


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

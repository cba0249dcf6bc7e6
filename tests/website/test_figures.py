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


def test_the_picture_compares_like_with_like_and_what_did_not_run_is_named():
    figures = {"gradbook": 35.7, "compile": 36.5, "liger": 66.1, "liger_tuned": 39.7, "fla": 202, "cce": 162}
    shape, old = "8192x4096x128256", recorded()
    rows = [Row("head", "default", shape, who, ms, 0.05, memory_mib=ms) for who, ms in figures.items()]
    rows.append(Row("head", "default", shape, "torch_chunked", failure="too old"))
    results = Results(old.runs, tuple(rows))
    assert "Liger, tuned 39.7 ms" in front.description(results)
    assert "Cut" not in front.description(results) and "fla" not in front.description(results)
    absent = benchmarks.not_run(results, "head")
    assert absent["PyTorch, chunked"] == "too old" and "Liger, sm90" in absent and "Liger" not in absent
    assert "<code>pretrain</code> | all | the suite is not recorded" in benchmarks.absent(results)


def step(suite, case, who, speed, **metrics):
    return Row(suite, case, "s", who, 1 / speed, metrics={"tokens_per_s": 1e3 * speed, **metrics})


def of_steps(*rows):
    suites = dict.fromkeys(row.suite for row in rows)
    return Results(tuple(Run(suite, "card", {}, "commit", "date", "method") for suite in suites), rows)


def test_the_headline_has_the_recorded_recipes_beside_their_fastest_peers_and_then_the_worst():
    results = of_steps(
        step("models", "hybrid", "gradbook_replay", 18, peak_gib=10),
        step("models", "hybrid", "gradbook", 30, peak_gib=10),
        step("models", "hybrid", "unsloth", 8, peak_gib=9),
        step("models", "hybrid", "fla", 9, peak_gib=20, timing_only=1),
        step("models", "oss", "gradbook_replay", 50),
        Row("models", "oss", "s", "eager", failure="out of memory"),
        step("models", "moe", "gradbook_replay", 40, peak_gib=30),
        step("models", "moe", "compile", 50, peak_gib=31),
    )
    table, *notes = front.headlines(results).split("\n\n")
    hybrid, moe = table.splitlines()[2:]
    assert hybrid.endswith("LoRA on 2 × 2,048, checkpointed | 18.0 (10.0) | 9.0 (20.0) ² | fla | 2.00 × |")
    assert moe.endswith("all weights on 4 × 2,048 ¹ | 40.0 (30.0) | 50.0 (31.0) | torch.compile | 0.80 × |")
    assert notes[0].startswith("¹ Does not train as float32 does") and notes[1].startswith("² A timing only")


def test_a_step_without_adapters_is_said_to_train_all_weights_and_to_round_its_updates():
    drawn = recipes.steps(of_steps(step("memory", "full", "gradbook_replay", 9, peak_gib=4)), "full")
    assert "all weights on 8 × 2,048 ¹" in drawn and "¹ Does not train as float32 does" in drawn


def test_a_step_in_fp8_is_compared_with_those_in_fp8():
    speeds = {"gradbook": 70, "compile": 69, "gradbook_fp8": 75, "torchao_fp8_rowwise": 79}
    results = of_steps(*(step("fp8", "full", who, speed) for who, speed in speeds.items()))
    (loss,) = shortfalls.slower(results)
    assert [row.candidate for row in (loss.ours, *loss.ahead)] == ["gradbook_fp8", "torchao_fp8_rowwise"]


def test_a_step_that_records_only_what_it_reserves_can_lose_on_that():
    results = of_steps(
        step("pretrain", "pretrain", "gradbook_replay", 9, reserved_gib=4),
        step("pretrain", "pretrain", "eager", 3, reserved_gib=2),
    )
    assert len(shortfalls.larger(results)) == 1
    assert "(reserved GiB)" in recipes.steps(results, "pretrain")
    assert "| 9.0 (4.0) | 3.0 (2.0) |" in recipes.steps(results, "pretrain")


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
    results = of_steps(*(step("host", case, who, speed) for (case, who), speed in speeds.items()))
    assert "| 50.0 | 10.0 | 18.0 | 14.0 | 9.0 |" in recipes.steps(results, "chat")
    assert shortfalls.slower(results) == []


def test_the_steps_say_which_checkpoint_and_tell_a_failure_from_an_absence():
    results = of_steps(
        step("adapters", "lora", "gradbook_replay", 80),
        step("adapters", "lora", "compile_graphs", 80.1),
        Row("adapters", "lora-8b", "s", "compile_graphs", failure="Inductor skipped CUDA graphs"),
        Row("adapters", "lora-8b", "s", "unsloth", failure="unsloth is not installed"),
    )
    drawn = recipes.steps(results, "lora", "lora-8b")
    assert "LoRA on 4 × 2,048 | 80.0 | 80.1, a tie | not run |" in drawn
    assert "LoRA on 2 × 2,048, checkpointed | not run | failed | not run |" in drawn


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

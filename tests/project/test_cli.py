import re
import subprocess
import sys

import pytest
import torch
from rich.console import Console

import gradbook as gb
from gradbook.bench import runner
from gradbook.bench.command import short_name
from gradbook.cli import main
from gradbook.measure import real_rows
from gradbook.measure.accuracy import gaussian
from gradbook.measure.results import Results, Row, Run, load, save
from gradbook.terminal import progress

TINY_ROPE = ["bench", "--tiny", "--suite", "layers", "--case", "rope", "--candidates", "gradbook,eager"]


def test_the_package_runs_as_a_module():
    result = subprocess.run([sys.executable, "-m", "gradbook", "--version"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"gradbook {gb.__version__}\n")


def test_bench_writes_what_it_prints(tmp_path, capsys):
    assert main([*TINY_ROPE, "--output", str(tmp_path), "--commit", "abc123"]) == 0
    printed = capsys.readouterr()
    results = load(tmp_path / "cpu-layers.json")
    assert (results.run.commit, results.run.versions["torch"]) == ("abc123", torch.__version__)
    assert results.measured().values("candidate") == ["gradbook", "eager"]
    assert "layers: rope" in printed.err
    assert main(["bench", "--show", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("rope") == printed.out.count("rope") > 0


def test_bench_fails_when_gradbook_is_wrong(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gb, "rope", lambda q, k, cos, sin: (q * 1, k * 1))
    assert main([*TINY_ROPE, "--output", str(tmp_path)]) == 1
    assert "no result for gradbook: wrong result" in capsys.readouterr().out


@pytest.mark.parametrize("columns", [80, 100])
def test_show_prints_each_target_beside_its_measurement(tmp_path, capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    rows = [
        Row("rows", case, "8192x128256", "gradbook", ms=ms, floor_ms=2.0)
        for case, ms in (("cross_entropy", 2.1), ("logsumexp", 2.5))
    ]
    save(Results((Run("rows", "A [bold] card", {}, "abc", "today", ""),), tuple(rows)), tmp_path / "r.json")
    assert main(["bench", "--show", str(tmp_path / "r.json")]) == 0
    out = capsys.readouterr().out
    text = " ".join(out.split())
    assert "0.952 ≥ 0.9 met" in text and "0.800 ≥ 0.9 MISSED" in text and "1 met, 1 missed" in text
    assert "A [bold] card" in text
    assert max(map(len, out.splitlines())) <= columns


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench", "needs a GPU.*--show"),
        ("bench --tiny --suite heads", "no suite 'heads'"),
        ("bench --tiny --suite layers --case softcap", "no case 'softcap'; they have rms_norm"),
        ("bench --tiny --candidates ligre", "no candidate 'ligre'"),
        ("bench --tiny --case situ_glu --candidates liger", "no row of the benchmark"),
        ("bench --tiny --output out.json", "must be a folder"),
        ("bench --tiny --output text/below", "cannot write in"),
        ("bench --tiny --rows text", "was not written by"),
        ("bench --show text", "is damaged, or is not JSON"),
        ("bench --show missing.json", "cannot read missing.json"),
        ("bench --show --candidates gradbook,lgier", "no candidate 'lgier'; they have .*liger"),
        ("bench --show --suite head,lyers", "no suite 'lyers'"),
        ("bench --show --suite head --case default,rope", "no case 'rope'"),
        ("bench --show --shape 8192x4096x128256,1x1", "no shape '1x1'"),
        ("verify --op softmax", "no row's name contains 'softmax'"),
        ("verify --model some/model", "--model and --text go together"),
        ("verify --model some/model --text missing.txt", "cannot read missing.txt"),
        ("verify --model some/model --text text --rows text", "not both"),
        ("verify --model some/model --text text --tokens 3", "at least 16"),
        ("verify --save-rows rows.pt", "need --model"),
        ("verify --rows missing.pt", "cannot read missing.pt"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "text").write_text("Some words.")
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)


TEXT = "runs[/old]/[bold]m:smile:\x1b[2J"


def test_a_progress_bar_shows_a_name_as_it_is(monkeypatch, capsys):
    monkeypatch.setattr(Console, "is_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    with progress(log=False) as report:
        report(TEXT, 0, 1)
    assert ascii(TEXT)[1:-1] in capsys.readouterr().err


def test_a_result_file_is_shown_as_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    rows = Row(TEXT, TEXT, TEXT, TEXT, ms=1.0), Row(TEXT, "case", "shape", "peer", failure=TEXT)
    save(Results((Run(TEXT, TEXT, {TEXT: TEXT}, TEXT, TEXT, TEXT),), rows), tmp_path / "r.json")
    assert main(["bench", "--show", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count(ascii(TEXT)[1:-1]) == 11
    assert main(["bench", "--show", str(tmp_path), "--case", "other"]) == 2
    assert ascii(TEXT)[1:-1] in capsys.readouterr().err


@pytest.mark.parametrize(("width", "transposed"), [(12, False), (16, True)])
def test_saved_rows_of_any_width_and_layout_pass(width, transposed, tmp_path, capsys):
    hidden, weight, target, _ = gaussian(32, width, 200)
    weight = weight.T.contiguous().T if transposed else weight
    real_rows.save(real_rows.RealRows("a model", hidden, weight, target), tmp_path / "rows.pt")
    rows = ["--rows", str(tmp_path / "rows.pt")]
    assert main(["verify", "--op", "swiglu", *rows]) == 0
    assert ("The fast path is left out" in capsys.readouterr().out) == (width == 12)
    assert (
        main(["bench", "--tiny", "--suite", "accuracy", "--case", "real", "--output", str(tmp_path), *rows])
        == 0
    )


def test_the_commit_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("GRADBOOK_COMMIT", "f00d")
    assert runner.find_commit() == "f00d"


def test_a_card_has_a_short_name():
    cards = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "AMD Instinct MI300X", "CPU"]
    assert list(map(short_name, cards)) == ["h100", "a100", "mi300x", "cpu"]

"""`examples/pretrain.py` learns, saves and samples, and is the model that its benchmark times."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gradbook as gb
from gradbook.bench import plain_model, pretrain, train
from gradbook.bench.job import Settings

SCRIPT = Path(__file__).parents[2] / "examples/pretrain.py"
TEXT = ("The quick brown fox jumps over the lazy dog. " * 5 + "\n\n") * 8
EXAMPLE = pretrain.example()
SIZE = EXAMPLE.Size(layers=2, hidden=32, heads=2, experts=4, top=2, width=16, rows=2, length=256)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text(TEXT)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pretrain.py", *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_it_learns_the_text_and_the_saved_model_recites_it(run):
    shown = run("book.txt", "--size", "tiny", "--steps", "40", "--out", "model.pt", "--sample", "0")
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", shown)]
    assert losses[0] > 5 and losses[-1] < 0.2
    shown = run("book.txt", "--load", "model.pt", "--steps", "0", "--prompt", "The quick", "--sample", "10")
    assert shown.endswith("The quick brown fox\n")


@pytest.mark.parametrize(
    "arguments",
    [
        "missing.txt",
        "book.txt --steps -1",
        "book.txt --lr nan",
        "book.txt --out no/m.pt",
        "book.txt --load m.pt",
    ],
)
def test_it_refuses_bad_arguments_before_it_trains(arguments, run):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments.split())


@pytest.mark.parametrize("text", [TEXT, "\n" * 1000, "x" * 257], ids=["paragraphs", "blank", "one window"])
def test_batches_have_one_shape_and_each_target_is_the_next_byte(text):
    corpus = EXAMPLE.Corpus(text.encode())
    for _ in range(20):
        ids, targets, cu_seqlens = corpus.batch(SIZE)
        assert cu_seqlens.shape == (7,) and cu_seqlens[0] == 0 and cu_seqlens[-1] == 512
        assert (cu_seqlens.diff() >= 0).all() and 256 in cu_seqlens
        assert torch.equal(targets.view(2, 256)[:, :-1], ids.view(2, 256)[:, 1:])


@pytest.mark.parametrize("blank", ["\n\n", "\n \t\n"], ids=repr)
def test_a_blank_line_ends_a_document_that_is_long_enough(blank):
    text = blank.join(["a" * 50, "b" * 250, "c" * 20])
    starts = EXAMPLE.Corpus(text.encode()).is_start.nonzero()[:, 0]
    assert starts.tolist() == [0, text.index("c")]


def test_further_training_sees_other_windows(run, monkeypatch):
    windows, randint = [], torch.randint

    def draw(*arguments):
        starts = randint(*arguments)
        windows.append(str(starts))
        return starts

    monkeypatch.setattr(torch, "randint", draw)
    for start in ("--size", "tiny"), ("--load", "model.pt"), ("--load", "model.pt"):
        run("book.txt", *start, "--steps", "1", "--out", "model.pt", "--sample", "0")
    assert len(set(windows)) == len(windows) == 6


def test_the_plain_model_has_the_same_loss_and_gradients():
    model, batch = EXAMPLE.Model(SIZE), EXAMPLE.Corpus(TEXT.encode()).batch(SIZE)
    hidden, imbalance = model(batch.ids, batch.cu_seqlens)
    ours = gb.linear_cross_entropy(hidden, model.head.weight, batch.targets) + imbalance
    x, plain = model.embedding(batch.ids.view(2, 256)), 0
    for layer in model.blocks:
        x, imbalance = plain_model.block(layer, x, plain_model.documents(batch.cu_seqlens, 2, 256, False))
        plain = plain + imbalance / 2
    plain = plain + plain_model.loss(model, x, batch.targets)
    assert_close(ours, plain)
    for got, want in zip(*(torch.autograd.grad(y, model.parameters()) for y in (ours, plain)), strict=True):
        assert (got - want).norm() < 1e-4 * want.norm()


@pytest.mark.gpu
def test_replayed_steps_are_the_steps_that_python_runs():
    size, corpus, weights = EXAMPLE.SIZES["tiny"], EXAMPLE.Corpus(TEXT.encode()), []
    batches = [corpus.batch(size) for _ in range(5)]
    for replays in True, False:
        torch.manual_seed(0)
        trainer = EXAMPLE.Trainer(EXAMPLE.Model(size).to("cuda", torch.bfloat16), batches[0])
        for i, batch in enumerate(batches):
            if replays:
                trainer.step(batch, 0.01 / (i + 1))
            else:
                trainer.batch = EXAMPLE.Batch(*(x.cuda() for x in batch))
                trainer.lr.fill_(0.01 / (i + 1))
                trainer.work()
        assert (trainer.graph is not None) == replays
        weights.append(trainer.model.state_dict())
    assert_close(*weights)


@pytest.mark.parametrize("candidate", [pretrain.OURS, pytest.param("compile_graphs", marks=pytest.mark.slow)])
def test_the_suite_checks_each_candidate_against_the_plain_model(candidate):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    jobs = pretrain.pretrain(Settings(candidates=(candidate,), device=device, tiny=True))
    rows = train.checked([row for job in jobs for row in job.measure({})])
    assert [(row.candidate, row.failure) for row in rows] == [("eager", None), (candidate, None)]
    assert rows[1]["error"] < 0.1 and (rows[1]["graphs"] >= 1) == (device == "cuda")

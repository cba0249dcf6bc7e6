"""`examples/distil.py`, on a tiny teacher."""

import importlib
import re
import runpy
import sys

import pytest

from site_tools import ROOT

transformers = pytest.importorskip("transformers")
tiny_models = importlib.import_module("tiny_models")


@pytest.fixture
def distil(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(" ".join(f"w{3 + i % 5}" for i in range(40)))
    tiny_models.tiny("llama", num_hidden_layers=3).save_pretrained("teacher")
    tiny_models.tiny_tokenizer().save_pretrained("teacher")

    def run(arguments):
        argv = ["distil.py", "book.txt", "--model", "teacher", "--length", "8", *arguments.split()]
        monkeypatch.setattr(sys, "argv", argv)
        runpy.run_path(str(ROOT / "examples/distil.py"))

    return run


def test_the_student_learns_and_is_saved(distil, capsys):
    distil("--layers 2 --steps 20 --lr 3e-3 --out student")
    first, *_, last = map(float, re.findall(r"divergence (\S+)", capsys.readouterr().out))
    assert last < first / 2
    assert len(transformers.AutoModelForCausalLM.from_pretrained("student").model.layers) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--layers 4", "from 1 to 3"), ("--beta 2", "from 0 to 1"), ("--layers 1 --length 41", "the 40 tokens")],
)
def test_a_mistake_is_named(distil, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        distil(arguments)
    assert message in capsys.readouterr().err

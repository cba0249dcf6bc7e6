"""`examples/finetune.py` refuses bad arguments before it loads a model."""

import runpy
import sys

import pytest

from site_tools import ROOT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("book.txt --out book.txt", "--out must be a folder"),
        ("book.txt --out book.txt/tuned", "--out must be a folder"),
        ("book.txt --length 1", "must be at least 2"),
        ("missing.txt", "cannot read missing.txt"),
        ("picture.png", "is not text"),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text("Some words.")
    (tmp_path / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--model", str(tmp_path), *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(ROOT / "examples/finetune.py"))
    assert message in capsys.readouterr().err

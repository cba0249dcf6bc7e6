"""Files that release 0.1.0 wrote still open whole.

They are in `stored/0.1.0`, and must never be written again. For a new release, add a folder.
"""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import gradbook as gb
from gradbook.cli import main
from gradbook.measure import real_rows, results

STORED = Path(__file__).parent / "stored" / "0.1.0"


# How the stored modules were made, before their parameters and buffers were filled with random numbers.
MODULES = {
    "RMSNorm": lambda: gb.nn.RMSNorm(4, 1e-2, weight_offset=1.0, round_before_weight=True),
    "RotaryEmbedding": lambda: gb.nn.RotaryEmbedding(4, 500.0, interleaved=True),
    "GatedMLP": lambda: gb.nn.GatedMLP(4, 6, "geglu", bias=True),
    "CrossEntropyLoss": lambda: gb.nn.CrossEntropyLoss(
        label_smoothing=0.1, ignore_index=2, class_weights=torch.ones(6)
    ),
    "LinearCrossEntropyLoss": lambda: gb.nn.LinearCrossEntropyLoss(
        softcap=3.0, z_loss=0.1, class_weights=torch.ones(6)
    ),
}


@pytest.mark.parametrize("name", ["cpu-rows.json", "cpu-accuracy.json"])
def test_benchmark_results(name, capsys):
    data, loaded = json.loads((STORED / name).read_bytes()), results.load(STORED / name)
    rows = [{key: x for key, x in asdict(row).items() if x not in (None, {})} for row in loaded]
    assert {"format": "gradbook-bench", "format_version": 1, **asdict(loaded.run), "rows": rows} == data
    assert main(["bench", "--show", str(STORED / name)]) == 0
    out = capsys.readouterr().out
    assert all(row["candidate"] in out for row in data["rows"])


def test_saved_rows(capsys):
    data, rows = torch.load(STORED / "rows.pt"), real_rows.load(STORED / "rows.pt")
    assert (rows.model, rows.shape, rows.logit_scale, rows.softcap) == ("made up", "16x16x32", 0.5, 5.0)
    for name in ("hidden", "weight", "target", "bias"):
        assert torch.equal(getattr(rows, name), data[name])
    assert main(["verify", "--op", "swiglu", "--rows", str(STORED / "rows.pt")]) == 0
    assert "16 tokens, hidden 16, vocabulary 32, a bias, scale 0.5, softcap 5" in capsys.readouterr().out


def check_output(module, name):
    """`calls.pt` holds arguments for each module, and what the release returned for them."""
    arguments, output = torch.load(STORED / "calls.pt")[name]
    torch.testing.assert_close(module(*arguments), output)


@pytest.mark.parametrize("name", MODULES)
def test_state_dicts(name):
    module, state = MODULES[name](), torch.load(STORED / "state_dicts.pt")[name]
    module.load_state_dict(state)
    check_output(module, name)


@pytest.mark.parametrize("name", MODULES)
def test_pickled_modules(name):
    module = torch.load(STORED / "modules.pt", weights_only=False)[name]
    assert type(module) is getattr(gb.nn, name) and repr(module) == repr(MODULES[name]())
    check_output(module, name)

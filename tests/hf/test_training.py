"""A patched model among the other tools of a training run."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

import gradbook as gb
import gradbook.hf
from tiny_models import VOCAB, assert_same, counting, step, tiny


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = tiny("qwen3", use_cache=False)
    expected = step(model)
    gb.hf.patch(model)
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": reentrant})
    with counting() as calls:
        assert_same(step(model), expected)
    assert (calls["rope"], calls["head"]) == (4, 1)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("fuse_compiled", [False, True])
def test_compile_makes_one_graph_that_holds_the_ops(whole, fuse_compiled):
    torch._dynamo.reset()
    model = tiny("gemma2", use_cache=False, layer_types=["full_attention"] * 2)
    expected = step(model)
    gb.hf.patch(model, fuse_compiled=fuse_compiled)
    compiler = CompileCounterWithBackend("aot_eager")
    for module in [model] if whole else model.model.layers:
        module.compile(backend=compiler, fullgraph=True)
    assert_same(step(model), expected)
    (graph,) = compiler.graphs
    for op in ("rms_norm", "rope", "projection"):
        assert (f"ops.gradbook.{op}" in graph.code) == fuse_compiled
    assert ("ops.gradbook.linear_cross_entropy" in graph.code) == whole


def test_the_example_script(tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    tiny("llama").save_pretrained(tmp_path)
    (tmp_path / "text").write_text("w3 w4 w5 w6 " * 10)
    script = Path(__file__).parents[2] / "examples" / "finetune.py"
    paths = [tmp_path / "text", "--model", tmp_path, "--out", tmp_path / "out"]
    monkeypatch.setattr(sys, "argv", [*map(str, [script, *paths]), "--steps=10", "--length=8", "--lr=0.01"])
    with counting() as calls:
        runpy.run_path(str(script))
    first, last = (
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if ": loss" in line
    )
    assert calls["head"] == 10 and last < first / 2
    assert (tmp_path / "out" / "model.safetensors").exists()

"""`examples/finetune.py` refuses bad arguments before it loads a model, and trains on the text alone."""

import runpy
import sys

import pytest
import torch

from site_tools import ROOT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("book.txt --out book.txt", "--out must be a folder"),
        ("book.txt --out book.txt/tuned", "--out must be a folder"),
        ("book.txt --length 1", "must be at least 2"),
        ("book.txt --steps 0", "--steps is 0"),
        ("book.txt --batch 0", "--batch is 0"),
        ("book.txt --lr nan", "--lr is nan"),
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


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    """Runs the example on a tiny model with a token for each character, and returns its variables."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    monkeypatch.chdir(tmp_path)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("abc\ufeff")}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("model")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained("model")

    def finetune(encoding, *arguments):
        (tmp_path / "book.txt").write_text("abc" * 8, encoding=encoding)
        usual = ["finetune.py", "book.txt", "--model", "model", "--length", "8", "--lr", "0.02"]
        monkeypatch.setattr(sys, "argv", [*usual, *arguments])
        return runpy.run_path(str(ROOT / "examples/finetune.py"))

    return finetune


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_no_token_and_the_model_is_saved(finetune, encoding, tmp_path):
    assert finetune(encoding, "--steps", "1", "--out", "tuned")["tokens"].tolist() == [0, 1, 2] * 8
    assert (tmp_path / "tuned/model.safetensors").is_file()


@pytest.mark.parametrize("bits", ["16", "8"])
def test_bfloat16_weights_learn_the_text_and_keep_their_remainders(finetune, bits):
    names = finetune("utf-8", "--steps", "30", "--dtype", "bfloat16", "--moment-bits", bits)
    state = names["optimizer"].state[names["model"].lm_head.weight]
    assert names["loss"] < 0.5 and state["remainder"].any() and state["first"].itemsize * 8 == int(bits)


@pytest.mark.gpu
def test_a_card_without_bf16_trains_in_float16_with_a_scaled_loss(finetune, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    names = finetune("utf-8", "--steps", "40")
    assert names["scaler"].get_scale() > 1 and names["loss"] < 0.5

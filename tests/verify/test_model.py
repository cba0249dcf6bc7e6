import sys

import pytest
import torch

import gradbook as gb
from gradbook.cli import main
from gradbook.measure import accuracy, real_rows
from gradbook.measure.results import load
from gradbook.terminal import CommandError
from gradbook.verify.model import read_rows, rows_of

TEXT = "A naïve café — “quoted”.\nThe second line.\n"


def tiny_model(family, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 16, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **tokens, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("family", "options", "scale", "cap"),
    [
        ("phi", {}, 1, None),
        ("gemma2", {"final_logit_softcapping": 3.0}, 1, 3),
        ("granite", {"logits_scaling": 8.0}, 0.125, None),
        ("cohere", {"logit_scale": 0.3}, 0.3, None),
    ],
)
def test_the_rows_give_the_models_own_loss(family, options, scale, cap):
    model, ids = tiny_model(family, **options), torch.randint(300, (16,))
    if family == "phi":
        torch.nn.init.normal_(model.lm_head.bias)
    rows = rows_of(model, family, ids)
    assert (rows.logit_scale, rows.softcap, rows.bias is not None) == (scale, cap, family == "phi")
    assert rows.truth("cpu").loss == pytest.approx(model(ids[None], labels=ids[None]).loss.item(), rel=2e-3)


def test_a_model_that_does_more_to_its_logits_is_refused():
    def bar_a_class(module, args, output):
        output.logits[..., 5] = -9

    model = tiny_model("llama")
    model.register_forward_hook(bar_a_class)
    with pytest.raises(CommandError, match="does more to its logits"):
        rows_of(model, "llama", torch.arange(8))


@pytest.fixture
def folder(tmp_path):
    """A saved model with a softcap, and a tokenizer whose words are numbers."""
    tiny_model("gemma2", final_logit_softcapping=5.0).save_pretrained(tmp_path)
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(300)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, range(100, 140))))
    return tmp_path


def test_rows_go_from_a_model_through_a_file_to_both_commands(folder, capsys):
    file = str(folder / "rows.pt")
    source = ["--model", str(folder), "--text", str(folder / "text"), "--tokens", "20"]
    assert main(["verify", *source, "--save-rows", file]) == 0
    assert real_rows.load(folder / "rows.pt").target.tolist() == list(range(101, 121))
    assert main(["verify", "--op", "swiglu", "--rows", file]) == 0
    assert "20 tokens, hidden 32, vocabulary 300, softcap 5" in capsys.readouterr().out
    assert main(["bench", "--tiny", "--case", "real", "--rows", file, "--output", str(folder / "out")]) == 0
    assert 0 < load(folder / "out").one(shape="20x32x300", candidate="gradbook_fast")["share_of_limit"] < 1


def test_a_missing_model_or_library_and_a_short_text_are_named(folder, monkeypatch):
    with pytest.raises(CommandError, match="too short: it has 3 tokens"):
        read_rows(str(folder), "1 2 3", 20, "cpu")
    (folder / "empty").mkdir()
    with pytest.raises(CommandError, match="cannot load"):
        read_rows(str(folder / "empty"), TEXT, 20, "cpu")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(CommandError, match=r"gradbook\[hf\]"):
        read_rows(str(folder), TEXT, 20, "cpu")


ROWS = real_rows.RealRows("made up", *accuracy.gaussian(16, 32, 300))


def test_a_dropped_tile_of_the_vocabulary_fails_on_saved_rows(tmp_path, monkeypatch, capsys):
    def drops_the_last_tile(hidden, weight, target, *, path, schedule, **options):
        kept = torch.cat([weight[:256], weight[256:].detach()]) if path == "fast" else weight
        return accuracy.eager(hidden.float(), kept.float(), target, **options)

    monkeypatch.setattr(gb, "linear_cross_entropy", drops_the_last_tile)
    real_rows.save(ROWS, tmp_path / "rows.pt")
    assert main(["verify", "--op", "swiglu", "--rows", str(tmp_path / "rows.pt")]) == 1
    out = capsys.readouterr().out
    assert "FAIL made up, fast, precompute" in out and "FAIL made up, general" not in out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "was not written by"),
        ({"format_version": 2}, "version 2"),
        ({"weight": None}, "do not fit"),
        ({"target": ROWS.target + 300}, "do not fit"),
        ({"hidden": ROWS.hidden[1:]}, "do not fit"),
    ],
)
def test_a_bad_file_of_rows_is_refused(tmp_path, change, message):
    path = tmp_path / "rows.pt"
    real_rows.save(ROWS, path)
    torch.save(torch.load(path) | change, path)
    with pytest.raises(CommandError, match=message):
        real_rows.load(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(CommandError, match="is damaged"):
        real_rows.load(path)

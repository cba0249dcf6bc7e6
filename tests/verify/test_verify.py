import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import gradbook as gb
from gradbook.backends import HAS_TRITON, implementation
from gradbook.cli import main
from gradbook.measure import real_rows
from gradbook.measure.accuracy import gaussian
from gradbook.measure.catalogue import ops
from gradbook.verify import checks
from gradbook.verify.checks import Machine
from gradbook_reference import tiled_mlp

BY_NAME = {op.name: op for op in ops()}
REFERENCE = Machine("cpu", "reference")


def test_everything_passes_in_one_table_that_fits_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["verify"]) == 0
    out = capsys.readouterr().out
    assert "All checks passed." in out and "…" not in out and "linear_cross_entropy" in out
    assert out.split().count("ok") == len(BY_NAME) * (1 + HAS_TRITON)
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.parametrize("fused", [False, True], ids=["derivation", "kernel"])
def test_a_bug_in_one_backend_fails_its_column(fused, monkeypatch, capsys):
    if fused and not HAS_TRITON:
        pytest.skip("needs Triton")
    module = implementation(fused).glu
    right = module.backward

    def slightly_wrong(*args):
        d_gate, d_up = right(*args)
        return d_gate, d_up * (1 + 1e-6)

    monkeypatch.setattr(module, "backward", slightly_wrong)
    assert main(["verify", "--op", "swiglu"]) == 1
    out = capsys.readouterr().out
    assert f"FAIL swiglu, {'kernel' if fused else 'derivation'}: the gradient of input 2 differs" in out
    assert "2 of the checks failed" in out  # swiglu's, and clamped_swiglu's


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_the_tiled_mlp_saves_memory_with_a_gpus_tile(monkeypatch):
    monkeypatch.setattr(tiled_mlp, "CPU_TILE", tiled_mlp.TILE)
    op = BY_NAME["tiled_mlp"]
    ours, eager, fault = checks.memory(op, Machine.here())
    assert fault is None and 2 * ours < eager
    assert checks.memory(op._replace(is_for_long=False), Machine.here()).fault


def test_an_op_that_raises_fails_its_row_alone(monkeypatch, capsys):
    monkeypatch.setattr(gb, "rope", lambda *args: 1 / 0)
    assert main(["verify", "--op", "rope,swiglu"]) == 1
    out = capsys.readouterr().out
    assert "FAIL rope, memory: ZeroDivisionError" in out and "FAIL swiglu" not in out


def test_finite_differences_catch_a_mistake_that_the_definition_shares():
    def wrong(gate, up):
        return gate * gate.detach() * up

    op = BY_NAME["swiglu"]._replace(ours=wrong, definition=wrong)
    assert "finite differences" in checks.gradcheck(op, REFERENCE)


def test_too_much_rounding_fails():
    op = BY_NAME["swiglu"]._replace(ours=lambda gate, up: gb.swiglu(gate, up) * 1.01)
    assert "in bf16, output 1" in checks.rounding(op, REFERENCE).fault


def test_a_bias_too_small_for_the_norm_fails_the_heads_limits():
    op = BY_NAME["linear_cross_entropy: fast path"]
    biased = op._replace(ours=lambda *args: op.definition(*args) * 1.004)
    assert "times its limit" in checks.rounding(biased, REFERENCE).fault


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_memory_is_measured_and_more_than_eagers_fails():
    op = BY_NAME["swiglu"]
    output = 2 * checks.LLAMA_3_8B.tokens * checks.LLAMA_3_8B.intermediate
    assert checks.memory(op, Machine.here()) == (output, 2 * output, None)
    assert "more memory" in checks.memory(op._replace(ours=op.definition), Machine.here()).fault


def test_speed_times_both():
    ours, eager, fault = checks.speed(BY_NAME["rope"], REFERENCE, checks.ROUNDED)
    assert ours > 0 and eager > 0 and fault is None


def test_speed_does_not_force_the_fast_path(monkeypatch):
    paths, head = [], gb.linear_cross_entropy
    monkeypatch.setattr(gb, "linear_cross_entropy", lambda *a, **k: paths.append(k["path"]) or head(*a, **k))
    for op in ops():
        if op.name.endswith(("fast", "fast path", "softcap", "token weights")):
            checks.speed(op, REFERENCE, checks.EXACT)
    assert set(paths) == {"auto"}


@pytest.mark.parametrize(
    ("gib", "tokens"), [(7.6, 512), (14.7, 1024), (23.6, 2048), (79.2, 8192), (140, 8192)]
)
def test_timings_are_sized_to_the_card(gib, tokens, monkeypatch):
    card = SimpleNamespace(total_memory=int(gib * 2**30))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    assert checks.timed_size() == checks.LLAMA_3_8B._replace(tokens=tokens)


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_a_card_without_bf16_is_checked_in_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert Machine.here().dtype == torch.float16
    op = BY_NAME["swiglu"]._replace(ours=lambda gate, up: gb.swiglu(gate, up).bfloat16().half())
    assert "in float16, output 1" in checks.rounding(op, REFERENCE._replace(dtype=torch.float16)).fault


@pytest.mark.parametrize(
    "rows", [["--op", "fast"], pytest.param([], marks=pytest.mark.slow)], ids=["fast", "all"]
)
def test_verify_passes_in_float16(rows, monkeypatch, tmp_path, capsys):
    machine = Machine.here()._replace(dtype=torch.float16)
    monkeypatch.setattr(Machine, "here", lambda: machine)
    real_rows.save(real_rows.RealRows("a model", *gaussian(32, 16, 200)[:3]), tmp_path / "rows.pt")
    assert main(["verify", *rows, "--rows", str(tmp_path / "rows.pt")]) == 0
    out = capsys.readouterr().out
    assert "error: in float16" in out and "Errors in float16" in out


def test_without_triton_it_checks_the_reference_and_says_so():
    code = "import sys; sys.modules['triton'] = None; from gradbook.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "verify", "--op", "situ_glu,fast path"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Triton is not installed" in result.stdout and result.stdout.split().count("ok") == 2

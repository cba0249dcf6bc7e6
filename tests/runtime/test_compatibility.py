"""A newer Triton or torch, a machine with no C compiler or no Triton, and `TRITON_INTERPRET=1`."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

import gradbook as gb  # noqa: E402
from gradbook import backends  # noqa: E402
from gradbook.cli import main  # noqa: E402
from gradbook.runtime import TritonUnusable, compatibility, interpreter, launch  # noqa: E402
from site_tools import ROOT  # noqa: E402

HAS_GPU = torch.cuda.is_available()


class OnAGPU(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return 0


def python(code, **variables):
    paths = os.pathsep.join([str(ROOT / "kernels"), str(ROOT / "reference")])
    env = {name: value for name, value in os.environ.items() if name != "CC"} | {"PYTHONPATH": paths}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=300)


@pytest.fixture
def asked_again():
    compatibility.can_relaunch.cache_clear()
    yield
    compatibility.can_relaunch.cache_clear()


@pytest.fixture
def way(monkeypatch, asked_again):
    """Gives the way that a launch on a GPU takes, on any machine."""
    ways = []
    monkeypatch.setattr(compatibility, "check_driver", lambda: None)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    monkeypatch.setattr(launch, "relaunch", lambda *args: ways.append("short"))
    monkeypatch.setattr(launch, "_on_device", lambda device, run: run())

    def way():
        launch.launch({(1,): lambda: ways.append("public")}, (1,), torch.ones(1).as_subclass(OnAGPU))()
        return ways.pop()

    return way


def test_the_installed_triton_is_as_we_use_it(way):
    assert way() == "short"
    compatibility.check_interpreter(interpreter.private)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr(torch._C, "_cuda_getDevice"),
        lambda patch: patch.delattr(torch._C, "_cuda_getCurrentRawStream"),
        lambda patch: patch.setattr(triton.JITFunction, "run", python),
        lambda patch: patch.setattr(triton.JITFunction, "run", print),
    ],
    ids=["device", "stream", "rewritten", "native"],
)
def test_an_unknown_launcher_gets_the_public_call_and_one_warning(change, way, monkeypatch):
    change(monkeypatch)
    with pytest.warns(UserWarning, match="gradbook does not know the launcher") as caught:
        assert [way(), way()] == ["public", "public"]
    assert len(caught) == 1


@pytest.mark.gpu
def test_the_public_call_gives_the_same_bits(monkeypatch, asked_again):
    x = torch.randn(64, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def run():
        loss = gb.linear_cross_entropy(gb.rms_norm(x, x[0]), x, torch.arange(64, device="cuda"))
        return loss, *torch.autograd.grad(loss, x)

    expected = run()
    compatibility.can_relaunch.cache_clear()
    monkeypatch.setattr(compatibility, "_LAUNCH", ["a statement that is gone"])
    monkeypatch.delattr(launch, "relaunch")
    with pytest.warns(UserWarning, match="does not know the launcher"):
        assert all(map(torch.equal, run(), expected))


@pytest.mark.parametrize("name", ["_LangPatchScope", "_patch_lang_core", "InterpreterBuilder"])
def test_the_interpreter_names_what_has_gone_and_leaves_no_patch(name, monkeypatch):
    call = triton.JITFunction.__call__
    monkeypatch.delattr(interpreter.private, name)
    with gb.backend("interpret"), pytest.raises(TritonUnusable, match=f"has changed: {name}"):
        gb.swiglu(torch.ones(2, 4))
    assert triton.JITFunction.__call__ is call


@pytest.mark.skipif(HAS_GPU, reason="verify interprets only without a GPU")
def test_verify_says_once_that_a_signature_has_changed(monkeypatch, capsys):
    monkeypatch.setattr(interpreter.private, "_patch_builtin", lambda pkg, builder: None)
    assert main(["verify"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "has changed: _patch_builtin" in line


def test_no_c_compiler_is_one_message(tmp_path):
    on_a_gpu = "import torch, gradbook; gradbook.swiglu(torch.ones(2, 4, device='cuda'))"
    without = (
        "from triton.backends.nvidia.driver import CudaDriver; CudaDriver.is_active = lambda: True;"
        "from gradbook.runtime.compatibility import can_relaunch; can_relaunch()"
    )
    empty = dict.fromkeys(["PATH", "TRITON_CACHE_DIR", "TRITON_LIBCUDA_PATH"], str(tmp_path))
    last = python(on_a_gpu if HAS_GPU else without, **empty).stderr.splitlines()[-1]
    assert "apt-get install gcc python3-dev" in last and "Failed to find C compiler" in last


def test_triton_interpret_runs_our_interpreter_on_any_device():
    code = """
import torch, gradbook as gb
from gradbook.runtime import interpreter
device, backend = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "interpret")
torch.manual_seed(0)
x = torch.randn(8, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
launches, results = [], []
for name in backend, "reference":
    with gb.backend(name), interpreter.before_each_launch(lambda *a, **k: launches.append(a)):
        y = gb.rms_norm(x, x[0])
        loss = gb.linear_cross_entropy(y, x / 8, torch.arange(8, device=device).flip(0))
        results.append((y, loss, torch.autograd.grad(loss, x)[0]))
assert launches and torch.equal(results[0][0], results[1][0])
assert all((a - b).norm() < 1e-2 * b.norm() for a, b in zip(*results))
"""
    done = python(code, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr


def test_triton_interpret_keeps_gpu_tensors_from_the_launcher(monkeypatch):
    monkeypatch.setattr(launch, "_INTERPRET_ALL", True)
    x = torch.ones(1).as_subclass(OnAGPU)
    assert launch.card(x) is launch.INTERPRETER
    assert launch.launch(None, (1,), x).func is interpreter.interpret


def test_a_gpu_without_triton_is_told_so(monkeypatch):
    monkeypatch.setattr(backends, "HAS_TRITON", False)
    with pytest.warns(UserWarning, match="slower PyTorch reference"):
        assert not backends.use_triton(SimpleNamespace(is_cuda=True))

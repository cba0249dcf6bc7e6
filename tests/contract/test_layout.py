"""The shape of the code: twins that match, and imports that point one way."""

import ast
import importlib
import inspect
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

TWINS = {
    "rms_norm": ["forward", "backward"],
    "rope": ["forward", "backward"],
    "rms_norm_rope": ["forward", "backward"],
    "glu": ["forward", "backward"],
    "logsumexp": ["forward", "backward"],
    "cross_entropy": ["forward", "backward"],
    "linear_cross_entropy": ["exp_product", "fold_target", "gradient_product"],
    "labels": ["read"],
    "loss": ["Loss.value", "Loss.terms"],
    "scaling": ["scale_rows", "scale_in_place"],
}


@pytest.mark.parametrize("module", TWINS)
def test_twins_have_the_same_signatures(module):
    pytest.importorskip("triton")
    reference, fused = (
        importlib.import_module(f"{p}.{module}") for p in ("gradbook_reference", "gradbook.fused")
    )
    for name in TWINS[module]:
        assert inspect.signature(attrgetter(name)(fused)) == inspect.signature(attrgetter(name)(reference))


def imports(folder):
    for path in (ROOT / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("reference/gradbook_reference", ()),
        ("kernels/gradbook/fused", ("gradbook.fused", "triton", "numpy")),
        ("kernels/gradbook/ops", ("gradbook.ops", "gradbook.backends")),
    ],
)
def test_imports_point_one_way(folder, allowed):
    names = {name for name in imports(folder) if name.split(".")[0] not in sys.stdlib_module_names}
    assert names
    assert not {name for name in names if not name.startswith(("torch", "gradbook_reference", *allowed))}


def test_importing_gradbook_and_running_the_reference_needs_torch_alone():
    script = (
        "import sys, torch; before = set(sys.modules); import gradbook as gb;"
        "x = torch.ones(1, 2, requires_grad=True);"
        "gb.linear_cross_entropy(x, x, torch.tensor([0])).backward();"
        "print(sorted({'triton', 'transformers', 'matplotlib', 'rich'} & (set(sys.modules) - before)))"
    )
    paths = f"import sys; sys.path[:0] = {[str(ROOT / 'kernels'), str(ROOT / 'reference')]};"
    assert subprocess.check_output([sys.executable, "-c", paths + script], text=True).strip() == "[]"

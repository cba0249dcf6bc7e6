"""`lab`, `bench` and `verify` use `measure`, and never each other."""

import ast
from pathlib import Path

import pytest

import gradbook

TOOLS = {"lab", "bench", "verify"}


def imported_by(package):
    """The subpackages of gradbook that it imports, anywhere in any of its files."""
    names = []
    for path in (Path(gradbook.__file__).parent / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names += [prefix + alias.name for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("gradbook.")}


@pytest.mark.parametrize("package", [*sorted(TOOLS), "measure"])
def test_no_tool_imports_another(package):
    assert "measure" in imported_by(package)
    assert imported_by(package) & TOOLS <= {package}

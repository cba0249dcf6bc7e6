"""Whatever the library prints, returns as a repr or raises can be written in an ASCII locale."""

import ast

from site_tools import ROOT

# These write notebooks, figures and files in UTF-8, or go through the command line's own output stream.
RICH_TEXT = {"bench", "lab", "verify"}


def strings(path):
    """The string literals of a file, without its docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [value for value in constants if isinstance(value, str)]


def test_the_librarys_strings_are_ascii():
    paths = [
        path for folder in ("kernels", "reference", "examples") for path in (ROOT / folder).rglob("*.py")
    ]
    paths = [path for path in paths if not RICH_TEXT & set(path.relative_to(ROOT).parts)]
    assert ROOT / "kernels/gradbook/hf/report.py" in paths
    assert [(path.name, text) for path in paths for text in strings(path) if not text.isascii()] == []

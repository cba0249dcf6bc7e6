"""Source panes: functions of the installed packages, side by side.

The files are parsed and never imported, so a kernel can be read where Triton is not installed.
"""

import ast
import html
import importlib.util
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from gradbook.lab.output import BLUE, GRAY, GREEN, ORANGE, PURPLE, Output, show

_TAG = re.compile(r"\s*\(eq: ([\w\-, ]+)\)")

# For each kind of token: its class, then its colour on the site, in JupyterLab, and anywhere else.
_TOKENS = [
    (Comment, "c", "comment", "comment", GRAY),
    (Keyword, "k", "keyword", "keyword", BLUE),
    (Operator.Word, "w", "keyword", "keyword", BLUE),
    (String, "s", "string", "string", GREEN),
    (Number, "m", "number", "number", ORANGE),
    (Name.Function, "f", "function", "def", PURPLE),
    (Name.Decorator, "d", "function", "meta", PURPLE),
]
STYLE = (
    ".gb-panes{display:flex;flex-wrap:wrap;gap:.6em;margin:.5em 0}"
    f".gb-pane{{flex:1 1 400px;min-width:0;border:1px solid {GRAY}55;border-radius:4px;background:{GRAY}0f}}"
    f".gb-title{{padding:.35em .8em;font-size:.85em;border-bottom:1px solid {GRAY}55;overflow-wrap:anywhere}}"
    ".gb-code{padding:.6em 0;font:12px/1.55 var(--md-code-font-family,var(--jp-code-font-family,monospace))}"
    ".gb-line{white-space:pre-wrap;overflow-wrap:anywhere;min-height:1.55em;"
    "padding:0 .8em 0 calc(.8em + var(--i,0ch) + 4ch);text-indent:calc(-4ch - var(--i,0ch))}"
    f".gb-line.gb-lit,.gb-line[data-eq]:hover{{background:{ORANGE}30}}"
    f".gb-eq{{margin-left:1ch;padding:0 .5em;border-radius:1em;font-size:.85em;background:{BLUE}2b;"
    "white-space:nowrap;user-select:none}"
) + "".join(
    f".gb-{css}{{color:var(--md-code-hl-{site}-color,var(--jp-mirror-editor-{jupyter}-color,{other}))}}"
    for _, css, site, jupyter, other in _TOKENS
)


class Line(NamedTuple):
    """A line of source, without its `(eq: ...)` tags."""

    code: str
    tags: tuple[str, ...]  # written on this line
    equations: tuple[str, ...]  # written on any line of its statement, or of its item in a tuple


def panes(*names: str, docstrings: bool = False) -> Output:
    """Show source code in panes, side by side where there is room.

    Args:
        names: One for each pane, as `"module:function"`. Several functions of a module share a pane as
            `"module:forward,backward"`. A method is `"module:Class.method"`.
        docstrings: Whether to keep the docstrings.

    Raises:
        LookupError: if a module or a function does not exist. The message lists those that do.
    """
    if not names:
        raise TypeError("panes: give at least one name, such as 'gradbook_reference.glu:backward'")
    sources = [(name, read(name, docstrings=docstrings)) for name in names]
    rich = "".join(_pane(name, lines) for name, lines in sources)
    plain = "\n\n".join("\n".join([f"## {name}", *map(_plain, lines)]) for name, lines in sources)
    return show(Output(plain, f'<style>{STYLE}</style>\n<div class="gb-panes">\n{rich}</div>'))


def read(name: str, *, docstrings: bool = False) -> list[Line]:
    """The lines of `"module:function,function"`."""
    module, _, members = name.partition(":")
    lines: list[Line] = []
    for member in map(str.strip, members.split(",")):
        text = _file(module).read_text(encoding="utf-8")
        definitions = _definitions(ast.parse(text))
        if member not in definitions:
            raise LookupError(
                f"panes: {name!r} must be 'module:function', and {module} has {', '.join(definitions)}"
            )
        lines += [Line("", (), ()), *_lines(definitions[member], text.splitlines(), docstrings)]
    return lines[1:]


def _file(module: str) -> Path:
    package, *rest = module.split(".")
    spec = importlib.util.find_spec(package)
    for root in (spec and spec.submodule_search_locations) or []:
        stem = Path(root, *rest)
        for path in (stem.with_suffix(".py"), stem / "__init__.py"):
            if path.is_file():
                return path
    raise LookupError(f"panes: no installed package has a module {module!r}")


def _definitions(scope: ast.Module | ast.ClassDef, prefix: str = "") -> dict[str, ast.stmt]:
    found: dict[str, ast.stmt] = {}
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[prefix + node.name] = node
        if isinstance(node, ast.ClassDef) and not prefix:
            found |= _definitions(node, f"{node.name}.")
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name) and not prefix:
            found[node.targets[0].id] = node
    return found


def _span(node: ast.stmt | ast.expr) -> range:
    """The indices of a node's lines, decorators included."""
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return range(first - 1, node.end_lineno or first)


def _lines(definition: ast.stmt, file: list[str], docstrings: bool) -> list[Line]:
    span = _span(definition)
    code = dict(zip(span, textwrap.dedent("\n".join(file[i] for i in span)).split("\n"), strict=True))
    tags = {i: tuple(re.findall(r"[\w-]+", " ".join(_TAG.findall(line)))) for i, line in code.items()}
    equations, hidden = dict(tags), set[int]()
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not docstrings and ast.get_docstring(node):
            docstring = _span(node.body[0])
            hidden |= {*docstring, *([docstring.stop] if code.get(docstring.stop) == "" else [])}
        elif isinstance(node, ast.stmt) and not hasattr(node, "body"):
            for part in _parts(node):
                equations |= dict.fromkeys(part, sum((tags[i] for i in part), ()))
    return [Line(_untagged(code[i]), tags[i], equations[i]) for i in span if i not in hidden]


def _parts(statement: ast.stmt) -> list[range]:
    """The runs of lines that share their tags. Each item of a tuple that is spread over lines has its own."""
    value = getattr(statement, "value", None)
    if isinstance(value, ast.Tuple) and value.elts and value.elts[0].lineno > statement.lineno:
        return [_span(item) for item in value.elts]
    return [_span(statement)]


def _untagged(line: str) -> str:
    return _TAG.sub("", line).rstrip().removesuffix("#").rstrip() if _TAG.search(line) else line


def _plain(line: Line) -> str:
    return line.code + (f"  # (eq: {', '.join(line.tags)})" if line.tags else "")


def _pane(name: str, lines: list[Line]) -> str:
    module = name.partition(":")[0]
    role = "Reference" if "_reference" in module else "Triton" if ".fused" in module else "Source"
    rows = []
    for line, code in zip(lines, _highlight("\n".join(line.code for line in lines)), strict=False):
        indent = len(line.code) - len(line.code.lstrip())
        lit_by = f' data-eq="{" ".join(line.equations)}"' if line.equations else ""
        badges = "".join(f'<span class="gb-eq" data-eq="{tag}">{tag}</span>' for tag in line.tags)
        rows.append(f'<div class="gb-line" style="--i:{indent}ch"{lit_by}>{code}{badges}</div>\n')
    return (
        f'<div class="gb-pane" data-source="{html.escape(name)}">'
        f'<div class="gb-title"><b>{role}</b> · {module}</div>\n'
        f'<div class="gb-code tex2jax_ignore mathjax_ignore">\n{"".join(rows)}</div></div>\n'
    )


def _highlight(code: str) -> list[str]:
    rows = [""]
    for token, text in PythonLexer(stripnl=False).get_tokens(code):
        css = next((css for kind, css, *_ in _TOKENS if token in kind), None)
        for i, piece in enumerate(html.escape(text, quote=False).split("\n")):
            if i:
                rows.append("")
            rows[-1] += f'<span class="gb-{css}">{piece}</span>' if css and piece else piece
    return rows

"""What a Copy button puts on the clipboard: code that runs alone.

A block is copied without its prompts and printed results, after the imports and the earlier blocks of the
page that it needs. One that needs a name which the page never defines has no button.
"""

import ast
import builtins
import doctest
import html
import re
import symtable
from typing import NamedTuple

_BLOCK = re.compile(r'<div class="([^"]*\blanguage-(python|pycon)\b[^"]*)">(.*?</pre>)', re.DOTALL)
_ASSUMED = ("import torch", "import gradbook as gb")  # by the examples in docstrings


class _Code(NamedTuple):
    text: str
    needs: set[str]
    defines: set[str]


def prepare(page: str) -> str:
    """The page with each Python block marked for the theme, by `data-copy` or the class `no-copy`."""
    earlier = [_parse(line) for line in _ASSUMED]

    def mark(match: re.Match[str]) -> str:
        classes, language, body = match.groups()
        whole = None
        if "doc-signature" not in classes:
            text = html.unescape(re.sub(r"<[^>]+>", "", body))
            if language == "pycon":
                text = "".join(example.source for example in doctest.DocTestParser().get_examples(text))
            code = _parse(text.strip())
            whole = _alone(code, earlier)
        if whole is None:
            return f'<div class="{classes} no-copy">{body}'
        imports = [x for x in ast.parse(code.text).body if isinstance(x, ast.Import | ast.ImportFrom)]
        earlier.extend([code, *(_parse(ast.unparse(line)) for line in imports)])
        return f'<div class="{classes}" data-copy="{html.escape(whole)}">{body}'

    return _BLOCK.sub(mark, page)


def _alone(code: _Code, earlier: list[_Code]) -> str | None:
    """`code` after the latest definition of each name that it needs, or None if one has none."""
    parts, needs = [code.text], code.needs
    for other in reversed(earlier):
        if needs & other.defines:
            parts.append(other.text)
            needs = (needs - other.defines) | other.needs
    return None if needs else "\n\n".join(reversed(parts))


def _parse(text: str) -> _Code:
    needs, defines = set[str](), set[str]()
    for statement in ast.parse(text).body:
        scope = symtable.symtable(ast.unparse(statement), "<block>", "exec")
        bound = {x.get_name() for x in scope.get_symbols() if x.is_assigned() or x.is_imported()}
        # `x = f(x)` needs an earlier x, but a loop or a function may use what it binds itself.
        needs |= _globals_read(scope) - defines - (bound if hasattr(statement, "body") else set())
        defines |= bound
    return _Code(text, needs - set(dir(builtins)), defines)


def _globals_read(scope: symtable.SymbolTable) -> set[str]:
    own = {x.get_name() for x in scope.get_symbols() if x.is_referenced() and x.is_global()}
    return own.union(*map(_globals_read, scope.get_children()))

"""Placeholders for finished HTML, which is put into a page last.

Markdown and the search index see a short plain text in its place, so Markdown cannot mangle a picture,
and the index does not fill up with markup.
"""

import html
import re

_PLACEHOLDER = re.compile(r'<(div|span) data-held="(\d+)">[^<]*</\1>')
_pieces: list[str] = []


def clear() -> None:
    """Forget the pieces of the last build."""
    _pieces.clear()


def hold(markup: str, plain: str = "", tag: str = "div") -> str:
    """A placeholder for `markup`, which a search finds by `plain`."""
    _pieces.append(markup)
    return f'<{tag} data-held="{len(_pieces) - 1}">{html.escape(" ".join(plain.split()))}</{tag}>'


def release(page: str) -> str:
    """The page with every placeholder replaced."""
    return _PLACEHOLDER.sub(lambda match: _pieces[int(match[2])], page)

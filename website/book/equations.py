"""Maths, typeset when the site is built, and the links between numbered equations and lines of source."""

import html
import json
import logging
import re
from collections.abc import Iterable, Sequence

from mkdocs.structure.toc import AnchorLink

from book import held, vendor

_log = logging.getLogger("mkdocs.hooks.book")

_MATHS = re.compile(
    r'(?:<!-- eq: (?P<names>[^>]*?) -->\s*)?<div class="arithmatex">\\\[(?P<display>.*?)\\\]</div>'
    r'|<span class="arithmatex">\\\((?P<inline>.*?)\\\)</span>(?P<stop>[.,;:?)]*)',
    re.DOTALL,
)
_NUMBER = re.compile(r"\\tag\{(\d+)\}")
_MENTION = re.compile(r"<(code|h\d)\b.*?</\1>|data-held=[^<]*|(?<=[\s>])\((?P<number>\d+)\)", re.DOTALL)
_TIED = re.compile(r'<div class="gb-equation" id="eq-(\d+)" data-eq="([^"]+)"[^>]*>(.*?</div>)', re.DOTALL)
_BADGE = re.compile(r'<span class="gb-eq" data-eq="([^"]+)">[^<]*</span>')
_PANES = re.compile(r'(<section class="gb-source">)(.*?</section>)', re.DOTALL)
_SHORT = 30  # characters of TeX: a formula this short fits on a phone without a line break


def typeset(page: str, name: str) -> str:
    """The page with its TeX typeset. A formula that KaTeX refuses fails a strict build."""
    matches = list(_MATHS.finditer(page))
    formulas = [(part, match["display"] is not None) for match in matches for part in _parts(match)]
    rendered = iter(_render(formulas, name))
    numbers = {number for match in matches for number in _NUMBER.findall(_tex(match))}

    def link(match: re.Match[str]) -> str:
        number = match["number"]
        return f'<a class="gb-mention" href="#eq-{number}">({number})</a>' if number in numbers else match[0]

    def place(match: re.Match[str]) -> str:
        return _place(match, "".join(next(rendered) for _ in _parts(match)))

    return _MENTION.sub(link, _MATHS.sub(place, page))


def plain_titles(entries: Iterable[AnchorLink]) -> None:
    """Take the TeX delimiters out of a table of contents."""
    for entry in entries:
        entry.title = re.sub(r"\\\((.*?)\\\)", lambda match: re.sub(r"[\\{}]", "", match[1]), entry.title)
        plain_titles(entry.children)


def tie_to_panes(page: str) -> str:
    """Give each tagged line its equation's number, and put those equations above each set of panes."""
    tied = [(number, set(names.split()), formula) for number, names, formula in _TIED.findall(page)]

    def badges(match: re.Match[str]) -> str:
        return "".join(
            f'<a class="gb-eq" href="#eq-{number}">({number})</a>'
            for number, names, _ in tied
            if match[1] in names
        )

    def with_key(match: re.Match[str]) -> str:
        shown = set(_BADGE.findall(match[2]))
        key = "".join(
            f'<div class="gb-equation" data-eq="{" ".join(sorted(names))}" tabindex="0">'
            f'{formula}<span class="gb-number">({number})</span></div>'
            for number, names, formula in tied
            if names & shown
        )
        return match[1] + (f'<div class="gb-key">{key}</div>' if key else "") + _BADGE.sub(badges, match[2])

    return _PANES.sub(with_key, page)


def _tex(match: re.Match[str]) -> str:
    return html.unescape(match["inline"] if match["display"] is None else match["display"])


def _parts(match: re.Match[str]) -> list[str]:
    """A display is cut at each wide space outside any group, so that its parts can stack on a phone."""
    tex = _NUMBER.sub("", _tex(match))
    if match["display"] is None:
        return [tex]
    parts, start, depth = [], 0, 0
    for token in re.finditer(r"\\[a-zA-Z]+|\\.|[{}]", tex):
        depth += (token[0] in ("{", r"\left", r"\begin")) - (token[0] in ("}", r"\right", r"\end"))
        if token[0] == r"\qquad" and depth == 0:
            parts.append(tex[start : token.start()])
            start = token.end()
    return [*parts, tex[start:]]


def _render(formulas: Sequence[tuple[str, bool]], name: str) -> list[str]:
    results = json.loads(vendor.run("node", "typeset.js", given=json.dumps(formulas))) if formulas else []
    for (tex, _), result in zip(formulas, results, strict=True):
        if "error" in result:
            _log.warning("%s: cannot typeset %r: %s", name, tex, result["error"])
    return [result.get("html", "") for result in results]


def _place(match: re.Match[str], formula: str) -> str:
    if match["display"] is not None:
        return held.hold(_display(formula, _NUMBER.findall(_tex(match)), match["names"]))
    plain = html.unescape(re.sub(r"<[^>]+>", "", formula.partition("<annotation")[0]))
    # A browser may break a line after a formula, which would leave its full stop alone on the next.
    kind = "gb-unbroken" if len(_tex(match)) <= _SHORT else "gb-inline"
    return held.hold(f'<span class="{kind}">{formula}{match["stop"]}</span>', plain + match["stop"], "span")


def _display(formula: str, numbers: Sequence[str], names: str | None) -> str:
    body = f'<div class="gb-formula">{formula}</div>'
    if not numbers:
        return f'<div class="gb-equation">{body}</div>'
    tie = f' data-eq="{names.replace(",", "")}" tabindex="0"' if names else ""
    label = f'<span class="gb-number">({", ".join(numbers)})</span>'
    return f'<div class="gb-equation" id="eq-{numbers[0]}"{tie}>{body}{label}</div>'

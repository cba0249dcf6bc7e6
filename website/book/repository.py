"""What depends on the repository's address: `extra.repository` in mkdocs.yml, which may be empty."""

import html
import json
import posixpath
import re
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError

_FILE_LINK = re.compile(r"\[([^\[\]]+)\]\((\.\./[^)\s]+|\w+\.ipynb)\)")
_NEEDS = "This notebook needs the `gradbook` package and matplotlib. A GPU is optional."
_FROM_A_CLONE = (
    'In a clone of the repository, run `pip install ".[lessons]"`.\n\n'
    "On Colab, first build a wheel in the clone, with `pip wheel --no-deps .`. Upload it in the Files pane, "
    "and run `%pip install gradbook-*.whl` in a new cell."
)


def address(config: MkDocsConfig) -> str:
    """Such as "https://github.com/OWNER/NAME", or "" if it is not known."""
    url = str(config.extra.get("repository") or "").strip().rstrip("/").removesuffix(".git")
    if url and not re.fullmatch(r"https://[\w.-]+(:\d+)?(/[\w.~-]+)+", url):
        raise PluginError(f"REPOSITORY_URL is {url!r}, but must be a web address: https://HOST/OWNER/NAME")
    return url


def colab(url: str, notebook: str) -> str:
    """A link that opens a lesson on Colab, and the line to run there first. Colab reads from GitHub only."""
    if not url.startswith("https://github.com/"):
        return ""
    link = f"https://colab.research.google.com/github/{url.removeprefix('https://github.com/')}"
    return (
        f'<p class="gb-colab"><a href="{link}/blob/main/lessons/{notebook}">Open it in Colab</a>, '
        f"and there run this first: <code>{html.escape(_pip(url))}</code></p>"
    )


def download(notebook: bytes, url: str) -> str:
    """The notebook, with cells after its first that say how to install what it needs."""
    data = json.loads(notebook)
    for cell in data["cells"]:
        if cell["cell_type"] == "markdown":
            cell["source"] = _without_a_clone("".join(cell["source"]), url)
    how = f"On Colab or anywhere else, the next cell installs them from {url}." if url else _FROM_A_CLONE
    added: list[dict[str, Any]] = [{"cell_type": "markdown", "source": f"**Setup.** {_NEEDS} {how}"}]
    if url:
        code = f'import importlib.util\n\nif not importlib.util.find_spec("gradbook"):\n    {_pip(url)}'
        added.append({"cell_type": "code", "source": code, "outputs": [], "execution_count": None})
    data["cells"][1:1] = [cell | {"id": f"setup-{i}", "metadata": {}} for i, cell in enumerate(added)]
    return json.dumps(data, indent=1, ensure_ascii=False) + "\n"


def _without_a_clone(markdown: str, url: str) -> str:
    """Links to the repository's other files go to GitHub if it is there. Otherwise only their text stays."""

    def rewrite(link: re.Match[str]) -> str:
        path = posixpath.normpath(f"lessons/{link[2]}")
        return f"[{link[1]}]({url}/blob/main/{path})" if url.startswith("https://github.com/") else link[1]

    return _FILE_LINK.sub(rewrite, markdown)


def _pip(url: str) -> str:
    return f"%pip install --quiet git+{url} matplotlib"

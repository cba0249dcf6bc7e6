"""The repository's address: used where it is known, and never invented."""

import json
import re
from types import SimpleNamespace

import pytest

from site_tools import ROOT, need_modules

need_modules("mkdocs", "nbformat", "IPython")
import nbformat  # noqa: E402
from IPython.core.inputtransformer2 import TransformerManager  # noqa: E402
from mkdocs.exceptions import PluginError  # noqa: E402

from book import repository  # noqa: E402

NOTEBOOK = ROOT / "lessons/04_swiglu.ipynb"
GITHUB = "https://github.com/OWNER/NAME"


def address(given):
    return repository.address(SimpleNamespace(extra={"repository": given}))


@pytest.mark.parametrize("given", [GITHUB, f"{GITHUB}/", f"{GITHUB}.git", f" {GITHUB}\n"])
def test_an_address_may_be_pasted_in_any_usual_form(given):
    assert address(given) == GITHUB


@pytest.mark.parametrize("given", ["git@github.com:OWNER/NAME.git", "OWNER/NAME", f'{GITHUB}"><b>'])
def test_anything_else_is_refused(given):
    with pytest.raises(PluginError, match="must be a web address"):
        address(given)


def test_only_github_gets_a_colab_link():
    assert "/github/OWNER/NAME/blob/main/lessons/04_swiglu.ipynb" in repository.colab(GITHUB, NOTEBOOK.name)
    assert repository.colab("https://example.org/OWNER/NAME", NOTEBOOK.name) == ""
    assert repository.colab(address(None), NOTEBOOK.name) == ""


def test_without_an_address_a_download_names_none():
    text = repository.download(NOTEBOOK.read_bytes(), "")
    nbformat.validate(json.loads(text))
    setup = json.loads(text)["cells"][1]["source"]
    assert "pip install" in setup and "Colab" in setup and "http" not in setup


def test_a_download_has_no_link_that_needs_a_clone():
    for lesson in NOTEBOOK.parent.glob("*.ipynb"):
        for url in ("", GITHUB):
            cells = json.loads(repository.download(lesson.read_bytes(), url))["cells"]
            prose = "".join(cell["source"] for cell in cells if cell["cell_type"] == "markdown")
            assert not re.findall(r"\]\((?!https://)[^)\s]*\.(?:md|py|ipynb)", prose), lesson.name
    with_address, without = (repository.download(NOTEBOOK.read_bytes(), url) for url in (GITHUB, ""))
    assert f"[*tile*]({GITHUB}/blob/main/docs/glossary.md#the-gpu)" in with_address
    assert f"[lesson 03]({GITHUB}/blob/main/lessons/03_gpu.ipynb)" in with_address
    assert "That part is its *tile*." in without


@pytest.mark.parametrize("installed", [False, True])
def test_with_one_it_installs_the_package_if_that_is_missing(installed, monkeypatch):
    notebook = json.loads(repository.download(NOTEBOOK.read_bytes(), GITHUB))
    nbformat.validate(notebook)
    code, magics = TransformerManager().transform_cell(notebook["cells"][2]["source"]), []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: installed)
    exec(code, {"get_ipython": lambda: SimpleNamespace(run_line_magic=lambda *line: magics.append(line))})
    assert magics == [("pip", f"install --quiet git+{GITHUB} matplotlib")] * (not installed)

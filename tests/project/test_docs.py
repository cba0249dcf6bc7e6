"""Every example that a reader may copy: those in docstrings, in the manual and in the README."""

import doctest
import importlib
import inspect
import re
import shlex

import pytest
import torch

import gradbook as gb
import gradbook.hf
import gradbook.parallel
from gradbook import cli
from site_tools import ROOT, need_modules

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+? -->\s+)?^```(python|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
PUBLIC = [
    getattr(module, name)
    for module in (gb, gb.nn, gradbook.hf, gradbook.parallel)
    for name in module.__all__
    if name not in ("nn", "optim")
]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def read(page):
    return page.read_text(encoding="utf-8")


def passes(test):
    report = []
    failed, tried = doctest.DocTestRunner(optionflags=FLAGS).run(test, out=report.append, clear_globs=False)
    assert not failed, "".join(report)
    return tried


@pytest.mark.parametrize(
    "module",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts[1:]).removesuffix(".__init__")
        for path in sorted([*ROOT.glob("kernels/**/*.py"), *ROOT.glob("reference/**/*.py")])
        if ">>> " in read(path)
    ],
)
def test_the_examples_in_docstrings(module):
    if module.startswith(("gradbook.fused", "gradbook.ops.core.launch", "gradbook.lab.contract")):
        pytest.importorskip("triton")
    tests = doctest.DocTestFinder().find(importlib.import_module(module), globs={"torch": torch, "gb": gb})
    assert sum(map(passes, tests)) > 0


@pytest.mark.parametrize(
    "public",
    [x for x in PUBLIC if not (inspect.isclass(x) and not hasattr(x, "forward"))],
    ids=lambda x: x.__name__,
)
def test_each_public_function_and_module_has_an_example(public):
    assert "Examples:" in public.__doc__ and ">>> " in public.__doc__
    assert inspect.isclass(public) or "Raises:" in public.__doc__


@each([page for page in PAGES if BLOCK.search(read(page))])
def test_the_python_in_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    text, names = read(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        excuse, language, code = block.groups()
        line = text.count("\n", 0, block.start(3))
        if language == "python":
            compiled = compile("\n" * line + code, str(page), "exec")
        if excuse:
            continue
        if "transformers" in code:
            need_modules("transformers")
        if language == "python":
            exec(compiled, names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), line)
            assert passes(test) > 0
            names = test.globs


def test_every_gradbook_command_in_the_pages_is_one_that_it_takes():
    commands = {
        command
        for page in PAGES
        for command in re.findall(r"(?:^|`)gradbook ((?:verify|bench)\b[^`\n]*)", read(page), re.MULTILINE)
    }
    assert len(commands) > 5
    for command in commands:
        cli._parser().parse_args(shlex.split(command, comments=True))


def test_the_readme_links_to_every_page_and_to_nothing_else():
    targets = set(re.findall(r'(?:\]\(|src=")([^)"#]+)', read(ROOT / "README.md")))
    assert [target for target in targets if not (ROOT / target).exists()] == []
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - targets == {"docs/index.md"}

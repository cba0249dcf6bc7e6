"""What the tests of the site, the manual and the installation share."""

import functools
import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def lacking(what):
    """Skip the test; but in CI, where everything is meant to be installed, fail it."""
    if os.environ.get("GRADBOOK_NO_SKIP"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}", allow_module_level=True)


def need_modules(*names):
    # Asking the import hooks for pip turns off setuptools' distutils, which inductor needs in later tests.
    if missing := [name for name in names if PathFinder.find_spec(name) is None]:
        lacking(", ".join(missing))


def need_program(*names):
    """The path of the first of these that is on PATH."""
    return next(filter(None, map(shutil.which, names)), None) or lacking(f"{names[0]} on PATH")


def run(*command, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


@functools.cache
def built_site(scratch):
    """The folder of the site: the one that `make test` has just built, or else a new strict build."""
    if given := os.environ.get("GRADBOOK_SITE"):
        return Path(given)
    need_modules("mkdocs", "material", "mkdocstrings", "matplotlib")
    need_program("npm")
    folder = scratch / "site"
    sources = os.pathsep.join(str(ROOT / name) for name in ("kernels", "reference"))
    env = os.environ | {"PYTHONPATH": sources}
    run(sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder, cwd=ROOT, env=env)
    return folder


def page_paths():
    """The address of each page, from the site's root."""
    manual = [
        path.relative_to(ROOT / "docs").with_suffix("").as_posix() for path in ROOT.glob("docs/**/*.md")
    ]
    lessons = [f"lessons/{path.stem}" for path in ROOT.glob("lessons/*.ipynb")]
    return sorted(f"{name}/".removeprefix("index/") for name in manual + lessons)

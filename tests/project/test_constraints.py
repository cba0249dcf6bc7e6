"""`make` installs the versions that were tested, so another package's release cannot break it."""

import re
import runpy
import shutil
import subprocess
import tomllib
from email import message_from_string
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from site_tools import ROOT, need_program, run

LINES = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
PINS = [line.partition("; python_full_version >= ")[0] for line in LINES if not line.startswith("#")]
VERSIONS = {canonicalize_name(pin.partition("==")[0]): pin.partition("==")[2] for pin in PINS}

# In place of .venv's Python: it prints the constraints that an install and its build would get.
PYTHON = """#!/bin/sh
cmp "$PIP_CONSTRAINT" "$PIP_BUILD_CONSTRAINT" && cat "$PIP_CONSTRAINT"
"""


def test_each_line_is_one_public_version():
    """No address, path or option, and no local version such as +cu130, which only some platforms have."""
    assert [pin for pin in PINS if not re.fullmatch(r"[\w.-]+==\d[\w.]*", pin)] == []
    assert "gradbook" not in VERSIONS


def test_every_requirement_is_pinned_within_its_range():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    project = settings["project"]
    extras = project["optional-dependencies"].values()
    for group in (settings["build-system"]["requires"], project["dependencies"], *extras):
        for required in map(Requirement, group):
            assert VERSIONS[canonicalize_name(required.name)] in required.specifier, required


def test_the_manual_has_a_row_for_them():
    releases = [".".join(VERSIONS[name].split(".")[:2]) for name in ("torch", "triton", "transformers")]
    assert f"| {' | '.join(releases)} |" in (ROOT / "docs/install.md").read_text(encoding="utf-8")


@pytest.fixture
def make(tmp_path, monkeypatch):
    """The command that runs the Makefile in a folder of its own, where nothing is really installed."""
    for name in ("VERSIONS", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    (programs / "pip").touch()
    (programs / "python").touch(0o755)
    (programs / "python").write_text(PYTHON, encoding="utf-8")
    return need_program("make"), "--silent", "--no-print-directory", "--directory", tmp_path


@pytest.mark.parametrize("target", [".venv/.runtime", ".venv/.everything"])
def test_make_installs_them_once(make, target):
    assert run(*make, target).splitlines() == LINES
    assert run(*make, target) == ""
    assert run(*make, "--what-if", "constraints.txt", target).splitlines() == LINES


def test_your_own_torch_keeps_its_triton_and_its_cuda(make):
    kept = run(*make, ".venv/.everything", "VERSIONS=own-torch").splitlines()
    assert not [pin for pin in kept if re.search("^torch==|triton|nvidia|cuda", pin)]
    assert f"transformers=={VERSIONS['transformers']}" in kept


def test_the_newest_versions_have_no_constraint(make):
    assert run(*make, ".venv/.everything", "VERSIONS=newest") == ""


@pytest.mark.parametrize(
    ("python", "marker"),
    [(">=3.11", ""), ("", ""), ("<4,>=3.11.5", '; python_full_version >= "3.11.5"')],
)
def test_a_recorded_pin_binds_only_the_pythons_that_can_install_it(python, marker):
    pin = runpy.run_path(str(ROOT / ".ci/constraints.py"))["pin"]
    metadata = message_from_string(f"Requires-Python: {python}" if python else "")
    package = SimpleNamespace(name="Some_Name", version="2.0+cpu", metadata=metadata)
    assert pin(package) == f"some-name==2.0{marker}"


def test_another_choice_is_refused(make):
    done = subprocess.run([*make, "verify", "VERSIONS=latest"], capture_output=True, text=True)
    assert done.returncode and "must be tested, own-torch or newest" in done.stderr

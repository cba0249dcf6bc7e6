"""Installed outside the checkout, the commands run, and so does a downloaded lesson.

Each environment borrows this one's packages, torch above all, but not its editable gradbook.
"""

import json
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from site_tools import ROOT, need_modules, need_program, run

LESSON = ROOT / "lessons/04_swiglu.ipynb"
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")
FROM_THE_ENVIRONMENT = """
import sys, gradbook, gradbook_reference
assert gradbook.__file__.startswith(sys.prefix) and gradbook_reference.__file__.startswith(sys.prefix)
assert sys.prefix.endswith("environment")
"""


def wheel(folder):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    """A repository of the working tree, less whatever git ignores."""
    git = need_program("git")
    run(git, "init", "--quiet", "--bare", folder)
    here = (
        git,
        "--git-dir",
        folder,
        "--work-tree",
        ROOT,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
    )
    sources = ["pyproject.toml", "README.md", "LICENSE", ".gitignore", "kernels", "reference", "results"]
    run(*here, "add", *sources, cwd=ROOT)
    run(
        *here,
        "-c",
        "commit.gpgsign=false",
        "commit",
        "--quiet",
        "--no-verify",
        "--message",
        "Snapshot",
        cwd=ROOT,
    )
    return f"git+{folder.as_uri()}"


def environment(folder):
    """The folder of its programs."""
    venv.create(folder, symlinks=os.name != "nt")
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    packages = run(programs / "python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    # The editable install is a .pth file, and Python follows none in a folder that a .pth file names.
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    Path(packages.strip(), "borrowed.pth").write_text("\n".join(borrowed), encoding="utf-8")
    return programs


@pytest.mark.parametrize(
    ("source", "rows"),
    [(wheel, ["--op", "swiglu"]), pytest.param(git_url, [], marks=pytest.mark.slow)],
    ids=["wheel", "git"],
)
def test_verify_and_a_lesson_run_outside_the_checkout(source, rows, tmp_path, monkeypatch):
    need_modules("pip", "hatchling", "nbclient", "ipykernel", "matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name in ("JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "settings"))
    programs = environment(tmp_path / "environment")
    python = programs / "python"
    assert subprocess.run([python, "-c", "import gradbook"], capture_output=True).returncode, (
        "it sees the checkout"
    )

    run(*PIP, "--python", python, "install", *OFFLINE, "--ignore-installed", source(tmp_path / "source"))
    assert "All checks passed" in run(programs / "gradbook", "verify", *rows)
    shown = run(programs / "gradbook", "bench", "--show", "--suite", "rows")
    assert "logsumexp" in shown and "Targets" not in shown
    assert not list((tmp_path / "environment").rglob("recorded/*.py")), "the targets were shipped"

    notebook = json.loads(LESSON.read_bytes())
    check = {"cell_type": "code", "id": "where", "metadata": {}, "outputs": [], "execution_count": None}
    notebook["cells"].append(check | {"source": FROM_THE_ENVIRONMENT})
    Path("lesson.ipynb").write_text(json.dumps(notebook), encoding="utf-8")
    run(python, "-c", "from nbclient.cli import main; main()", "lesson.ipynb", "--output", "ran")
    ran = Path("ran.ipynb").read_text(encoding="utf-8")
    assert "✓ Correct" in ran
    assert "measured on" in ran and "No recorded results" not in ran, "the package lacks the results"


def test_no_requirement_replaces_the_torch_or_the_triton_that_is_there():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    required = [Requirement(line) for group in groups for line in group]
    (torch,) = [x for x in required if x.name == "torch"]
    for version in "2.10.0+cu128", "2.11.0a0+nv26.2", "2.12.0+rocm7.2", "2.16.0", "3.0.0":
        assert torch.specifier.contains(version, prereleases=True)
    assert [x for x in required if "triton" in x.name] == []


@pytest.mark.parametrize(
    ("has_node", "ci", "builds"), [(True, "", True), (False, "", False), (False, "1", True)]
)
def test_make_test_skips_the_site_without_node_but_never_in_ci(has_node, ci, builds, tmp_path):
    make = need_program("make")
    if has_node:
        (tmp_path / "npm").touch(0o755)
    plan = run(make, "--dry-run", "test", cwd=ROOT, env={"PATH": str(tmp_path), "CI": ci})
    assert "pytest" in plan and ("mkdocs build" in plan) == builds and ("Skipped" in plan) != builds

"""Run tests on a copy of the source, in a fresh process. Nothing here may import gradbook."""

import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from torch.autograd.gradcheck import GradcheckError

ROOT = Path(__file__).parents[2]
PRELOAD = ["torch._dynamo", "torch.distributed.tensor", "triton", "hypothesis.strategies", "pytest"]
FAILED_CHECKS = (AssertionError, GradcheckError, pytest.fail.Exception)


def copy_to(folder):
    for name in ("kernels", "reference", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


class Outcome:
    """A pytest plugin that tells a failed check from a test that broke before it could check."""

    def __init__(self):
        self.passed, self.failed, self.broken = [], [], []

    def pytest_collectreport(self, report):
        if report.failed:
            self.broken.append(report.longreprtext)

    def pytest_runtest_makereport(self, item, call):
        if call.excinfo is None:
            self.passed += [item.nodeid] * (call.when == "call")
        elif call.when == "call" and call.excinfo.errisinstance(FAILED_CHECKS):
            self.failed.append(item.nodeid)
        elif not call.excinfo.errisinstance(pytest.skip.Exception):
            self.broken.append(f"{item.nodeid}: {call.excinfo.exconly()}")


def run(folder, tests):
    """The `Outcome` of those node ids, up to the first failure. torch is imported once for all runs."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_run, folder.resolve(), tests).result()


def _run(folder, tests):
    os.chdir(folder)
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    outcome = Outcome()
    status = pytest.main(["-x", "-q", "--tb=no", *(f"tests/{test}" for test in tests)], [outcome])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        outcome.broken.append(f"pytest ended with {status!r}")
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.startswith("gradbook") else None
        if file is not None and not Path(file).is_relative_to(folder):  # old pickles' modules have no file
            outcome.broken.append(f"{name} was imported from {file}, not from the copy")
    return outcome

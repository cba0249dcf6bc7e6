import importlib.util
import os

import pytest

if importlib.util.find_spec("transformers") is None and not os.environ.get("GRADBOOK_NO_SKIP"):
    collect_ignore_glob = ["test_*.py"]  # in CI they are collected, and fail on their imports


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps its precision and device for the whole process."""
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)

import contextlib

import pytest
import torch

from gradbook.lab.tape import tapes_for_graphs


@pytest.fixture
def graphs():
    """CUDA's graphs on a GPU. Elsewhere, tapes, which bake in what those would."""
    with contextlib.nullcontext() if torch.cuda.is_available() else tapes_for_graphs():
        yield

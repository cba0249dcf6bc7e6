import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

import gradbook as gb
from gradbook.backends import HAS_TRITON

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

HAS_GPU = torch.cuda.is_available()
torch.backends.cudnn.allow_tf32 = False  # or a float32 convolution rounds its operands to 11 bits
sys.modules["fla"] = None  # a stock hybrid would run its kernels, which are too coarse to compare with


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def spare_the_gpu():
    """Hands back what a large test took, which other workers may need."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


def _use(code):
    if code == "reference":
        name, device = "reference", "cpu"
    elif not HAS_TRITON:
        pytest.skip("needs Triton")
    else:
        name, device = ("triton", "cuda") if HAS_GPU else ("interpret", "cpu")
    with gb.backend(name):
        yield torch.device(device)


@pytest.fixture(params=["reference", "kernel"])
def device(request):
    """Runs a test on the reference and on the Triton kernels, and gives the device for its tensors.

    The kernel is compiled where there is a GPU, and interpreted elsewhere.
    """
    yield from _use(request.param)


@pytest.fixture
def kernel_device():
    """As `device`, for the Triton kernels alone."""
    yield from _use("kernel")

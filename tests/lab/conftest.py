import pytest

from gradbook.lab import gpu


@pytest.fixture
def no_gpu():
    """For tests of what the lab shows on a machine without one."""
    with gpu.unused():
        yield

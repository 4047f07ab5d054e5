import importlib.util

import pytest

from harness import emulation

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def chip():
    """Switch to another chip for one test."""
    yield emulation.install
    emulation.install("rocm", "gfx942")

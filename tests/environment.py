"""For the tests that start other processes."""

import os
from pathlib import Path

ROOT = Path(__file__).parent.parent
CLEAN_ENV = {
    name: value
    for name, value in os.environ.items()
    if name != "TRITON_INTERPRET" and not name.startswith("PYTEST_")
}

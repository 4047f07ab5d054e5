"""Judge kernels against a reference. These names are the public interface."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from harness.core.public import MODULES

if TYPE_CHECKING:
    from harness.backends.cuda import load_cuda
    from harness.backends.draft import add_draft_model
    from harness.backends.packages.importing import import_kernel
    from harness.core.chips import Accelerator
    from harness.core.errors import Unsupported
    from harness.core.words import (
        BlockTable,
        In,
        InOut,
        Lengths,
        Offsets,
        OneOf,
        Out,
        Slots,
    )
    from harness.ops.declared.decorator import operation
    from harness.runtime.backend import Backend
    from harness.tools.example.assertion import assert_conforms

__all__ = [
    "Accelerator", "Backend", "BlockTable", "In", "InOut", "Lengths", "Offsets", "OneOf", "Out",
    "Slots", "Unsupported", "add_draft_model", "assert_conforms", "import_kernel", "load_cuda",
    "operation",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import each name at its first use, so that the command line starts without torch."""
    if name not in MODULES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(MODULES[name]), name)
    except ModuleNotFoundError as error:
        package = sys.modules.get(str(error.name).partition(".")[0])
        if package is None or package.__name__ not in ("reference", "reports"):
            raise
        advice = f"hides the harness's own `{package.__name__}`. Rename it."
        raise ImportError(f"{package.__file__} {advice}") from None

"""Judge a backend's kernels against the reference. These two names are the public interface."""

from harness.backend import Backend
from harness.errors import Unsupported

__all__ = ["Backend", "Unsupported"]

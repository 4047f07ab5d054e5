"""Judge a backend's kernels against the reference. These three names are the public interface."""

from collections.abc import Callable
from typing import Any

from harness.backend import Backend
from harness.errors import Unsupported

__all__ = ["Backend", "Unsupported", "add_draft_model"]


def add_draft_model(backend: Backend, model: Callable[..., Any] | None = None) -> None:
    """Implement `draft_step` with the kernels that `backend` has so far, and the reference's.

    `model` is a subclass of `reference.draft.model.DraftModel`. The default is NVIDIA's binding.
    """
    from harness.backends.draft import register  # late, so that the command starts without torch

    register(backend, model)

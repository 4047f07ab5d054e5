"""What the adapters for vendors' packages share."""

import importlib
import importlib.metadata
import warnings
from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor

from harness.emulation.driver import StandIn
from harness.errors import BadInput

INTERPRETED: bool = triton.knobs.runtime.interpret
EMULATED = isinstance(triton.runtime.driver.active, StandIn)  # interpreted, or only compiled
ON_AMD: bool = triton.runtime.driver.active.get_current_target().backend == "hip"


class Package:
    def __init__(self, distribution: str, tested: str) -> None:
        self.name, self.tested = distribution, tested
        self.version = importlib.metadata.version(distribution)
        if self.version.partition("+")[0] != tested:
            warnings.warn(
                f"{distribution} is {self.version}, but its adapter and known failures are for "
                f"{tested}.",
                stacklevel=2,
            )

    def entry_point(self, module: str, name: str) -> Any:
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise BadInput(
                f"cannot get {module}.{name} from {self.name} {self.version}: {error}. "
                f"The adapter is for {self.tested}, which `make vendors` installs."
            ) from None


def on_dense_states(
    chunked: Callable[[Tensor], tuple[Tensor, Tensor]],
    state: Tensor,
    slots: Tensor,
    has_initial_state: Tensor,
    live: Tensor,
    out: Tensor,
) -> None:
    """Run a chunked kernel that knows no slots: it takes a state per sequence, and returns them."""
    initial = state[slots].where((live & has_initial_state)[:, None, None, None], 0)
    result, final = chunked(initial)
    out.copy_(result[0])
    state[slots[live]] = final[live].to(state.dtype)

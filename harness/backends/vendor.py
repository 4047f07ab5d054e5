"""Import from a vendor's package: as it is on a device, and with import stubs in emulation."""

import importlib
import importlib.metadata
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
import triton

from harness import emulation
from harness.backends.import_stubs import ImportStubs
from harness.core.errors import BadInput, OtherPlatform
from harness.emulation.graphs.locations import devices_as_gpu
from harness.emulation.triton.driver import EmulatedDriver

# Ascend's Triton is from before `knobs`, and too old to be emulated.
INTERPRETED: bool = hasattr(triton, "knobs") and triton.knobs.runtime.interpret
EMULATED = isinstance(triton.runtime.driver.active, EmulatedDriver)  # interpreted, or only compiled
ON_AMD: bool = triton.runtime.driver.active.get_current_target().backend == "hip"
ARCH = triton.runtime.driver.active.get_current_target().arch  # such as 90 or "gfx942"
SM: int = ARCH if isinstance(ARCH, int) else 0  # NVIDIA's compute capability


def chip() -> Any:
    platform, _ = emulation.emulated_chip() or ("", "")
    if platform not in ("cuda", "rocm") and not torch.cuda.is_available():
        raise OtherPlatform("its kernels are for cuda and rocm. Add --platform rocm.")
    return torch.cuda.get_device_properties(0)


class Package:
    """An installed package, and the version that its adapter was `tested` with."""

    def __init__(self, distribution: str, tested: str, stubs: ImportStubs) -> None:
        self.name, self.tested, self.stubs = distribution, tested, stubs
        self.version = importlib.metadata.version(distribution)
        if self.version.partition("+")[0] != tested:
            warnings.warn(
                f"{distribution} is {self.version}, but its adapter and known failures are for "
                f"{tested}.",
                stacklevel=2,
            )

    def with_stubs(self, modules: tuple[str, ...]) -> "Package":
        wider = copy(self)
        wider.stubs = replace(self.stubs, stubbed=self.stubs.stubbed + modules)
        return wider

    def import_from(self, module: str, name: str) -> Any:
        try:
            with self.stubs.active() if EMULATED else nullcontext():
                return attrgetter(name)(importlib.import_module(module))
        except (ImportError, AttributeError) as error:
            raise BadInput(
                f"cannot get {module}.{name} from {self.name} {self.version}: {error}. "
                + self._remedy(error, module)
            ) from None

    def _remedy(self, error: Exception, module: str) -> str:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        own = {*self.stubs.vendors, module.partition(".")[0]}
        if not missing or missing.partition(".")[0] in own:
            return f"The adapter is for {self.tested}, which `make vendors` installs."
        if not EMULATED:
            return (
                "On a device it needs its own dependencies, which `make vendors` leaves out. "
                f"Run `pip install {self.name}=={self.tested}`."
            )
        return f"Install {missing}, or if the kernel does not use it, add stub=[{missing!r}]."

    @contextmanager
    def as_on_a_device(self) -> Iterator[None]:
        """Decorate a call that imports lazily, or that takes another branch for CPU tensors."""
        with ExitStack() as stack:
            if EMULATED:
                stack.enter_context(self.stubs.active())
                stack.enter_context(patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False))
                stack.enter_context(devices_as_gpu(self.stubs.vendors))
            yield

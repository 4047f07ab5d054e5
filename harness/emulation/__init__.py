"""A GPU on the host: two interpreters, a memory checker, and graph capture.

One runs Triton's source, and is Triton's own with corrections. The other runs PTX.

Every patch of Triton's internals is in this package, and none is applied on a real device.
"""

import importlib.util
import os
import sys

from harness.core.errors import BadInput
from harness.emulation.building import host_compiler

OLDEST_TRITON = (3, 6)

_installed_for: tuple[str, str] | None = None  # for the source interpreter
_chip: tuple[str, str] | None = None
_runs_kernels = True


def emulated_chip() -> tuple[str, str] | None:
    """The platform and the architecture that this process emulates, if any."""
    return _chip


def only_compile(platform: str, arch: str) -> None:
    """For a process in which kernels are compiled for a chip, and none is run."""
    global _chip, _runs_kernels
    _chip, _runs_kernels = (platform, arch), False


def runs_kernels() -> bool:
    return _runs_kernels


def is_active() -> bool:
    """Whether this process has an emulated chip, to run kernels on or to compile them for."""
    driver = sys.modules.get(f"{__name__}.triton.driver")
    return driver is not None and driver.EmulatedDriver.any_installed


def take_over(platform: str, arch: str) -> None:
    """`install`, for a process that may have imported Triton and defined kernels already."""
    os.environ["TRITON_INTERPRET"] = "1"
    install(platform, arch)
    if _installed_for is not None:
        from harness.emulation.triton.adoption import adopt_kernels

        adopt_kernels()


def install(platform: str, arch: str, compiled: bool = False) -> None:
    """Interpret all of this process's kernels from now on, by the rules of one chip.

    Triton's run as PTX if `compiled`, and otherwise as source. Call this before anything imports
    Triton, which need not be installed.
    """
    global _chip
    _chip = platform, arch
    if importlib.util.find_spec("triton") is not None:
        (_interpret_ptx if compiled else _interpret_source)(platform, arch)


def _interpret_ptx(platform: str, arch: str) -> None:
    if os.environ.pop("TRITON_INTERPRET", "0") not in ("", "0") and "triton" in sys.modules:
        raise BadInput(
            "Triton was imported with TRITON_INTERPRET set, so it cannot compile. Unset it."
        )
    host_compiler()  # now, so that a missing one stops the run with one message
    if too_old := _too_old():
        raise BadInput(f"{too_old}. Install 3.6 or newer.")
    from harness.emulation.triton import compiled

    compiled.install(platform, arch)


def _too_old() -> str | None:
    import triton  # late, because Triton reads TRITON_INTERPRET on import

    is_too_old = tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST_TRITON
    return f"Triton {triton.__version__} is too old to emulate" if is_too_old else None


def _interpret_source(platform: str, arch: str) -> None:
    global _installed_for
    if _installed_for == (platform, arch):
        return
    if _installed_for is None and "triton" in sys.modules and not os.getenv("TRITON_INTERPRET"):
        raise BadInput(
            "Triton was imported before the emulator could start, probably by a pytest plugin or "
            "a conftest.py. Use `harness run`, or set TRITON_INTERPRET=1."
        )
    os.environ["TRITON_INTERPRET"] = "1"
    if reason := _too_old():
        if platform != "npu":
            raise BadInput(f"{reason}. Install 3.6 or newer.")
        from harness.emulation.triton.driver import decline_launches

        decline_launches(platform, arch, reason)  # Ascend has no newer one to install.
        return
    from harness.emulation.triton import call_cache, language, launch, libdevice, reductions
    from harness.emulation.triton.chip_rules import select_chip

    if _installed_for is None:
        for module in (language, reductions, call_cache, libdevice, launch):
            module.install()
    select_chip(platform, arch)
    call_cache.clear()
    _installed_for = (platform, arch)

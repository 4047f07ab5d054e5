"""The platforms and their chips. This file needs no torch."""

import re
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import NamedTuple

from harness.core.errors import BadInput

ENTRY_POINTS = "dspark_conformance.platforms"


@dataclass(frozen=True)
class Accelerator:
    """A platform. A package adds one by naming it in an entry point.

    device: torch's type for it, such as "xpu". Its module must work as `torch.cuda` does.
    archs: the chips that can be emulated, the default first.
    module: what to import so that torch knows the device.
    driver_files: that exist where the driver is installed, so that a broken device is not emulated.
    """

    device: str
    archs: tuple[str, ...]
    module: str | None = None
    driver_files: tuple[str, ...] = ()


_BUILT_IN = {
    "cuda": Accelerator(
        "cuda", ("sm_90", "sm_80", "sm_100"), None, ("/dev/nvidiactl", "/proc/driver/nvidia")
    ),
    "rocm": Accelerator("cuda", ("gfx942", "gfx950"), None, ("/dev/kfd",)),
    "npu": Accelerator(
        "npu", ("Ascend910B",), "torch_npu", ("/dev/davinci_manager", "/usr/local/Ascend/driver")
    ),
}
_ADDED = {entry.name: entry for entry in entry_points(group=ENTRY_POINTS) if entry.name != "cpu"}
ACCELERATORS = tuple({**_BUILT_IN, **_ADDED})
PLATFORMS = ("cpu", *ACCELERATORS)


def accelerator(name: str) -> Accelerator:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    source = _ADDED[name].value
    try:
        found = _ADDED[name].load()
    except Exception as error:
        raise BadInput(f"platform {name!r} fails to load from {source}: {error!r}") from None
    if not isinstance(found, Accelerator) or isinstance(found.archs, str) or not found.archs:
        raise BadInput(f"{source} must be a harness.Accelerator, with a tuple of `archs`.")
    return found


def has_fp8(arch: str) -> bool:
    """Ascend's chips have it from the 950 on, whose earlier name was 910_95."""
    return not re.match(r"Ascend(310|910(?!_95))", arch)


class Resources(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one program can have


MAX_THREADS = 1024  # of one program, on every chip
RESOURCES = {
    "sm_80": Resources(108, 163 * 1024),
    "sm_90": Resources(132, 227 * 1024),
    "sm_100": Resources(148, 227 * 1024),
    "gfx942": Resources(304, 64 * 1024),
    "gfx950": Resources(256, 160 * 1024),
}

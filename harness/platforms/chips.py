"""The platforms and their chips. This file needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vendor:
    archs: tuple[str, ...]  # those that can be emulated, the default first
    driver_signs: tuple[str, ...]  # files that exist where the driver is installed


VENDORS = {
    "cuda": Vendor(("sm_90", "sm_80", "sm_100"), ("/dev/nvidiactl", "/proc/driver/nvidia")),
    "rocm": Vendor(("gfx942", "gfx950"), ("/dev/kfd",)),
    "npu": Vendor(("Ascend910B",), ("/dev/davinci_manager", "/usr/local/Ascend/driver")),
}
PLATFORMS = ("cpu", *VENDORS)

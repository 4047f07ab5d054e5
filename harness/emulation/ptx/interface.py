"""The core, and what Python gives it. core/interface.h describes the same fields, in order."""

import ctypes
from ctypes import POINTER, Structure, c_int16, c_int32, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path

from harness.emulation.building import built, contents, digest, host_compiler, run_tool

CORE = Path(__file__).with_name("core")
WARP, ALL_LANES, NONE = 32, 0xFFFFFFFF, -1
SPACES = ("global", "shared", "local", "param", "generic")
SPACE_SHIFT, SHARED_START = 56, 1024
SPECIAL_REGISTERS = (
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *("%warpid", "%dynamic_smem_size"),
)
# Arithmetic is exactly as written: integers wrap, and no product is fused with a sum.
FLAGS = (
    *("-O3", "-march=native", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-semantic-interposition"),
    "-fno-tree-loop-distribute-patterns",  # memcpy's narrow stores would stall the next wide load.
)

Event = IntEnum(
    "Event",
    "NOTHING JUDGED LACKING TRAPPED MISALIGNED OUTSIDE SHARED_RACE IN_FLIGHT UNWRITTEN IDLE_LANE "
    "STUCK BETWEEN_BLOCKS BETWEEN_WARPS OUT_OF_MEMORY",
    start=0,
)


def _fields(*groups: tuple[str, type]) -> list[tuple[str, type]]:
    return [(name, kind) for names, kind in groups for name in names.split()]


class Instruction(Structure):
    _fields_ = _fields(
        ("run operands", c_void_p),
        ("guard guard_flip members", c_int32),
        ("moves_lanes formulas", c_int16),
    )


class Region(Structure):
    _fields_ = _fields(
        ("start run allocation_start allocation_stop", c_uint64),
        ("axes", POINTER(c_uint64)),
        ("axis_count is_writable may_conflict number", c_int32),
        ("loaded stored", c_uint64),
    )


class Site(Structure):
    _fields_ = _fields(("instruction warp", c_int32), ("block", c_uint32), ("access", c_int32))


class CoreReport(Structure):
    _fields_ = _fields(("event space", c_int32), ("address size", c_uint64), ("site other", Site))


Judge = ctypes.CFUNCTYPE(c_void_p, POINTER(Site), POINTER(Region), c_uint64, c_int32)


class CoreLaunch(Structure):
    _fields_ = _fields(
        ("code", POINTER(Instruction)),
        ("origins", POINTER(c_int32)),
        ("registers parameters", ctypes.c_char_p),
        ("regions", POINTER(Region)),
        ("judge", Judge),
        ("instruction_count register_bytes parameter_bytes region_count", c_uint32),
        ("shared_bytes dynamic_shared_bytes local_bytes granule", c_uint32),
        ("grid block", c_uint32 * 3),
        ("most_resident garbage", c_uint32),
        ("order counts_costs blocks_synchronize", c_int32),
        ("instructions accesses sectors bank_conflicts", c_uint64),
        ("fault conflict undefined", CoreReport),
    )


@cache
def build_key() -> str:
    """The compiler's own macros tell its version, and what this processor can do."""
    macros = run_tool(host_compiler(), *FLAGS, "-E", "-dM", "-x", "c", "-")
    in_handlers = contents([CORE / "numbers.h", CORE / "instruction.h"])
    return digest(sorted(macros.splitlines()), FLAGS, in_handlers)


@cache
def core_file() -> Path:
    def make(folder: Path) -> None:
        # Handlers ask for it by this name, and so get whichever build is loaded.
        options = "-std=gnu++17", *FLAGS, "-Wl,-soname,ptx-core.so"
        run_tool(host_compiler(), *options, CORE / "scheduler.cpp", "-o", folder / "core.so")

    return built("core", (build_key(), contents(CORE.iterdir())), make) / "core.so"


@cache
def core() -> ctypes.CDLL:
    return ctypes.CDLL(str(core_file()))


def address_of_function(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], c_void_p).value or 0

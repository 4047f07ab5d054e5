"""What the stand-in for the CUDA runtime asks of Python: to launch, allocate, copy and wait."""

import ctypes
import math
import os
import sys
import traceback
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from harness import emulation
from harness.core.chips import MAX_THREADS, RESOURCES
from harness.core.errors import CannotEmulate
from harness.core.findings import finding
from harness.core.frames import backend_line
from harness.emulation.cuda_host.tensors import RECENT
from harness.emulation.graphs import recorder
from harness.emulation.memory import checker
from harness.emulation.memory.checker import Access, Order
from harness.emulation.memory.views import View
from harness.emulation.ptx.kernel import PtxKernel
from harness.emulation.ptx.launch import GARBAGE, KernelLaunch, launch

CURRENT_STREAM = 0xC0DA0  # Any handle will do but the default stream's, which is 0.
DEFAULT_SHARED_BYTES = 48 * 1024
FindKernel = Callable[[str, int], PtxKernel]  # by its mangled name, and its fat binary's address


class RegisteredKernel(ctypes.Structure):
    _fields_ = (
        *(("library", c_char_p), ("name", c_char_p)),
        *(("image", c_void_p), ("most_shared_bytes", c_int)),
    )


_KERNEL, _SIZES = POINTER(RegisteredKernel), POINTER(c_uint)
_SIGNATURES: dict[str, list[Any]] = {
    "launch": [_KERNEL, _SIZES, _SIZES, POINTER(c_void_p), c_size_t, c_void_p],
    "describe": [_KERNEL, POINTER(c_int), POINTER(c_size_t)],
    "allocate": [POINTER(c_void_p), c_size_t, c_int],
    "free": [c_void_p],
    "fill": [c_void_p, c_int, c_size_t, c_void_p],
    "copy": [c_void_p, c_void_p, c_size_t, c_void_p],
    "synchronize": [],
    "note_tensor": [c_void_p],
    "lacks": [c_char_p],
    "is_capturing": [],
}


class Host(ctypes.Structure):
    _fields_ = (
        *((name, CFUNCTYPE(c_int, *arguments)) for name, arguments in _SIGNATURES.items()),
        *((name, c_void_p) for name in ("current_stream", "libtorch")),
        *((name, c_int) for name in ("capability", "multiprocessors", "shared_bytes")),
    )


class HostCalls:
    def __init__(self, runtime: ctypes.CDLL, arch: str) -> None:
        self.arch = arch
        self.libraries: dict[Path, FindKernel] = {}
        host = self._host = Host.in_dll(runtime, "host")
        for name, arguments in _SIGNATURES.items():
            method = recorder.is_capturing if name == "is_capturing" else _kept(getattr(self, name))
            setattr(host, name, CFUNCTYPE(c_int, *arguments)(method))
        libtorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
        host.current_stream, host.libtorch = CURRENT_STREAM, libtorch._handle
        host.capability = int(arch.removeprefix("sm_"))
        host.multiprocessors, host.shared_bytes = RESOURCES[arch]

    def launch(
        self, registered: Any, grid: Any, block: Any, arguments: Any, shared_bytes: int,
        stream: int | None,
    ) -> None:  # fmt: skip
        kernel = self._kernel(registered.contents)
        packed = bytearray(kernel.parameter_bytes)
        for n, parameter in enumerate(kernel.parameters):
            start, size = parameter.address, parameter.declaration.size
            packed[start : start + size] = ctypes.string_at(arguments[n], size)
        pointers, tensors = _tensors_of(kernel, packed)
        blocks, threads = (grid[0], grid[1], grid[2]), (block[0], block[1], block[2])
        frozen = KernelLaunch(
            kernel, self.arch, blocks, threads, shared_bytes, bytes(packed), pointers
        )
        if reason := _why_invalid(frozen, registered.contents.most_shared_bytes):
            line = backend_line(traceback.walk_stack(sys._getframe()))
            checker.active().fail(finding("kernel/launch", kernel.name, line=line, reason=reason))
        _require_current(stream, kernel.name)
        RECENT.launches += 1
        if emulation.runs_kernels():
            launch(frozen, tensors)

    def describe(self, registered: Any, most_threads: Any, static_shared_bytes: Any) -> None:
        kernel = self._kernel(registered.contents)
        most_threads[0], static_shared_bytes[0] = _most_threads(kernel), kernel.static_shared_bytes

    def allocate(self, address: Any, size: int, can_be_captured: bool) -> None:
        if not can_be_captured:
            recorder.refuse("`cudaMalloc` waits for the device")
        memory = torch.full([size], GARBAGE[Order.FORWARD], dtype=torch.uint8)
        address[0] = memory.data_ptr()
        RECENT.allocated[memory.data_ptr()] = memory

    def free(self, address: int | None) -> None:
        if address and not recorder.is_capturing():  # A graph keeps what it has allocated.
            RECENT.allocated.pop(address, None)

    def fill(self, target: int, value: int, size: int, stream: int | None) -> None:
        _require_current(stream, "cudaMemsetAsync")
        _transfer(target, bytes([value % 256]) * size, size)

    def copy(self, target: int, source: int, size: int, stream: int | None) -> None:
        _require_current(stream, "cudaMemcpyAsync")
        _transfer(
            target,
            source if RECENT.around(source) is not None else ctypes.string_at(source, size),
            size,
        )

    def synchronize(self) -> None:
        recorder.synchronize()

    def note_tensor(self, handle: int) -> None:
        capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)
        owned = capsule(("PyCapsule_New", ctypes.pythonapi))(handle, None, None)
        # The function for a single handle never deletes it, so its tensor would live for ever.
        RECENT.note(*torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs([owned]))

    def lacks(self, name: bytes) -> None:
        raise CannotEmulate(name.decode())

    def _kernel(self, registered: RegisteredKernel) -> PtxKernel:
        find = self.libraries[Path(os.fsdecode(registered.library))]
        return find(registered.name.decode(), registered.image)


def _kept(call: Callable[..., None]) -> Callable[..., bool]:
    """An exception cannot pass through C++, so the checker keeps it until the backend returns."""

    def guarded(*arguments: Any) -> bool:
        try:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                call(*arguments)
        except Exception as error:
            checker.active().stray = error
            return False
        return True

    return guarded


def _tensors_of(kernel: PtxKernel, packed: bytearray) -> tuple[dict[int, str], dict[str, Tensor]]:
    """A pointer into the middle of a tensor may go anywhere in its allocation."""
    pointers: dict[int, str] = {}
    tensors: dict[str, Tensor] = {}
    for offset in range(0, len(packed) - 7, 8):
        address = int.from_bytes(packed[offset : offset + 8], "little")
        if (holder := RECENT.around(address)) is None:
            continue
        name = f"parameter {sum(each.address <= offset for each in kernel.parameters)}"
        if name in tensors:  # a struct with several pointers
            name += f" at byte {offset}"
        if (exact := RECENT.starting_at(address)) is None:
            tensors[name] = holder
        else:
            tensors[name], pointers[offset] = exact, name
    return pointers, tensors


def _most_threads(kernel: PtxKernel) -> int:
    declared = kernel.directive("maxntid") or kernel.directive("reqntid") or MAX_THREADS
    return min(declared, MAX_THREADS)


def _why_invalid(frozen: KernelLaunch, most_shared_bytes: int) -> str | None:
    kernel, threads, grid = frozen.kernel, math.prod(frozen.block), frozen.grid
    most_threads = _most_threads(kernel)
    if most_shared_bytes < 0:
        most_shared_bytes = max(DEFAULT_SHARED_BYTES - kernel.static_shared_bytes, 0)
    if min(grid) == 0 or max(grid[1:]) >= 2**16 or grid[0] >= 2**31:
        return f"its grid is {grid}"
    if not 0 < threads <= most_threads or frozen.block[2] > 64:
        return f"its block is {frozen.block}, and may have {most_threads} threads"
    if frozen.dynamic_shared_bytes > most_shared_bytes:
        asked = frozen.dynamic_shared_bytes
        return (
            f"it asks for {asked} bytes of dynamic shared memory, and may have {most_shared_bytes}"
        )
    if (kernel.directive("reqnctapercluster") or 1) > 1:
        raise CannotEmulate("a cluster of blocks")
    return None


def _require_current(stream: int | None, what: str) -> None:
    if stream != CURRENT_STREAM:
        recorder.refuse(f"{what} runs on another stream than the current one")


def _transfer(target: int, source: int | bytes, size: int) -> None:
    """The target is in a tensor, or else it is the host's own memory, which means a wait."""
    ends = {"the target": (target, Access.STORE), "the source": (source, Access.LOAD)}
    found = {name: RECENT.around(x) for name, (x, _) in ends.items() if isinstance(x, int)}
    if found["the target"] is None:
        recorder.synchronize()

    def run(tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            address, access = ends[name]
            edges = np.array([address, address + size - 1])  # type: ignore[operator]
            checker.active().judge(access, View(name, tensor), edges, 1)
        ctypes.memmove(target, source, size)

    if size:
        recorder.launch(run, {name: x for name, x in found.items() if x is not None})

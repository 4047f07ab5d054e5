"""A library that exports its functions with tvm-ffi, and carries its kernels as plain PTX."""

import ctypes
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.emulation.cuda_host import library
from harness.emulation.cuda_host.calls import CURRENT_STREAM
from harness.emulation.cuda_host.tensors import RECENT
from harness.emulation.graphs.addresses import map_instances
from harness.emulation.ptx.kernel import PtxModule

NVCC_FLAGS = ("-cudart=none", "-cudadevrt=none", "--no-compress")
_DLPACK_DEVICE_OFFSET, _DLPACK_CUDA = 8, 2
_FAT_BINARY_SIZE_OFFSET, _FAT_BINARY_HEADER = 8, 16


def load(file: Path, arch: str) -> None:
    from tvm_ffi import libinfo  # late, since it is optional

    library.load(file, arch, lambda name, image: _ptx_in(image).kernel(name))
    allocator = library.stand_in(arch)[0].allocate_tensor
    ffi = ctypes.CDLL(libinfo.find_libtvm_ffi())
    ffi.TVMFFIEnvSetDLPackManagedTensorAllocator(allocator, True, None)


@cache
def _ptx_in(image: int) -> PtxModule:
    size = ctypes.c_uint64.from_address(image + _FAT_BINARY_SIZE_OFFSET).value
    (text,) = re.findall(rb"\.version \d[^\0]*", ctypes.string_at(image + _FAT_BINARY_HEADER, size))
    return PtxModule(text.decode(errors="replace"))


def on_host_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, for tensors that are on the host and pass for a GPU's."""
    import tvm_ffi

    def as_on_gpu(tensor: Tensor) -> Any:
        RECENT.note(tensor)
        capsule = torch._C._to_dlpack(tensor)
        pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        described = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(described + _DLPACK_DEVICE_OFFSET).value = _DLPACK_CUDA
        return tvm_ffi.from_dlpack(capsule)

    def call(*arguments: Any) -> Any:
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda:0"), CURRENT_STREAM):
            return function(*map_instances(Tensor, as_on_gpu, arguments))

    return call

"""Run PTX on an NVIDIA device, through the driver's C interface. It needs no toolkit."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache

from harness.runtime.watchdog import WATCHDOG

_SIGNATURES = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxSynchronize": [],
    "cuModuleLoadData": [POINTER(c_void_p), c_char_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuModuleUnload": [c_void_p],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyHtoD_v2": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p],
}
_MAJOR, _MINOR = 75, 76  # the attributes that give the compute capability


class DriverError(Exception):
    """After most of these the context is lost, and so the process must end."""


def load_driver():
    return ctypes.CDLL("libcuda.so.1")


@cache
def driver():
    """With the first device's context current."""
    library = load_driver()
    for name, arguments in _SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    _call("cuInit", 0, library=library)
    device = _get("cuDeviceGet", 0, library=library)
    context = _get("cuDevicePrimaryCtxRetain", device, library=library)
    _call("cuCtxSetCurrent", context, library=library)
    return library


def _call(name, *arguments, library=None):
    library = library or driver()
    if code := getattr(library, name)(*arguments):
        library.cuGetErrorName(code, byref(text := c_char_p()))
        raise DriverError(f"{name} returns {text.value.decode() if text.value else code}")


def _get(name, *arguments, library=None):
    """For a function whose first parameter points to its result."""
    result = _SIGNATURES[name][0]._type_()
    _call(name, byref(result), *arguments, library=library)
    return result.value


def capability():
    """Such as 90."""
    device = _get("cuDeviceGet", 0)
    major, minor = (_get("cuDeviceGetAttribute", each, device) for each in (_MAJOR, _MINOR))
    return 10 * major + minor


def run(ptx, grid, block, dynamic_shared, buffers):
    """Change the buffers as the kernel `test` does, and return them."""
    WATCHDOG.watch("a case")
    module = _get("cuModuleLoadData", ptx.encode())
    kernel = _get("cuModuleGetFunction", module, b"test")
    copies = [(x, c_uint64(_get("cuMemAlloc_v2", x.nbytes))) for x in buffers.values()]
    for array, address in copies:
        _call("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)
    parameters = (c_void_p * len(copies))(*(ctypes.addressof(address) for _, address in copies))
    _call("cuLaunchKernel", kernel, *grid, *block, dynamic_shared, None, parameters, None)
    _call("cuCtxSynchronize")
    for array, address in copies:
        _call("cuMemcpyDtoH_v2", array.ctypes.data, address, array.nbytes)
        _call("cuMemFree_v2", address)
    _call("cuModuleUnload", module)
    return buffers

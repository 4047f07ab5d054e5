"""The driver's C interface, for tests/ptx/chip.py. The interpreter runs the kernels.

MOCK_PTX=OLD>NEW,OLD>NEW changes each kernel's text first, so that this chip can differ or fail.
"""

import ctypes
import os
import re
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

from harness.core.errors import CannotEmulate
from harness.core.findings import Failure
from tests.ptx import interpreter

INVALID_VALUE, NOT_INITIALIZED, INVALID_CONTEXT, INVALID_PTX, LAUNCH_FAILED = 1, 3, 201, 218, 719
NAMES = {INVALID_PTX: b"CUDA_ERROR_INVALID_PTX", LAUNCH_FAILED: b"CUDA_ERROR_LAUNCH_FAILED"}
CONTEXT, FIRST_HANDLE = 2**40, 2**41  # too large for an int, so that a wrong signature shows

library = SimpleNamespace()
state = SimpleNamespace(is_initialised=False, context=None, lost=0, handles=[])


def exported(*parameters, needs_context=True):
    def export(function):
        def guarded(*arguments):
            if needs_context and (state.lost or state.context != CONTEXT):
                return state.lost or INVALID_CONTEXT
            try:
                return function(*arguments) or 0
            except (LookupError, AttributeError, TypeError):
                return INVALID_VALUE

        setattr(library, function.__name__, ctypes.CFUNCTYPE(c_int, *parameters)(guarded))

    return export


def new_handle(value):
    state.handles.append(value)
    return FIRST_HANDLE + len(state.handles) - 1


def behind(handle):
    return state.handles[handle - FIRST_HANDLE]


@exported(c_uint, needs_context=False)
def cuInit(flags):
    state.is_initialised = True


@exported(c_int, POINTER(c_char_p), needs_context=False)
def cuGetErrorName(code, name):
    name[0] = NAMES[code]


@exported(POINTER(c_int), c_int, needs_context=False)
def cuDeviceGet(device, ordinal):
    device[0] = ordinal
    return 0 if state.is_initialised else NOT_INITIALIZED


@exported(POINTER(c_int), c_int, c_int, needs_context=False)
def cuDeviceGetAttribute(value, attribute, device):
    value[0] = {75: 9, 76: 0}[attribute]


@exported(POINTER(c_void_p), c_int, needs_context=False)
def cuDevicePrimaryCtxRetain(context, device):
    context[0] = CONTEXT


@exported(c_void_p, needs_context=False)
def cuCtxSetCurrent(context):
    state.context = context


@exported()
def cuCtxSynchronize():
    """It returns the error of a kernel that has failed, as every call then does."""


@exported(POINTER(c_void_p), c_char_p)
def cuModuleLoadData(module, image):
    text = image.decode()
    for change in filter(None, os.getenv("MOCK_PTX", "").split(",")):
        text = text.replace(*change.split(">"))
    module[0] = new_handle(text)


@exported(POINTER(c_void_p), c_void_p, c_char_p)
def cuModuleGetFunction(function, module, name):
    function[0] = module
    return 0 if f".entry {name.decode()}(" in behind(module) else INVALID_VALUE


@exported(c_void_p)
def cuModuleUnload(module):
    state.handles[module - FIRST_HANDLE] = None


@exported(POINTER(c_uint64), c_size_t)
def cuMemAlloc_v2(address, size):
    address[0] = new_handle(np.zeros(size, np.uint8))


@exported(c_uint64)
def cuMemFree_v2(address):
    state.handles[address - FIRST_HANDLE] = None


@exported(c_uint64, c_void_p, c_size_t)
def cuMemcpyHtoD_v2(target, source, size):
    ctypes.memmove(behind(target).ctypes.data, source, size)


@exported(c_void_p, c_uint64, c_size_t)
def cuMemcpyDtoH_v2(target, source, size):
    ctypes.memmove(target, behind(source).ctypes.data, size)


@exported(c_void_p, *[c_uint] * 7, c_void_p, POINTER(POINTER(c_uint64)), c_void_p)
def cuLaunchKernel(function, *rest):
    ptx, grid, block, (shared, _, parameters, _) = behind(function), rest[:3], rest[3:6], rest[6:]
    names = re.findall(r"\.param \.u64 (\w+)_pointer", ptx)
    buffers = {name: behind(parameters[n][0]) for n, name in enumerate(names)}
    try:
        interpreter.run(ptx, grid, block, shared, buffers)
    except CannotEmulate:
        return INVALID_PTX
    except Failure:
        state.lost = LAUNCH_FAILED
    return 0

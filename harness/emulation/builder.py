"""The interpreter's loads, stores and atomics, routed through the memory checker.

A pointer's type carries the view that it came from, as `origin`. The interpreter passes that type
on through pointer arithmetic, so Q straying into K shows even where both are in one buffer.
"""

import copy
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorDescHandle, TensorHandle

from harness.emulation import checker
from harness.emulation.arithmetic import Arithmetic
from harness.emulation.checker import Access
from harness.emulation.numerics import Array, is_float, is_narrow_float, numpy_type
from harness.emulation.stores import HiddenStores, load, store
from harness.emulation.views import View
from harness.errors import CannotEmulate


def pointer_into(pointer_type: Any, view: View | None) -> Any:
    tagged = copy.copy(pointer_type.scalar)
    tagged.origin = view
    return tagged


def _origin(pointer: TensorHandle) -> View | None:
    return getattr(pointer.dtype, "origin", None)


class Builder(Arithmetic):
    # Whether descriptors go to a copy engine, which needs them aligned. Elsewhere the compiler
    # turns them into ordinary loads and stores.
    has_tma = False
    hidden: HiddenStores | None = None
    draft: Any = None  # the recipe that is being written, if any

    def create_masked_load(
        self, ptrs: TensorHandle, mask: Any, other: TensorHandle | None, *_: Any, **__: Any
    ) -> TensorHandle:
        element = ptrs.get_element_ty()
        dtype, lanes = numpy_type(element), _check(Access.LOAD, ptrs, mask)
        if other is not None:
            fill = other.data
        else:
            undefined = is_float(dtype) and not lanes.all()
            fill = checker.active().undefined_lanes(dtype) if undefined else 0
        return TensorHandle(load(ptrs.data, lanes, np.full(lanes.shape, fill, dtype)), element)

    def create_masked_store(
        self, ptrs: TensorHandle, value: TensorHandle, mask: Any, *_: Any
    ) -> None:
        lanes = _check(Access.STORE, ptrs, mask)
        values = np.full(lanes.shape, value.data)
        if self.hidden:
            self.hidden.before_store(ptrs.data, lanes, values)
        store(ptrs.data, lanes, values)

    def create_atomic_rmw(
        self, op: Any, ptrs: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> TensorHandle:
        lanes = _check(Access.ATOMIC, ptrs, mask)
        self._atomic(is_lock=op.name == "XCHG")
        if not is_narrow_float(value.data.dtype):
            return super().create_atomic_rmw(op, ptrs, value, mask, *rest)
        if op.name != "FADD":
            raise CannotEmulate(f"atomic {op.name} on {value.dtype}")
        old, on = np.zeros_like(value.data), np.ones(1, bool)
        for lane in zip(*lanes.nonzero(), strict=True):  # one at a time, as lanes may collide
            address = ptrs.data[lane][None]
            old[lane] = load(address, on, np.zeros(1, old.dtype))[0]
            store(address, on, np.array([old[lane] + value.data[lane]]))
        return TensorHandle(old, value.dtype.scalar)

    def create_atomic_cas(self, ptrs: TensorHandle, *rest: Any) -> TensorHandle:
        _check(Access.ATOMIC, ptrs, np.True_)
        self._atomic(is_lock=True)
        return super().create_atomic_cas(ptrs, *rest)

    def _atomic(self, is_lock: bool) -> None:
        if is_lock:
            checker.active().programs_synchronize()
        if self.hidden:
            self.hidden.release()

    def create_bitcast(self, src: TensorHandle, dst_type: Any) -> TensorHandle:
        result = super().create_bitcast(src, dst_type)
        if dst_type.scalar.is_ptr():
            result.dtype = pointer_into(dst_type, _origin(src))
        return result

    def create_select(
        self, cond: TensorHandle, lhs: TensorHandle, rhs: TensorHandle
    ) -> TensorHandle:
        result = super().create_select(cond, lhs, rhs)
        if _origin(lhs) is not _origin(rhs):
            result.dtype = pointer_into(result.dtype, None)
        return result

    def create_make_tensor_descriptor(
        self, base: Any, shape: Any, strides: Any, block: Any, signed: bool, padding: Any = "zero"
    ) -> TensorDescHandle:
        if self.has_tma:
            return super().create_make_tensor_descriptor(
                base, shape, strides, block, signed, padding
            )
        return _UnalignedDescriptor(base, shape, strides, block, padding)


class _UnalignedDescriptor(TensorDescHandle):
    def materialize_pointers(
        self, offsets: list[TensorHandle]
    ) -> tuple[TensorHandle, TensorHandle]:
        elements, inside = np.int64(0), np.True_
        lanes: Any = np.indices(self.block_shape, sparse=True)
        for lane, offset, size, stride in zip(
            lanes, offsets, self.shape, self.strides, strict=True
        ):
            index = lane + offset.data.item()
            elements = elements + index * stride.data.item()
            inside = inside & (index >= 0) & (index < size.data.item())
        itemsize = numpy_type(self.base.get_element_ty()).itemsize
        addresses = self.base.data + (elements * itemsize).astype(np.uint64)
        return TensorHandle(addresses, self.base.dtype.scalar), TensorHandle(inside, tl.int1)


def _check(access: Access, ptrs: TensorHandle, mask: Any) -> Array:
    """Show an access to the checker, and return its mask at the shape of its pointers."""
    lanes = mask.data if isinstance(mask, TensorHandle) else mask
    if lanes.shape != ptrs.data.shape:
        lanes = np.broadcast_to(lanes, ptrs.data.shape)
    size = numpy_type(ptrs.get_element_ty()).itemsize
    checker.active().access(access, _origin(ptrs), ptrs.data[lanes].view(np.int64), size)
    return lanes

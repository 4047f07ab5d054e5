"""Skip Triton's type checking for operators whose operand types it has already checked.

That checking is most of an interpreted kernel's time. The first use of an operator on some types
goes through Triton, which rejects it or says what type it has. Later uses go straight to numpy.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from harness.emulation.language import semantic
from harness.emulation.numerics import Array, is_narrow_float, numpy_type

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
}

Shortcut = Callable[[Any, Any], TensorHandle]


def install() -> None:
    for name, ufunc in (_ARITHMETIC | _BITWISE | _COMPARISONS).items():
        _speed_up(f"__{name}__", ufunc, swapped=False)
    for name, ufunc in _ARITHMETIC.items():
        _speed_up(f"__r{name}__", ufunc, swapped=True)
    # The interpreter's "IR" type of a block is an equal block type.
    tl.block_type.to_ir = lambda self, builder: self
    TensorHandle.__post_init__ = lambda self: None  # It checks a size that no operator changes.
    tl.tensor.__init__ = _with_shared_shapes(tl.tensor.__init__)
    tl.block_type.__init__ = _with_shared_fields(tl.block_type.__init__)
    semantic.broadcast_impl_value = _with_known_types(semantic.broadcast_impl_value)


def _with_shared_shapes(build: Callable[..., None]) -> Callable[..., None]:
    """Building a tensor's `shape` and `numel` is slow, and they are the same for a type."""
    fields: dict[str, dict[str, Any]] = {}

    def init(self: tl.tensor, handle: TensorHandle, type: Any) -> None:
        if type.name in fields:
            vars(self).update(fields[type.name], handle=handle)
        else:
            build(self, handle, type)
            fields[type.name] = vars(self) | {"handle": None}

    return init


def _with_shared_fields(build: Callable[..., None]) -> Callable[..., None]:
    fields: dict[Hashable, dict[str, Any]] = {}

    def init(self: tl.block_type, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *(getattr(size, "value", size) for size in shape))
        if not all(type(size) is int for size in key[1:]):
            build(self, element_ty, shape)  # which will say what is wrong with it
        elif key in fields:
            vars(self).update(fields[key])
        else:
            build(self, element_ty, shape)
            fields[key] = dict(vars(self))

    return init


def _with_known_types(broadcast: Callable[..., Any]) -> Callable[..., Any]:
    """Masks, stored values and `tl.where`'s operands are all broadcast in pairs."""
    seen: dict[Hashable, tuple[Any, Any, tuple[int, ...]]] = {}

    def expand(x: tl.tensor, to: Any, shape: tuple[int, ...]) -> tl.tensor:
        if x.type.name == to.name:
            return x
        return tl.tensor(TensorHandle(np.full(shape, x.handle.data), x.handle.dtype), to)

    def both(left: tl.tensor, right: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        key = (left.type.name, right.type.name)
        if key in seen:
            left_type, right_type, shape = seen[key]
            return expand(left, left_type, shape), expand(right, right_type, shape)
        left, right = broadcast(left, right)
        seen[key] = (left.type, right.type, left.handle.data.shape)
        return left, right

    return both


def _speed_up(method: str, ufunc: np.ufunc, swapped: bool) -> None:
    through_triton = getattr(tl.tensor, method)
    seen: dict[Hashable, tuple[Shortcut | None, Any]] = {}

    def operator(self: tl.tensor, other: Any, **_: Any) -> tl.tensor:
        if type(other) is tl.tensor:
            key: tuple[Any, ...] = (self.type.name, other.type.name)
        elif type(other) in (int, float):
            key = (self.type.name, type(other), other)
        else:
            return through_triton(self, other)
        operands = (other, self) if swapped else (self, other)
        shortcut, result_type = seen.get(key, (None, None))
        if shortcut:
            return tl.tensor(shortcut(*operands), result_type)
        result = through_triton(self, other)
        if result_type is None:
            seen[key] = _shortcut(ufunc, *operands, result.dtype), result.type
        return result

    setattr(tl.tensor, method, operator)


def _shortcut(ufunc: np.ufunc, left: Any, right: Any, dtype: Any) -> Shortcut | None:
    """How numpy gets what Triton did. None where that takes more than a cast of each operand."""
    types = [numpy_type(x.dtype) for x in (left, right) if isinstance(x, tl.tensor)]
    if dtype.is_ptr():
        if ufunc is not np.add or not (isinstance(left, tl.tensor) and left.dtype.is_ptr()):
            return None
        if types[-1].kind != "i" and len(types) == 2:
            return None
        size = numpy_type(dtype.element_ty).itemsize
        return lambda pointer, offset: TensorHandle(
            pointer.handle.data + (_data(offset, np.int64) * size).view(np.uint64),
            pointer.handle.dtype,  # which carries the pointer's origin
        )
    common = numpy_type(dtype)
    if ufunc in _COMPARISONS.values():
        common = types[0]
        if common.kind != "i" or any(t != common for t in types) or isinstance(right, float):
            return None
        if isinstance(right, int) and not np.iinfo(common).min <= right <= np.iinfo(common).max:
            return None
    elif is_narrow_float(common) or (common.kind == "b" and ufunc not in _BITWISE.values()):
        return None
    return lambda a, b: TensorHandle(ufunc(_data(a, common), _data(b, common)), dtype)


def _data(operand: Any, dtype: Any) -> Array:
    data = operand.handle.data if type(operand) is tl.tensor else np.array([operand])
    return data.astype(dtype, copy=False)

"""`cvt`, between any two types, and `cvta`, between address spaces."""

from harness.emulation.ptx.instructions.arithmetic import clamping, is_float
from harness.emulation.ptx.interface import SPACE_SHIFT, SPACES
from harness.emulation.ptx.lanes import Formula
from harness.emulation.ptx.operands import Lacking, Opcode
from harness.emulation.ptx.syntax import bits_of

_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_NARROW = ("f16", "bf16", "tf32", "e4m3", "e5m2")


def cvt(opcode: Opcode) -> Formula:
    if len(opcode.types) != 2:
        raise Lacking
    target, source = opcode.types
    if target[0] in "su":
        return _to_integer(opcode, target, source)
    if target.removesuffix("x2") in _NARROW:
        return _to_narrow(opcode, target, source)
    flushes, rounding = bool(opcode.take("ftz")), opcode.take("r[nzmp]") or "rn"
    code = f"d = {_whole(opcode, source)}{clamping(opcode)}"
    if flushes:  # It applies to float32 alone.
        code = _flush("a", source) + code + f"; {_flush('d', target)}"
    return Formula((target,), (source,), code, rounding=rounding)


def _flush(name: str, type_: str) -> str:
    return f"{name} = read_f32(flush_f32(bits_of({name}))); " if type_ == "f32" else ""


def _whole(opcode: Opcode, source: str) -> str:
    function = _TO_WHOLE.get(opcode.take(*_TO_WHOLE))
    return f"{function}{'f' * (source != 'f64')}(a)" if function else "a"


def _to_integer(opcode: Opcode, target: str, source: str) -> Formula:
    bits, is_signed = bits_of(target), target[0] == "s"
    low, high = (f"INT{bits}_MIN", f"INT{bits}_MAX") if is_signed else ("0", f"UINT{bits}_MAX")
    saturates = opcode.take("sat")
    if not is_float(source):
        code = f"d = CLAMP((s128)a, (s128){low}, (s128){high})" if saturates else "d = a"
        return Formula((target,), (source,), code)
    # From a float it always saturates. NaN gives 0, unless either type has 64 bits.
    nan = f"1ull << {bits - 1}" if 64 in (bits, bits_of(source)) else "0"
    code = (
        f"{source} x = {_whole(opcode, source)}; d = x != x ? ({target})({nan})"
        f" : x <= {low} ? {low} : x >= 0x1p{bits - is_signed}f ? {high} : ({target})x"
    )
    return Formula((target,), (source,), code, bool(opcode.take("ftz")))


def _to_narrow(opcode: Opcode, target: str, source: str) -> Formula:
    """A pair's upper half comes from the first input."""
    element, is_pair = target.removesuffix("x2"), target.endswith("x2")
    inputs, half = (source,) * (1 + is_pair), source.removesuffix("x2")
    if half != source:
        bits = bits_of(half)
        values = [f"widen(a >> {n} & {2**bits - 1}, {half.upper()})" for n in (bits, 0)]
        inputs = (f"b{2 * bits}",)
    elif source == "f64":
        values = ["to_odd(a, 0)"]
    elif not is_float(source):
        values = ["integer_to_odd(a)"]
    else:
        values = [_whole(opcode, source), "b"][: len(inputs)]
    names, rounding = "xy"[: len(values)], opcode.take("r[nzmp]", "rna") or "rn"
    settings = f"{element.upper()}, {rounding.upper()}, {int(bool(opcode.take('satfinite')))}"
    shifts = [13] if element == "tf32" else [bits_of(element), 0][-len(values) :]
    code = "f32 " + ", ".join(f"{x} = {value}" for x, value in zip(names, values, strict=True))
    parts = (f"narrow({x}, {settings}) << {n}" for x, n in zip(names, shifts, strict=True))
    code += f"{clamping(opcode, names)}; d = {' | '.join(parts)}"
    flushes = bool(opcode.take("ftz")) and source == "f32"
    return Formula((f"b{bits_of(target)}",), inputs, code, flushes)


def _window(opcode: Opcode) -> int:
    space = opcode.need("global", "const", "shared", "shared::cluster", "local", "param")
    return SPACES.index(space.partition(":")[0].replace("const", "global"))


def cvta(opcode: Opcode) -> Formula:
    sign = "-" if opcode.take("to") else "+"
    return Formula(
        (opcode.type,), (opcode.type,), f"d = a {sign} ({_window(opcode)}ull << {SPACE_SHIFT})"
    )


def isspacep(opcode: Opcode) -> Formula:
    if opcode.take("const"):  # Constants are in global memory here.
        raise Lacking
    return Formula(("pred",), ("u64",), f"d = a >> {SPACE_SHIFT} == {_window(opcode)}")

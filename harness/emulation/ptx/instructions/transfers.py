"""Loads, stores and atomics. Their handlers are in core/transfers.h."""

from typing import Any

from harness.emulation.ptx.instructions.arithmetic import atomic_step
from harness.emulation.ptx.instructions.decoding import Decoded, Encoder, parts_of
from harness.emulation.ptx.interface import SPACES
from harness.emulation.ptx.lanes import Formula, Handler
from harness.emulation.ptx.operands import Address, Lacking, Opcode, Register, Variable
from harness.emulation.ptx.syntax import bits_of

WIDEST = 16  # bytes of one lane's access
SCOPES = ("cta", "cluster", "gpu", "sys")
CACHE_HINTS = ("L[12]::.*", "nc", "ca", "cg", "cs", "lu", "wb", "wt")
_ATOMICS = ("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")


def space_of(opcode: Opcode) -> str:
    """A cluster has one block, so its shared memory is the block's."""
    space = opcode.take("global", "const", "local", "(shared|param)(::.*)?").partition(":")[0]
    return space.replace("const", "global") or "generic"


def _touching(decoded: Decoded, address: Address, size: int, writes: bool) -> Decoded:
    """Add what the kernel needs to know of an instruction that starts with an address."""
    if size > WIDEST:
        raise Lacking
    space = SPACES[decoded.operands[0]]
    if space in ("shared", "generic"):
        decoded.shared_bytes = size
    if space in ("global", "generic"):
        decoded.global_base, decoded.writes_global = address.base, writes
    return decoded


def _is_in_a_parameter(address: Address, size: int) -> bool:
    base = address.base
    is_parameter = isinstance(base, Variable) and base.space == "param"
    return is_parameter and 0 <= address.offset <= base.declaration.size - size


def load_or_store(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    is_store = opcode.name == "st"
    address, given = operands[:2] if is_store else operands[1::-1]
    is_ordered = bool(opcode.take("volatile", "relaxed", "acquire", "release", "cv"))
    values, size = parts_of(given), bits_of(opcode.type) // 8
    opcode.ignore("weak", f"v{len(values)}", *SCOPES, *CACHE_HINTS)
    is_wide = size == 8 or any(isinstance(x, Register) and x.bits > 32 for x in values)
    type_ = "b64" if is_wide and opcode.type[0] != "f" else opcode.type
    place, handler = encode.address(address, space_of(opcode)), "store" if is_store else "load"
    if not is_store and _is_in_a_parameter(address, size * len(values)):
        place[-1], handler = address.base.address + address.offset, "load_parameter"
    settings = [is_ordered, size, len(values), opcode.type[0] == "s", is_wide]
    decoded = Decoded(handler, [*place, *settings, *(encode.register(x, type_) for x in values)])
    return _touching(decoded, address, size * len(values), is_store)


def atomic(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    results = operands[0] if opcode.name == "atom" else None
    address, b, *rest = operands[results is not None :]
    name, type_, space = opcode.need(*_ATOMICS), opcode.type, space_of(opcode)
    is_lock = name in ("cas", "exch")
    is_ordered = bool(opcode.take("acquire", "release", "acq_rel")) or is_lock
    opcode.ignore("relaxed", "noftz", f"v{len(parts_of(b))}", *SCOPES, *CACHE_HINTS)
    step = atomic_step(name, type_, flushes=type_ == "f32" and space != "shared")
    size, sources = bits_of(type_) // 8, parts_of(b)
    handler = Handler(step, ("u64" if size == 8 else "u32",) * (1 + len(step.inputs)))
    fields = [*encode.address(address, space), is_ordered, size, len(sources), is_lock, handler]
    c = encode.register(rest[0], type_) if name == "cas" else encode.zero
    targets = ["_"] * len(sources) if results is None else parts_of(results)
    for target, source in zip(targets, sources, strict=True):
        fields += map(encode.registers.scratch, ["updated", "old"])
        fields += [encode.register(source, type_), c, encode.register(target)]
    return _touching(Decoded("atomic", fields), address, size * len(sources), writes=True)


def matrices(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    is_store = opcode.name == "stmatrix"
    address, values = operands if is_store else operands[::-1]
    opcode.ignore("sync", "aligned", "x[124]", "m8n8")
    registers = list(map(encode.register, parts_of(values)))
    fields = [
        *encode.address(address, space_of(opcode)),
        len(registers),
        bool(opcode.take("trans")),
    ]
    handler = "store_matrices" if is_store else "load_matrices"
    return Decoded(handler, fields + registers, encode.all_lanes)


def movmatrix(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    opcode.ignore("sync", "aligned", "m8n8", "trans")
    code = (
        "u32 from = lane % 4 * 8 + lane / 8, shift = lane / 4 % 2 * 16;"
        " d = (A[from] >> shift & 0xffff) | A[from + 4] >> shift << 16"
    )
    decoded = encode.apply(Formula(("b32",), ("b32",), code), operands)
    decoded.members = encode.all_lanes
    return decoded


DECODERS = {
    **dict.fromkeys(["ld", "ldu", "st"], load_or_store),
    **dict.fromkeys(["atom", "red"], atomic),
    **dict.fromkeys(["ldmatrix", "stmatrix"], matrices),
    "movmatrix": movmatrix,
}

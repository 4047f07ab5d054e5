"""Asynchronous copies, mbarriers and tensor maps. See core/copies.h and core/tensor_maps.h."""

from typing import Any

from harness.emulation.ptx.instructions.control import nothing
from harness.emulation.ptx.instructions.decoding import Decoded, Encoder
from harness.emulation.ptx.instructions.transfers import (
    CACHE_HINTS,
    SCOPES,
    load_or_store,
    space_of,
)
from harness.emulation.ptx.operands import Address, Lacking, Opcode, Register
from harness.emulation.ptx.tensor_maps import TENSOR_MAP

_NO_ADDRESS = Address(0)
_ORDERS = ("relaxed", "acquire", "release", *SCOPES)


def copy(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    opcode.need("async")
    if opcode.take("bulk"):
        return _bulk(encode, opcode, operands)
    if opcode.take("commit_group"):
        return Decoded("commit_copies")
    if opcode.take("wait_group", "wait_all"):
        return Decoded("wait_for_copies", operands or [-1])
    if opcode.take("mbarrier") and opcode.need("arrive"):
        count = int(bool(opcode.take("noinc")))
        return _on_mbarrier("mbarrier_arrive_after_copies", encode, opcode, operands[0], count)
    target, source, size, *rest = operands[: -1 if opcode.take("L2::cache_hint") else None]
    opcode.ignore("shared", "global", *CACHE_HINTS)
    given = rest[0] if rest else size
    fields = [*encode.address(target, "shared"), *encode.address(source, "global"), size]
    fields += [encode.register(given), isinstance(given, Register) and given.bits == 1]
    return Decoded("copy_async", fields, shared_bytes=size, global_base=source.base)


def _bulk(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    """A store reads its shared memory at once, so there is nothing to wait for."""
    if opcode.take("commit_group", "wait_group", "prefetch"):
        return nothing(encode, opcode, operands)
    spaces, (target, source, *rest) = [space_of(opcode), space_of(opcode)], operands
    is_load = spaces[0] == "shared"
    opcode.ignore("mbarrier::complete_tx::bytes", "bulk_group", "tile", r"\dd", *CACHE_HINTS)
    if opcode.take("tensor"):
        shared, tensor = (target, source) if is_load else (source, target)
        fields = [*encode.address(shared, "shared"), *encode.address(tensor, "generic")]
        fields += encode.address(rest[0] if is_load else _NO_ADDRESS, "shared")
        fields += [is_load, len(tensor.coordinates), *map(encode.register, tensor.coordinates)]
        return Decoded("copy_box", fields, writes_global=not is_load)
    fields = [*encode.address(target, spaces[0]), *encode.address(source, spaces[1])]
    fields += encode.address(rest[1] if is_load else _NO_ADDRESS, "shared")
    fields += [encode.register(rest[0]), False]
    base = (source if is_load else target).base
    return Decoded("copy_bulk", fields, global_base=base, writes_global=not is_load)


def _on_mbarrier(
    handler: str, encode: Encoder, opcode: Opcode, address: Address, count: object,
    bytes_: object = 0, result: object = "_", by_parity: bool = False,
) -> Decoded:  # fmt: skip
    space_of(opcode)  # The low half of a generic address is the shared one.
    registers = map(encode.register, (count, bytes_, result))
    return Decoded(handler, [*encode.address(address, "shared"), *registers, by_parity])


def mbarrier(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    opcode.ignore(*_ORDERS)
    if opcode.take("inval"):
        return nothing(encode, opcode, operands)
    if opcode.take("init"):
        return _on_mbarrier("mbarrier_init", encode, opcode, *operands)
    if opcode.take("test_wait", "try_wait"):
        result, address, phase, *_ = operands
        by_parity = bool(opcode.take("parity"))
        return _on_mbarrier("mbarrier_test", encode, opcode, address, phase, 0, result, by_parity)
    opcode.ignore("noComplete")  # It is the kernel's promise, and changes nothing.
    arrives, expects = opcode.take("arrive"), opcode.take("expect_tx")
    if not (arrives or expects):
        raise Lacking
    result = operands[0] if arrives else "_"
    address, *given = operands[bool(arrives) :]
    number = given[0] if given else 1
    count, bytes_ = (int(bool(arrives)), number) if expects else (number, 0)
    return _on_mbarrier("mbarrier_arrive", encode, opcode, address, count, bytes_, result)


def tensormap(encode: Encoder, opcode: Opcode, operands: list[Any]) -> Decoded:
    opcode.ignore("tile", "b1024", "tensormap::generic", "sync", "aligned", *_ORDERS)
    if opcode.take("cp_fenceproxy"):
        opcode.ignore("global", "shared")
        target, source, size = operands
        fields = [*encode.address(target, "global"), *encode.address(source, "shared")]
        fields += [*encode.address(_NO_ADDRESS, "shared"), encode.register(size), True]
        return Decoded("copy_bulk", fields, global_base=target.base, writes_global=True)
    opcode.need("replace")
    address, *axis, value = operands
    field, offset = TENSOR_MAP.fields[opcode.need(*TENSOR_MAP.names)][:2]  # type: ignore[index,misc]
    size = field.base.itemsize
    place = address._replace(offset=address.offset + offset + sum(axis) * size)
    store = Opcode(f"st.{space_of(opcode)}.b{8 * size}".replace(".generic", ""))
    return load_or_store(encode, store, [place, value])


DECODERS = {"cp": copy, "mbarrier": mbarrier, "tensormap": tensormap}

"""A module of PTX, and its kernels as the core takes them."""

import ctypes
import math
import re
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from harness.core.errors import CannotEmulate
from harness.emulation.ptx.inlining import FlatKernel, number
from harness.emulation.ptx.instructions.decoding import Decoded, Encoder
from harness.emulation.ptx.instructions.table import decode
from harness.emulation.ptx.interface import (
    NONE,
    SHARED_START,
    Instruction,
    address_of_function,
    core,
)
from harness.emulation.ptx.lanes import Handler, addresses_of
from harness.emulation.ptx.operands import Negated, Variable
from harness.emulation.ptx.origins import Origins
from harness.emulation.ptx.registers import RegisterFile
from harness.emulation.ptx.source_lines import line_at, plain_name
from harness.emulation.ptx.syntax import PtxText, Symbol, bits_of
from reports.formats.findings import SourceLine

LONGEST_CHAIN = 1024  # of formulas that run one another, in case the host's compiler nests them


class PtxModule:
    def __init__(self, text: str) -> None:
        self.text = PtxText(text)
        self.kernel = cache(lambda name: PtxKernel(self, name))
        self.variable = cache(_initialised)  # Its kernels share those in global memory.


class PtxKernel:
    def __init__(self, module: PtxModule, name: str) -> None:
        flat = FlatKernel(module.text, name)
        self.name, self._mangled, self._text = plain_name(name), name, module.text
        self.parameters, self._directives = flat.parameters, flat.directives
        self.parameter_bytes = _lay_out(flat.parameters)
        self._lay_out_variables(module, flat.variables)
        self._operations = flat.operations
        registers = RegisterFile(flat.operations)
        encode = Encoder(registers)
        self._decoded = [decode(encode, each) for each in flat.operations]
        self.code = self._assemble(encode)
        self.registers = bytes(registers.image)
        self.granule = min(each.shared_bytes for each in self._decoded)
        self._origins = Origins(flat.operations)
        self.possible_pointers = self._origins.candidates  # offsets among the parameters
        self.origins = cache(self._origins_given)

    def line(self, instruction: int) -> SourceLine:
        return line_at(self._text, self._mangled, self._operations[instruction].location)

    def opcode(self, instruction: int) -> str:
        opcode, operands = self._operations[instruction][1:3]
        unknown = [each for each in operands if isinstance(each, str) and each != "_"]
        return " ".join(dict.fromkeys([*opcode.split(), *unknown]))

    def directive(self, name: str) -> int | None:
        """The product of its numbers, such as the most threads for `maxntid`."""
        found = re.search(rf"\.{name}\s+([\d,\s]+)", self._directives)
        return math.prod(map(int, found[1].split(","))) if found else None

    def _lay_out_variables(self, module: PtxModule, variables: list[Variable]) -> None:
        self.local_bytes = -(-_lay_out(x for x in variables if x.space == "local") // 16) * 16
        shared = [each for each in variables if each.space == "shared"]
        end = _lay_out((each for each in shared if each.declaration.size), SHARED_START)
        dynamic = [each for each in shared if not each.declaration.size]
        alignment = max((each.declaration.alignment for each in dynamic), default=1)
        end += -end % alignment
        for each in dynamic:
            each.address = end
        self.static_shared_bytes = end - SHARED_START
        self.tensors: dict[str, Tensor] = {}
        for each in variables:
            if each.space in ("global", "const"):
                tensor = module.variable(each.declaration)
                self.tensors[plain_name(each.declaration.name)] = tensor
                each.address = tensor.data_ptr()

    def _assemble(self, encode: Encoder) -> "ctypes.Array[Instruction]":
        parts = (x for each in self._decoded for x in (each.handler, *each.operands))
        handlers = addresses_of({part for part in parts if isinstance(part, Handler)})
        words: list[int] = []
        starts = []
        for decoded in self._decoded:
            starts.append(len(words))
            for x in decoded.operands:
                words += divmod(handlers[x], 2**32)[::-1] if isinstance(x, Handler) else [x]
        self._words = np.array(words, np.int64).astype(np.int32)
        code, base = (Instruction * len(starts))(), self._words.ctypes.data
        formulas = 0
        for n, decoded in reversed(list(enumerate(self._decoded))):
            handler, guard = decoded.handler, self._operations[n].guard
            formulas = 0 if guard or isinstance(handler, str) else formulas % LONGEST_CHAIN + 1
            run = _in_core(handler) if isinstance(handler, str) else handlers[handler]
            predicate = guard.predicate if isinstance(guard, Negated) else guard
            guarding = predicate.offset if predicate else NONE, -isinstance(guard, Negated)
            flow = decoded.members, decoded.moves_lanes, formulas
            code[n] = Instruction(run, base + 4 * starts[n], *guarding, *flow)
        return code

    def _origins_given(
        self, pointers: tuple[int, ...]
    ) -> tuple["ctypes.Array[ctypes.c_int32]", set[int]]:
        """For each instruction, the number of the pointer that it goes through, or NONE. And the
        numbers of those that some instruction writes through."""
        offsets, numbers = self._origins.given(pointers), {x: n for n, x in enumerate(pointers)}

        def origin(decoded: Decoded) -> int:
            return numbers.get(offsets.get(decoded.global_base, NONE), NONE)

        origins = (ctypes.c_int32 * len(self._decoded))(*map(origin, self._decoded))
        return origins, {origin(each) for each in self._decoded if each.writes_global}


@cache
def _in_core(handler: str) -> int:
    return address_of_function(core(), handler)


def _lay_out(variables: Iterable[Variable], end: int = 0) -> int:
    for variable in variables:
        variable.address = end + -end % variable.declaration.alignment
        end = variable.address + variable.declaration.size
    return end


def _initialised(declaration: Symbol) -> Tensor:
    words = re.findall(r"[^\s,{}]+", declaration.initial)
    if not all(re.match(r"-?\d", word) for word in words):
        raise CannotEmulate(f"`{declaration.name}`, whose initial value has an address in it")
    values = [-number(word[1:]) if word[0] == "-" else number(word) for word in words]
    size = bits_of(declaration.type) // 8
    given = b"".join(
        np.array(x, f"f{size}").tobytes()
        if isinstance(x, float)
        else (x % 256**size).to_bytes(size, "little")
        for x in values
    )
    return torch.frombuffer(
        bytearray(given.ljust(max(declaration.size, 1), b"\0")), dtype=torch.uint8
    )

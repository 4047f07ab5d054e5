"""Give each register and each constant its place among a warp's registers.

PTX names thousands of registers. Those whose lives do not overlap share a place, so that a warp
stays in the host's cache.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from harness.emulation.ptx.interface import SPECIAL_REGISTERS, WARP
from harness.emulation.ptx.operands import Label, Operation, Register, Vector, registers_in


class RegisterFile:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.image = bytearray(4 * WARP * len(SPECIAL_REGISTERS))  # what a warp starts with
        self._constants: dict[tuple[object, bool], int] = {}
        self._scratch: dict[object, int] = {}
        self._place(_lives(operations))

    def constant(self, value: int | tuple[int, ...], is_wide: bool = False) -> int:
        """A register that has this value in every lane, or one value for each lane."""
        if (value, is_wide) not in self._constants:
            self._constants[value, is_wide] = len(self.image)
            lanes = value if isinstance(value, tuple) else [value % 2**64]
            wide = np.resize(np.array(lanes, np.uint64), WARP)
            self.image += (wide if is_wide else wide.astype(np.uint32)).tobytes()
        return self._constants[value, is_wide]

    def scratch(self, name: object = "_") -> int:
        """A register of either width that the kernel does not declare."""
        if name not in self._scratch:
            self._scratch[name] = self._new(is_wide=True)
        return self._scratch[name]

    def _new(self, is_wide: bool) -> int:
        offset = len(self.image)
        self.image += bytes(WARP * (8 if is_wide else 4))
        return offset

    def _place(self, lives: dict[Register, tuple[int, int]]) -> None:
        births, deaths = defaultdict(list), defaultdict(list)
        for register, (first, last) in lives.items():
            births[first].append(register)
            deaths[last].append(register)
        free: dict[bool, list[int]] = {False: [], True: []}
        for index in sorted({*births, *deaths}):
            for register in births[index]:
                is_wide = register.bits > 32
                register.offset = free[is_wide].pop() if free[is_wide] else self._new(is_wide)
            for register in deaths[index]:
                free[register.bits > 32].append(register.offset)


def _lives(operations: Sequence[Operation]) -> dict[Register, tuple[int, int]]:
    """The first and the last operation at which each register may hold a value."""
    first: dict[Register, int] = {}
    last: dict[Register, int] = {}
    starts_afresh = set()  # Its first mention writes it, whatever it held.
    for index, (guard, opcode, operands, _) in enumerate(operations):
        read = registers_in([guard, *operands[1:]])
        for register in registers_in(operands[:1]) + read:
            if register not in first:
                first[register] = index
                writes = isinstance(operands[:1] and operands[0], Register | Vector)
                if writes and not (guard or register in read or opcode.startswith("wgmma")):
                    starts_afresh.add(register)
            last[register] = index
    blocks, loops = _blocks_and_loops(operations)
    return {
        register: (start, stop)
        if register in starts_afresh and blocks[start] == blocks[stop]
        else (loops[start][0], loops[stop][1])
        for register, start, stop in zip(
            first, first.values(), map(last.__getitem__, first), strict=True
        )
    }


def _blocks_and_loops(operations: Sequence[Operation]) -> tuple[list[int], list[tuple[int, int]]]:
    """For each operation: which branch target it follows, and the ends of the loops around it."""
    is_target = np.zeros(len(operations), int)
    reach = np.arange(len(operations))  # the last operation that branches back to each
    for index, operation in enumerate(operations):
        if operation.opcode.startswith(("bra", "brx")):
            given = operation.operands[-1]
            for label in given if isinstance(given, Vector) else [given]:
                if isinstance(label, Label):
                    is_target[label.index], reach[label.index] = 1, max(reach[label.index], index)
    ends = np.flatnonzero(np.maximum.accumulate(reach) == np.arange(len(operations))).tolist()
    starts = [0, *(end + 1 for end in ends[:-1])]
    loops = [(a, b) for a, b in zip(starts, ends, strict=True) for _ in range(a, b + 1)]
    return is_target.cumsum().tolist(), loops

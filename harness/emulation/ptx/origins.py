"""Work out which pointer parameter each access's address derives from.

The source interpreter's pointers carry their tensor. Compiled code has only numbers, so this
follows them through the arithmetic. An address with no single origin finds its tensor by value.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from harness.emulation.ptx.operands import Address, Operation, Register, Variable, registers_in

# The operands that an address can pass through.
_CARRIERS = {
    **dict.fromkeys(["mov", "cvta"], slice(1, 2)),
    **dict.fromkeys(["add", "sub", "and", "or", "xor", "selp"], slice(1, 3)),
    "mad": slice(3, 4),
}


class Definition(NamedTuple):
    register: Register
    sources: list[object]  # registers, offsets among the parameters, or None for anything else
    is_choice: bool  # It is one of its sources, and not made from them all.


class Origins:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self._definitions = [each for x in operations for each in _definitions(x)]
        sources = (source for each in self._definitions for source in each.sources)
        self.candidates = sorted({source for source in sources if isinstance(source, int)})

    def given(self, pointers: Collection[int]) -> dict[object, int]:
        """For each register that has one, its origin among those parameters that are pointers."""
        reaching: dict[object, set[int]] = defaultdict(set, {each: {each} for each in pointers})
        is_growing = True
        while is_growing:
            is_growing = False
            for register, sources, _ in self._definitions:
                found = set().union(*(reaching[source] for source in sources))
                is_growing |= not found <= reaching[register]
                reaching[register] |= found
        doubtful: set[object] = set()  # It may also hold a pointer from elsewhere, such as a table.
        count = -1
        while count < len(doubtful):
            count = len(doubtful)
            for register, sources, is_choice in self._definitions:
                pointing = [source for source in sources if reaching[source]]
                is_lost = len(pointing) < (len(sources) if is_choice else 1)
                if is_lost or not doubtful.isdisjoint(pointing):
                    doubtful.add(register)
        return {key: min(x) for key, x in reaching.items() if len(x) == 1 and key not in doubtful}


def _definitions(operation: Operation) -> Iterator[Definition]:
    operands, name = operation.operands, operation.opcode.partition(".")[0]
    if not operands or isinstance(operands[0], Address):
        return
    for part, register in enumerate(registers_in(operands[0])):
        if register.bits != 64:
            continue
        sources: list[object] = [None]
        if name in _CARRIERS:
            given = operands[_CARRIERS[name]]
            sources = [each if isinstance(each, Register) else None for each in given]
        elif (
            name == "ld"
            and isinstance(base := operands[1].base, Variable)
            and base.space == "param"
        ):
            sources = [base.address + operands[1].offset + 8 * part]
        yield Definition(register, sources, name == "selp")

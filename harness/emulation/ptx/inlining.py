"""Turn a kernel into one flat list of operations: resolve its names, and inline its calls."""

import re
import struct
from collections import ChainMap
from collections.abc import Iterator
from functools import cache
from typing import Any

from harness.emulation.ptx.operands import (
    Address,
    Label,
    Negated,
    Operand,
    Operation,
    Register,
    Variable,
    Vector,
)
from harness.emulation.ptx.syntax import PtxText, Scope, Statement, Symbol, bits_of

Names = ChainMap[str, Any]
_DECIMAL = r"\d+\.?\d*[eE][-+]?\d+|\d*\.\d*"
_TOKEN = re.compile(rf"(?=\d)(?:{_DECIMAL})|[\w$%.]+|[^\s,]")
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
# The runtime's own functions, and the instruction that stands for each. `pmevent` does nothing.
_BUILT_IN = {"__assertfail": "trap", "vprintf": "pmevent"}


class FlatKernel:
    def __init__(self, text: PtxText, name: str) -> None:
        self.text, self._function = text, cache(text.function)
        function = self._function(name)
        self.directives = function.directives
        self.parameters = [Variable(each, "param") for each in function.parameters]
        self.variables: list[Variable] = []  # all the others
        self.operations: list[Operation] = []
        self._callers = [name]
        self._declared: dict[int, Variable] = {}  # by the identity of the symbol
        given = {each.declaration.name: each for each in self.parameters}
        self._add(function.body, ChainMap(given), None)
        self.operations.append(Operation(None, "exit", [], None))

    def _add(self, scope: Scope, outer: Names, return_to: Label | None) -> None:
        names = outer.new_child({each.name: self._declare(each) for each in scope.declarations})
        names.update({item: Label() for item in scope.items if isinstance(item, str)})
        names.update({name: Vector(map(names.get, x)) for name, x in scope.tables.items()})
        for item in scope.items:
            if isinstance(item, str):
                names[item].index = len(self.operations)
            elif isinstance(item, Scope):
                self._add(item, names, return_to)
            else:
                self._add_statement(item, names, return_to)

    def _declare(self, declaration: Symbol) -> Register | Variable:
        if declaration.space == "reg":
            return Register(bits_of(declaration.type))
        space = "local" if declaration.space == "param" else declaration.space
        if id(declaration) not in self._declared:  # A function's calls share its variables.
            self.variables.append(Variable(declaration, space))
            self._declared[id(declaration)] = self.variables[-1]
        return self._declared[id(declaration)]

    def _add_statement(self, statement: Statement, names: Names, return_to: Label | None) -> None:
        guard = self._operands(statement.guard, names)[0] if statement.guard else None
        operands = self._operands(statement.operands, names)
        operation = Operation(guard, statement.opcode, operands, statement.location)
        name = statement.opcode.partition(".")[0]
        if name == "call":
            self._add_call(operation)
        elif name == "ret" and return_to:
            self.operations.append(operation._replace(opcode="bra", operands=[return_to]))
        else:
            self.operations.append(operation)

    def _add_call(self, call: Operation) -> None:
        """A call that cannot be inlined is left as it is, and so is lacking."""
        name = next((each for each in call.operands if isinstance(each, str)), "")
        if name not in self.text.headers or name in self._callers:
            self.operations.append(call._replace(opcode=_BUILT_IN.get(name, f"call {name}")))
            return
        function, returned, after = self._function(name), Label(), Label()
        actual = [each for group in call.operands if isinstance(group, Vector) for each in group]
        pairs = list(zip(function.results + function.parameters, actual, strict=True))
        if any(x.space == "param" and not isinstance(given, Variable) for x, given in pairs):
            self.operations.append(call._replace(opcode=f"call {name}"))
            return
        if call.guard is not None:
            skip = call.guard.predicate if isinstance(call.guard, Negated) else Negated(call.guard)
            self.operations.append(Operation(skip, "bra", [after], call.location))
        # Registers are passed by value.
        names = {x.name: self._declare(x) if x.space == "reg" else given for x, given in pairs}
        moves = [(x, given) for x, given in pairs if x.space == "reg"]
        self.operations += [
            Operation(None, f"mov.{x.type}", [names[x.name], given], call.location)
            for x, given in moves
            if x in function.parameters
        ]
        self._callers.append(name)
        self._add(function.body, ChainMap(names), returned)
        self._callers.pop()
        returned.index = len(self.operations)
        self.operations += [
            Operation(None, f"mov.{x.type}", [given, names[x.name]], call.location)
            for x, given in moves
            if x in function.results
        ]
        after.index = len(self.operations)

    def _operands(self, text: str, names: Names) -> list[Any]:
        return self._until("", iter(_TOKEN.findall(text)), names)

    def _until(self, closer: str, tokens: Iterator[str], names: Names) -> list[Any]:
        found: list[Any] = []
        for token in tokens:
            if token == closer:
                break
            if token in _CLOSERS:
                inner = self._until(_CLOSERS[token], tokens, names)
                found.append(_address(inner) if token == "[" else Vector(inner))
            elif token == "|":
                found.append(Vector([found.pop(), self._word(next(tokens), names)]))
            elif token == "!":
                found.append(Negated(names[next(tokens)]))
            elif token == "-":
                found.append(-number(next(tokens)))
            elif token != "+":
                found.append(self._word(token, names))
        return found

    def _word(self, word: str, names: Names) -> Operand:
        if word[0].isdigit():
            return number(word)
        for scope in names.maps:  # A ChainMap's own lookup is several times slower.
            if word in scope:
                return scope[word]
        return self._declare(self.text.variables[word]) if word in self.text.variables else word


def number(word: str) -> int | float:
    if word[:2] in ("0f", "0F"):
        return int(word[2:], 16)
    if word[:2] in ("0d", "0D"):
        return struct.unpack(">d", bytes.fromhex(word[2:]))[0]
    if not word.isdigit() and re.fullmatch(_DECIMAL, word):
        return float(word)
    digits = word.rstrip("U")
    return int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)


def _address(parts: list[Any]) -> Address:
    base, *rest = parts
    coordinates = next((each for each in rest if isinstance(each, Vector)), ())
    return Address(base, sum(each for each in rest if isinstance(each, int)), coordinates)

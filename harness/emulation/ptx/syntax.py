"""Read PTX text. A module may have thousands of kernels, so each is read when it is first used."""

import codecs
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.core.errors import CannotEmulate

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FUNCTION = re.compile(
    r"\.(?:entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^;{]*)\{"
)
_VARIABLE = re.compile(r"^(?:\.\w+ +)?\.(?:global|const|shared)\s[^;]*;", re.MULTILINE)
_DECLARATION = re.compile(r"((?:\s*\.(?:align\s+\d+|\w+))+)\s*([^=]*)(?:=(.*))?", re.DOTALL)
_ITEM = re.compile(
    r"\s*(?:(?P<open>\{)|(?P<close>\})|\.loc\s(?P<loc>[^\n]*)|(?P<label>[\w$%]+)\s*:(?!:)"
    r"|(?P<directive>\.[^;]*);"
    r"|(?:@(?P<guard>!?[\w$%]+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>[^;]*);|(?P<empty>;))"
)
_LOC = re.compile(r"(\d+) (\d+) (\d+)(?:, function_name (\S+), inlined_at (\d+) (\d+) (\d+))?")
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)


class Symbol(NamedTuple):
    space: str  # `reg`, `param`, `shared`, `local`, `global` or `const`
    name: str
    type: str
    size: int  # in bytes. It is 0 for dynamic shared memory.
    alignment: int
    initial: str = ""


class SourcePlace(NamedTuple):
    file: int
    line: int
    function: str = ""  # the label of an inlined function's name
    caller: "SourcePlace | None" = None


class Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: str
    location: SourcePlace | None


@dataclass
class Scope:
    declarations: list[Symbol] = field(default_factory=list)
    tables: dict[str, list[str]] = field(default_factory=dict)  # of branch targets
    items: list["Statement | Scope | str"] = field(default_factory=list)  # A string is a label.


class Function(NamedTuple):
    results: list[Symbol]
    parameters: list[Symbol]
    directives: str  # such as `.maxntid 256, 1, 1`
    body: Scope


class PtxText:
    def __init__(self, text: str) -> None:
        text = _INLINE_ASSEMBLY.sub(_with_one_location, text)
        self.text = _COMMENT.sub(lambda match: match[1] or "", text)
        self.headers = {match["name"]: match for match in _FUNCTION.finditer(self.text)}
        files = re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', self.text)
        self.files = {int(number): _unescaped(path) for number, path in files}
        found = (each for line in _VARIABLE.findall(self.text) for each in declarations(line[:-1]))
        self.variables = {each.name: each for each in found}

    def function(self, name: str) -> Function:
        header = self.headers[name]
        results, parameters = (
            [each for part in (header[key] or "").split(",") for each in declarations(part)]
            for key in ("results", "parameters")
        )
        return Function(results, parameters, header["directives"], self._scope(header.end()))

    def string(self, label: str) -> str:
        """One of those in the debugging section."""
        found = re.search(rf"^{re.escape(label)}:((?:\s*\.b8 [\d,]+)+)", self.text, re.MULTILINE)
        codes = re.findall(r"\b\d+", found[1]) if found else []
        return bytes(map(int, codes)).decode(errors="replace").rstrip("\0")

    def _scope(self, position: int) -> Scope:
        scopes, location = [Scope()], None
        seen: dict[tuple[str, ...], SourcePlace] = {}
        while item := _ITEM.match(self.text, position):
            position, scope = item.end(), scopes[-1]
            if item["opcode"]:
                guard, opcode, operands = item.group("guard", "opcode", "operands")
                scope.items.append(Statement(guard, opcode, operands, location))
            elif item["loc"]:
                location = _location(item["loc"], seen)
            elif item["label"]:
                scope.items.append(item["label"])
            elif item["directive"]:
                _add_directive(scope, item["directive"])
            elif item["open"]:
                scopes.append(Scope())
                scope.items.append(scopes[-1])
            elif item["close"] and scopes.pop() and not scopes:
                return scope
        raise CannotEmulate(f"the PTX that starts with {self.text[position:][:60].strip()!r}")


def bits_of(type_: str) -> int:
    """Such as 32 for `f16x2`."""
    if type_ == "pred":
        return 1
    element, _, count = type_.partition("x")
    digits = [int(number) for number in re.findall(r"\d+", element)]
    return (1 + sum(digits) if element[0] == "e" else digits[0]) * int(count or 1)


def declarations(text: str) -> list[Symbol]:
    """Such as `.reg .b32 a, %r<4>` or `.shared .align 8 .b8 tile[64]`."""
    if not (match := _DECLARATION.match(text)):
        return []
    words = re.findall(r"\w+", match[1])
    space = next(x for x in words if x in ("reg", "param", "shared", "local", "global", "const"))
    type_ = next(x for x in words if re.fullmatch(r"pred|(bf|[bsuf])\d+(x2)?", x))
    size = max(bits_of(type_) // 8, 1) * next((int(x[1]) for x in words if x in ("v2", "v4")), 1)
    is_aligned = "align" in words and "ptr" not in words  # A pointer's is that of its target.
    alignment = int(words[words.index("align") + 1]) if is_aligned else size
    found = []
    for part in match[2].split(","):
        name, total = re.split(r"[\[<\s]", part.strip())[0], size
        for length in re.findall(r"\[(\d*)\]", part):
            total *= int(length or 0)
        count = re.search(r"<(\d+)>", part)
        names = [f"{name}{n}" for n in range(int(count[1]))] if count else [name]
        found += [Symbol(space, x, type_, total, alignment, match[3] or "") for x in names]
    return found


def _add_directive(scope: Scope, text: str) -> None:
    if text.startswith(".branchtargets"):
        label = scope.items.pop()
        assert isinstance(label, str)
        scope.tables[label] = text.replace(",", " ").split()[1:]
    elif not text.startswith((".pragma", ".callprototype", ".calltargets")):
        scope.declarations += declarations(text)


def _location(text: str, seen: dict[tuple[str, ...], SourcePlace]) -> SourcePlace | None:
    if not (match := _LOC.match(text.strip())):
        return None
    place, caller = match.group(1, 2, 3), match.group(5, 6, 7)
    seen[place] = SourcePlace(int(place[0]), int(place[1]), match[4] or "", seen.get(caller))
    return seen[place]


def _with_one_location(assembly: re.Match[str]) -> str:
    """LLVM numbers the lines of inline assembly as if they were lines of the source."""
    return re.sub(r"\n\s*\.loc\s[^\n]*", "", assembly[0])


def _unescaped(path: str) -> str:
    """Each byte of a name that is not ASCII is written in octal."""
    return os.fsdecode(codecs.escape_decode(os.fsencode(path))[0])

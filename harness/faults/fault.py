"""A planted fault: a small edit to a copy of a correct implementation's source."""

import importlib.util
import linecache
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from harness import add_draft_model
from harness.backend import Backend, Implementation


@dataclass(frozen=True)
class Fault:
    name: str
    check: str  # the one that is meant to catch it
    op: str
    module: str  # with a function named after the operation, or its class, or ROCm's binding
    edits: dict[str, str]  # from a text that is in the module once, to what replaces it
    symptom: str  # a part of the failure's message
    declares: dict[str, Any] = field(default_factory=dict)
    shows_in: str | None = None  # another operation, of the `triton` backend, that relies on `op`

    def backend(self) -> Backend:
        backend, edited = Backend(self.name), vars(edited_copy(self.module, self.edits, self.name))
        if binding := edited.get("RocmModel"):
            add_draft_model(backend, binding)
            return backend
        name = self.op if self.op in edited else _correct(self.op).target.__name__
        backend.implements(self.op, **self.declares)(edited[name])
        if self.shows_in:
            backend.implementations[self.shows_in] = _correct(self.shows_in)
        return backend


def edited_copy(original: str, edits: dict[str, str], name: str) -> ModuleType:
    spec = importlib.util.find_spec(original)
    assert spec is not None
    assert spec.origin is not None
    source = Path(spec.origin).read_text(encoding="utf-8")
    for right, wrong in edits.items():
        if source.count(right) != 1:
            raise LookupError(f"{right!r} must be in {original} exactly once")
        source = source.replace(right, wrong)
    module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
    file = module.__file__ = f"{spec.origin}[{name}]"
    # Triton reads a kernel's source through linecache, and so do failure messages.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), vars(module))
    return module


def _correct(op: str) -> Implementation:
    from harness.backends.triton import backend  # late, since some faults need no Triton

    return backend.implementations[op]

"""A planted fault: a small edit to a copy of a correct implementation's source."""

import importlib.util
import linecache
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from harness.backend import Backend


@dataclass(frozen=True)
class Fault:
    name: str
    check: str  # the one that is meant to catch it
    op: str
    module: str  # which has a function named after the operation
    edits: dict[str, str]  # from a text that is in the module once, to what replaces it
    symptom: str  # a part of the failure's message
    declares: dict[str, Any] = field(default_factory=dict)

    def backend(self) -> Backend:
        backend = Backend(self.name)
        backend.implements(self.op, **self.declares)(getattr(self._edited_module(), self.op))
        return backend

    def _edited_module(self) -> ModuleType:
        spec = importlib.util.find_spec(self.module)
        assert spec is not None
        assert spec.origin is not None
        source = Path(spec.origin).read_text(encoding="utf-8")
        for right, wrong in self.edits.items():
            if source.count(right) != 1:
                raise LookupError(f"{right!r} must be in {self.module} exactly once")
            source = source.replace(right, wrong)
        module = sys.modules[f"{__package__}.{self.name}"] = ModuleType(
            f"{__package__}.{self.name}"
        )
        file = module.__file__ = f"{spec.origin}[{self.name}]"
        # Triton reads a kernel's source through linecache, and so do failure messages.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec"), vars(module))
        return module

"""A planted fault: a small edit to a copy of a correct implementation's source."""

import importlib.util
import linecache
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from harness.runtime.implementation import Implementation

if TYPE_CHECKING:
    from harness.runtime.backend import Backend


@dataclass(frozen=True)
class Fault:
    name: str
    check: str  # the one that is meant to catch it
    op: str
    module: str  # with a function named after the operation, or its class, or ROCm's binding
    edits: dict[str, str]  # from a text that is in the module once, to what replaces it
    message: str  # a part of what the failure must say
    declares: dict[str, Any] = field(default_factory=dict)
    shows_in: str | None = None  # another operation, of the `triton` backend, that relies on `op`
    used_by: Sequence[str] = ()  # if `module` is only a part: each module from it to the operation
    reports: Sequence[str] = ()  # the public bugs that it reproduces

    def backend(self) -> "Backend":
        # Imported late, since a loader fault must be planted before the draft model loads.
        from harness.backends.draft import add_draft_model
        from harness.runtime.backend import Backend

        backend, edited = Backend(self.name), vars(self._implementation())
        if binding := edited.get("RocmModel"):
            add_draft_model(backend, binding)
            return backend
        name = self.op if self.op in edited else _correct(self.op).target.__name__
        backend.implements(self.op, **self.declares)(edited[name])
        if self.shows_in:
            backend.implementations[self.shows_in] = _correct(self.shows_in)
        return backend

    def why_it_cannot_run(self) -> str | None:
        """Asked only if its backend fails to load."""
        return None if importlib.util.find_spec("triton") else "They need Triton."

    def _implementation(self) -> ModuleType:
        copies = {self.module: edited_copy(self.module, self.edits, self.name)}
        for user in self.used_by:
            originals = {name: importlib.import_module(name) for name in [*copies, user]}
            sys.modules.update(copies)
            try:
                copies[user] = edited_copy(user, {}, f"{self.name}.{user}")
            finally:
                sys.modules.update(originals)
        return copies.popitem()[1]


@dataclass(frozen=True)
class LoaderFault:
    """A fault in what no backend supplies, such as a config's reader. Only `tests/` can see it."""

    name: str
    op: str  # `config` or `worker`
    module: str
    edits: dict[str, str]
    test: str  # that is meant to catch it
    reports: Sequence[str]

    def plant(self) -> None:
        """Plant it for this whole process, which must not have imported the module yet."""
        assert self.module not in sys.modules
        sys.modules[self.module] = edited_copy(self.module, self.edits, self.name)


def edited(source: str, edits: dict[str, str], name: str) -> str:
    for right, wrong in edits.items():
        if source.count(right) != 1:
            raise LookupError(f"{right!r} must be in {name} exactly once")
        source = source.replace(right, wrong)
    return source


def edited_copy(original: str, edits: dict[str, str], name: str) -> ModuleType:
    spec = importlib.util.find_spec(original)
    assert spec is not None
    assert spec.origin is not None
    source = edited(Path(spec.origin).read_text(encoding="utf-8"), edits, original)
    module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}")
    file = module.__file__ = f"{spec.origin}[{name}]"
    # Triton reads a kernel's source through linecache, and so do failure messages.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), vars(module))
    return module


def _correct(op: str) -> Implementation:
    from harness.backends.triton import backend  # late, since some faults need no Triton

    return backend.implementations[op]

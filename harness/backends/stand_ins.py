"""Import an engine's kernels with no device, and without the engine around them."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

VENDORS = ("aiter", "fla", "sglang", "vllm", "vllm_ascend")


@dataclass(frozen=True)
class StandIns:
    """What one vendor's imports get while `active`. A module's name covers those below it.

    Other vendors' packages are then missing, whether or not they are installed or loaded.
    """

    own: tuple[str, ...]  # the packages of `VENDORS` that it may see
    bare: tuple[str, ...] = ()  # single packages whose `__init__` is not run
    absent: tuple[str, ...] = ()  # modules that are made up
    real: tuple[str, ...] = ()  # exceptions to `absent`
    values: Mapping[str, Any] = field(default_factory=dict)  # what any made-up module has
    in_torch: Mapping[str, Any] = field(default_factory=dict)  # what a device's torch would have
    environment: Mapping[str, str] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        others = tuple(name for name in VENDORS if name not in self.own)
        hidden = {name: sys.modules.pop(name) for name in self._loaded(others)}
        missing: dict[str, Any] = dict.fromkeys(others)
        sys.modules.update(missing)
        sys.meta_path.insert(0, self)
        try:
            with patch.dict(os.environ, self.environment), _added_to_torch(self.in_torch):
                yield
        finally:
            sys.meta_path.remove(self)
            for name in {*others, *self._loaded(others)}:
                del sys.modules[name]
            sys.modules.update(hidden)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.bare and not self._is_absent(name):
            return None
        found = PathFinder.find_spec(name, path)
        loader: Any = self
        spec = ModuleSpec(name, loader, is_package=True)
        spec.submodule_search_locations = list((found and found.submodule_search_locations) or [])
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._is_absent(module.__name__):
            vars(module).update(self.values, __getattr__=_make_up)

    def _is_absent(self, name: str) -> bool:
        return _is_under(name, self.absent) and not _is_under(name, self.real)

    def _loaded(self, others: tuple[str, ...]) -> list[str]:
        roots = tuple(name for name in others + self.absent if sys.modules.get(name))
        names = [name for name in sys.modules if name.startswith(roots)] if roots else []
        return [name for name in names if _is_under(name, others) or self._is_absent(name)]


def _added_to_torch(attributes: Mapping[str, Any]) -> AbstractContextManager[object]:
    return patch.multiple("torch", create=True, **attributes) if attributes else nullcontext()


def _is_under(name: str, packages: tuple[str, ...]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def _make_up(name: str) -> "_MadeUp":
    if name.startswith("__"):
        raise AttributeError(name)
    return _MadeUp(name, (), {})


class _MadeUp(type):
    """A class to derive from or decorate with. It never decides a branch of the vendor's."""

    def __getattr__(cls, name: str) -> "_MadeUp":
        return _make_up(name)

    def __call__(cls, *args: Any, **kwargs: Any) -> "_MadeUp":
        return cls

    def __getitem__(cls, parameters: Any) -> "_MadeUp":
        return cls

    def __bool__(cls) -> NoReturn:
        raise ImportError(f"`{cls.__name__}` decides a branch, but has only a stand-in")

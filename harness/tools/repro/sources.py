"""Copy source files, with those that they import from this project or from beside a backend."""

import ast
import importlib.util
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from harness.backends import cuda
from harness.core import public
from harness.core.suites import PROJECT

PACKAGES = ("harness", "reference", "reports")
# The real `Backend` and `operation` import every contract, and Hypothesis with them.
BARE_BACKEND = Path(__file__).with_name("bare_backend.py")
BARE_OPERATION = f"{__package__}.bare_operation"
PUBLIC_MODULES = public.MODULES | {"operation": BARE_OPERATION}


def copy_sources(modules: Iterable[str], file: Path | None, folder: Path) -> None:
    """The project's go into `support/`. A backend's `file` and its neighbours go in `backend/`."""
    waiting, seen = [*modules, public.__name__], set[str]()
    if file:
        waiting += _imports(file, "") if file.suffix == ".py" else []
        for own in {file, *_cuda_sources(file.parent)}:
            _copy(own, folder / "backend" / own.relative_to(file.parent))
    while waiting:
        name = waiting.pop()
        if name in seen or not name:
            continue
        seen.add(name)
        is_ours = name.partition(".")[0] in PACKAGES
        root = PROJECT if is_ours else file.parent if file else Path.cwd()
        path = root.joinpath(*name.split("."))
        found = next(
            (p for p in (path / "__init__.py", path.with_suffix(".py")) if p.is_file()), None
        )
        if found is None:
            continue
        source = BARE_BACKEND if name == "harness.runtime.backend" else found
        _copy(source, folder / ("support" if is_ours else "backend") / found.relative_to(root))
        if is_ours and found.name == "__init__.py" and name.startswith("harness.emulation."):
            for part in (x for x in path.rglob("*") if x.suffix in (".cpp", ".h")):
                _copy(part, folder / "support" / part.relative_to(root))
        package = name if found.name == "__init__.py" else name.rpartition(".")[0]
        # Of the public names, only those that some file uses are copied.
        waiting += _imports(source, package) if name not in ("harness", public.__name__) else []
        waiting.append(name.rpartition(".")[0])
    with (folder / "support/harness/__init__.py").open("a", encoding="utf-8") as interface:
        interface.write(f'\n\nMODULES["operation"] = "{BARE_OPERATION}"\n')


def _cuda_sources(folder: Path) -> Iterator[Path]:
    """Those that the backend has compiled from its folder, which may hold an environment too."""
    own = (file for file in cuda.READ if file.is_relative_to(folder))
    return (file for file in own if not file.is_relative_to(sys.prefix))


def _imports(file: Path, package: str) -> Iterator[str]:
    """Every name that may be a module's. The caller skips those that it cannot find."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                with suppress(ImportError):
                    base = importlib.util.resolve_name("." * level + (module or ""), package)
                    yield from (base, *(f"{base}.{alias.name}" for alias in names))
            case ast.alias(name) | ast.Attribute(_, name) if name in PUBLIC_MODULES:
                yield PUBLIC_MODULES[name]
            case ast.Constant(str(text)) if all(map(str.isidentifier, text.split("."))):
                yield from [text] * ("." in text)


def _copy(source: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, to)

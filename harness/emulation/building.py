"""Run compilers, and keep what they make in a cache that all processes share."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from filelock import FileLock

from harness.core.errors import BadInput
from harness.core.frames import MAX_MESSAGE

CACHE = "HARNESS_CACHE"  # This variable names the cache's folder.


class CompilerError(BadInput):
    pass


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dspark-conformance")
    return Path(os.environ.get(CACHE) or usual).absolute()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def contents(files: Iterable[Path]) -> list[bytes]:
    return [file.read_bytes() for file in sorted(files)]


def built(name: str, key: object, make: Callable[[Path], object]) -> Path:
    """The folder that `make` has filled, now or for an earlier call with the same key."""
    folder = cache_folder() / f"{name}-{digest(key)}"
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.exists():
                (unfinished := Path(scratch, name)).mkdir()
                make(unfinished)
                unfinished.rename(folder)
    except OSError as error:
        raise BadInput(f"cannot build in {folder.parent}: {error}. Set {CACHE}.") from None
    return folder


def run_tool(*command: object, cwd: Path | None = None) -> str:
    words = list(map(str, command))
    done = subprocess.run(
        words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise CompilerError(f"{Path(words[0]).name} fails:\n{done.stderr[:MAX_MESSAGE].strip()}")
    return done.stdout


@cache
def host_compiler() -> str:
    name = os.environ.get("CXX") or "g++"
    if (found := shutil.which(name)) is None:
        raise BadInput(
            f"compiled code is emulated with the C++ compiler {name}, which is missing. "
            "Install it, as with `apt install g++`, or name another in CXX."
        )
    return found

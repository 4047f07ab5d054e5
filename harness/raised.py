"""Turn what a backend raises into a short verdict that points at the backend's own line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from harness.emulation.checker import Checker
from harness.emulation.source import is_machinery
from harness.errors import CannotEmulate, Failure, Kind, Unsupported

MAX_MESSAGE = 2000  # characters
_HARNESS = Path(__file__).parent
_NOT_THE_BACKEND = (str(Path(torch.__file__).parent) + "/", str(_HARNESS / "probes"), "<frozen")


@contextmanager
def blamed_on_backend(checker: Checker) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, MemoryError, torch.OutOfMemoryError, Unsupported):
        raise
    except CannotEmulate as error:
        raise CannotEmulate(
            f"The emulator cannot compute {error}, so it gives no verdict. Run this on a device."
            f"{_where(error)}"
        ) from error
    except BaseException as error:  # sys.exit, too
        raise checker.stray or Failure(describe(error), Kind.EXCEPTION) from error
    if checker.stray:
        raise checker.stray


def describe(error: BaseException) -> str:
    text = f"{type(error).__name__}: {str(error)[:MAX_MESSAGE]}".removesuffix(": ")
    return text + _where(error)


def is_backends(file: str) -> bool:
    """Whether a source file is none of torch's, Triton's, the emulator's or the harness's core."""
    return not (
        is_machinery(file) or file.startswith(_NOT_THE_BACKEND) or Path(file).parent == _HARNESS
    )


def _where(error: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_backends(frame.filename):
            return f"\n    at {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}"
    return ""

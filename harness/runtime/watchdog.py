"""Leave a note of what this process is doing, for its parent to read if it dies or hangs.

The note's first line says what is running. After it, faulthandler writes the Python stack at a
crash, or at a hang, which it then ends. faulthandler does not need the GIL, so it also ends hangs
in native code.
"""

import faulthandler
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from harness.core.findings import Finding, SourceLine, finding
from harness.core.frames import is_backend_code
from harness.core.suites import PROJECT

SECONDS_ON_HOST, LONG_SECONDS = 90, 600  # On a device, a first call may autotune for minutes.
_OUR_FOLDERS = tuple(f"{PROJECT / name}{os.sep}" for name in ("harness", "suites"))


class Watchdog:
    """A process has one. It does nothing until it is started."""

    def __init__(self) -> None:
        self.seconds: float = 0  # 0 for no limit
        self._file: BinaryIO | None = None
        self._noted: object = None
        self._started, self._at_least = -math.inf, 0.0

    def start(self, note: Path, seconds: float) -> None:
        self._file, self.seconds = note.open("ab", buffering=0), seconds

    def watch(self, what: object, *, at_least: float = 0) -> None:
        """Note `what` is running, and restart the clock."""
        if self._file is None:
            return
        self._note(what)
        self._at_least = at_least
        faulthandler.enable(self._file, all_threads=False)
        # Each restart costs a thread, and most calls take a tiny part of the limit.
        if self.seconds and time.monotonic() - self._started > self.seconds / 100:
            self._started, seconds = time.monotonic(), max(self.seconds, at_least)
            faulthandler.dump_traceback_later(seconds, file=self._file, exit=True)

    def rest(self) -> None:
        if self._file is not None:
            self._note(None)
            self._started = -math.inf
            faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def watching(self, what: object, *, at_least: float = 0) -> Iterator[None]:
        self.watch(what, at_least=at_least)
        try:
            yield
        finally:
            self.rest()

    @contextmanager
    def waiting_for_a_compiler(self) -> Iterator[None]:
        """A build may take minutes, and is not the kernel's time."""
        what, was_running = self._noted, self._noted is not None
        self.rest()
        try:
            yield
        finally:
            if was_running:
                self.watch(what, at_least=self._at_least)

    def give_up(self, what: object) -> None:
        """End this process, if it has a parent to read `what` and to replace it."""
        if self._file is not None:
            self._note(what)
            os._exit(1)

    def _note(self, what: object) -> None:
        if self._file is not None and self._noted != what:
            self._noted = what
            self._file.truncate(0)
            self._file.write(msgspec.json.encode(what, enc_hook=float) + b"\n")


WATCHDOG = Watchdog()


def read_note(note: Path) -> tuple[object, Finding]:
    """What a process that has died was doing, in JSON's types, and how it died."""
    first, _, dump = note.read_text(encoding="utf-8", errors="replace").partition("\n")
    what, line = msgspec.json.decode(first or "null"), _backend_line(dump)
    if hang := re.match(r"Timeout \((.+)\)!", dump):
        return what, finding("process/timeout", line=line, limit=hang[1])
    fatal = re.match(r"Fatal Python error: (.+)", dump)
    cause = fatal[1] if fatal else "it exited or was killed"
    return what, finding("process/crash", line=line, cause=cause)


def _backend_line(dump: str) -> SourceLine | None:
    """A dump lists each thread's frames, innermost first. A backend's come before one of ours."""
    for thread in dump.split("most recent call first"):
        frames = re.findall(r'File "(.+)", line (\d+) in (.+)', thread)
        ours = [n for n, (file, _, _) in enumerate(frames) if file.startswith(_OUR_FOLDERS)]
        for file, number, function in frames[: max(ours, default=0)]:
            if is_backend_code(file):
                return SourceLine(file, int(number), function)
    return None

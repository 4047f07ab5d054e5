"""The reasons, other than a backend's `Failure`, for which a command or a check stops."""

import difflib
from collections.abc import Collection


class BadInput(Exception):
    """Something that the user gave is wrong. The message says what to do about it."""


class Unavailable(BadInput):
    """A backend exists, but cannot run here."""


class OtherPlatform(Unavailable):
    """A backend is for another platform, so a run that has others leaves it out."""


class Unsupported(Exception):
    """Raised by a backend to decline a shape or a type, with the reason."""


class Inconclusive(Exception):
    """A check has too few samples or too little memory. The message says how much it needs."""


class CannotEmulate(Exception):
    """The emulator cannot compute this correctly, so it gives no verdict."""

    def __init__(self, what: str, line: object = None) -> None:
        super().__init__(what)
        self.line = line  # of a compiled kernel, which no traceback has


class WantsGpu(CannotEmulate):
    """A backend seems to insist that its tensors are on a GPU."""


def suggestion(name: str, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require_one_of(choices: Collection[str], name: object, what: str, hint: str = "") -> None:
    """Refuse a name that is not among the choices, and suggest the nearest."""
    if isinstance(name, str) and name in choices:
        return
    guess = suggestion(str(name), choices)
    raise BadInput(f"unknown {what} {name!r}.{guess} Choose from: {', '.join(choices)}{hint}.")

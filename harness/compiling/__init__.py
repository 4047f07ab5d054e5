"""Compile the Triton kernels that a call launches for the platform's chip, there or not."""

import atexit
import importlib.util
from collections.abc import Iterator
from functools import cache

from harness.case import Case
from harness.compiling.needs import Needs
from harness.errors import Failure, Kind, Unsupported
from harness.helper import Died, Helper
from harness.subject import Subject
from harness.ticket import Ticket, ticket_for


def compile_kernels(subject: Subject, case: Case) -> list[Needs]:
    """Raises `Failure` if one does not compile, or needs more than the chip has."""
    platform = subject.platform
    if platform.name not in ("cuda", "rocm") or importlib.util.find_spec("triton") is None:
        raise Unsupported("compiling needs Triton, and the platform cuda or rocm")
    if not platform.emulated:
        from harness.compiling.on_device import kernels_launched

        return kernels_launched(subject, case)
    try:
        answers = _compiler(platform.arch).start(_compile, ticket_for(subject, case))
        return [Needs(**needs) for needs in answers]
    except Died as death:
        _compiler.cache_clear()
        raise Failure(f"The compiler crashed: {death}", Kind.COMPILE) from None


@cache
def _compiler(arch: str) -> Helper:
    """This process interprets Triton, and so can no longer compile it."""
    helper = Helper()
    atexit.register(helper.close)
    return helper


def _compile(ticket: Ticket) -> Iterator[dict[str, object]]:
    from harness.emulation.compiler import compile_call

    return compile_call(ticket)

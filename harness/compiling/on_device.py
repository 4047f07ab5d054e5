"""On a real device a launch compiles its kernel, and refuses one that does not fit."""

from typing import Any
from unittest import mock

from triton.runtime.jit import JITFunction

from harness.case import Case
from harness.compiling.needs import Needs, needs_of
from harness.subject import Subject


def kernels_launched(subject: Subject, case: Case) -> list[Needs]:
    launch, latest = JITFunction.run, {}

    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An autotuner's last launch is of the configuration that won.
        compiled = latest[self] = launch(self, *args, **kwargs)
        return compiled

    with mock.patch.object(JITFunction, "run", watched):
        subject.run(case)
    return [needs_of(compiled) for compiled in latest.values() if compiled is not None]

"""Compile the Triton kernels that a call launches for the platform's chip, present or not."""

import importlib.util
import os
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from harness.checks.remote import RemoteTest
from harness.core.case import Case
from harness.core.errors import CannotEmulate, Unsupported
from harness.core.findings import Failure, FailureKind, Finding, finding
from harness.core.frames import describe
from harness.emulation.triton.resources import ResourceUsage, usage_of
from harness.runtime.new_memory import filling_new_memory
from harness.runtime.op_subject import OpSubject
from harness.runtime.processes import cause_of_death, process_pool
from harness.runtime.requirements import require_layouts
from harness.runtime.usual_kernel import noting_fallbacks

if TYPE_CHECKING:
    from harness.emulation.triton.compiler import Compiler

_OPEN_POOLS = ExitStack()


def compile_kernels(subject: OpSubject, case: Case) -> list[ResourceUsage]:
    """Raises `Failure` if a kernel does not compile, or needs more than the chip has."""
    if not _can_compile(subject):
        raise Unsupported("compiling needs Triton, and the platform cuda or rocm")
    if not subject.platform.emulated:
        with _launched_on_device() as kernels:
            subject.run(case)
        return kernels
    test, every_config = RemoteTest.of(subject, case), subject.level == "full"
    try:
        outcome, notes = (
            _compiler(subject.platform.arch).submit(_compile, test, every_config).result()
        )
    except BrokenExecutor as death:
        _compiler.cache_clear()
        crash = finding("compile/crash", error=cause_of_death(death))
        raise Failure(crash, kind=FailureKind.COMPILE) from None
    subject.remark(*notes)
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


@contextmanager
def greatest_usage(subject: OpSubject, case: Case) -> Iterator[dict[str, int]]:
    """Wrap the case's calls. Afterwards the dict has the most that any kernel uses."""
    greatest: dict[str, int] = {}
    if _can_compile(subject) and not subject.platform.emulated:
        with _launched_on_device() as kernels:
            yield greatest
    else:
        yield greatest
        has_kernels = _can_compile(subject) and subject.kernels
        kernels = compile_kernels(subject, case) if has_kernels else []
    for name in ("registers", "spilled_bytes", "shared_bytes") if kernels else ():
        greatest[name] = max(getattr(usage, name) for usage in kernels)


def _can_compile(subject: OpSubject) -> bool:
    has_triton = importlib.util.find_spec("triton") is not None
    return has_triton and subject.platform.name in ("cuda", "rocm")


@contextmanager
def _launched_on_device() -> Iterator[list[ResourceUsage]]:
    """A real launch compiles its kernel, and raises if it does not fit. Fills the list on exit."""
    from triton.runtime.jit import JITFunction  # late, since Triton is optional

    launch, latest = JITFunction.run, {}
    kernels: list[ResourceUsage] = []

    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An autotuner's last launch is of the configuration that won.
        compiled = latest[self] = launch(self, *args, **kwargs)
        return compiled

    with mock.patch.object(JITFunction, "run", watched):
        yield kernels
    kernels += [usage_of(compiled) for compiled in latest.values() if compiled is not None]


@cache
def _compiler(arch: str) -> Executor:
    """This process interprets Triton, and so can no longer compile it."""
    return _OPEN_POOLS.enter_context(process_pool())


def _compile(
    test: RemoteTest, every_config: bool
) -> tuple[list[ResourceUsage] | Failure, list[Finding]]:
    """In the compiler's process."""
    os.environ.pop("TRITON_INTERPRET", None)  # before Triton is imported
    from harness.emulation.triton.compiler import Compiler

    compiler = Compiler(test.platform.name, test.platform.arch, every_config)
    subject = test.load()
    try:
        return compile_call(compiler, subject, test.case), subject.remarks
    except Failure as failure:
        return failure, subject.remarks
    except Unsupported as reason:  # A backend's own subclass could not be sent back.
        raise Unsupported(str(reason)) from None


def compile_call(compiler: "Compiler", subject: OpSubject, case: Case) -> list[ResourceUsage]:
    """Make the case's first call in a process where `compiler` has taken over every launch."""
    with subject.session(case) as session:
        step = next(session.steps())
    args = step.problem.args | step.before.views()
    require_layouts(subject.implementation.requires, args)
    try:
        # No kernel will fill new tensors, and the launch code may go on to use them as indices.
        with filling_new_memory(torch.Tensor.zero_), noting_fallbacks(subject.remark):
            subject.op.invoke(subject.implementation.build(), args)
    except Unsupported:
        raise
    except Exception as error:
        if not compiler.failure:
            raise CannotEmulate(
                "The launch code fails when its kernels are compiled and not run: "
                + describe(error)
            ) from error
    if compiler.failure:
        raise compiler.failure
    return list(compiler.compiled.values())

"""Make each Triton launch compile its kernel for a chip that is not there, and run nothing.

This needs a process of its own, since the interpreter's patches cannot be undone.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import PTXASError
from triton.runtime.jit import JITFunction

from harness import emulation
from harness.core.chips import MAX_THREADS, RESOURCES
from harness.core.findings import Failure, FailureKind, Finding, SourceLine, finding
from harness.core.frames import MAX_MESSAGE
from harness.emulation.triton import driver
from harness.emulation.triton.resources import ResourceUsage, usage_of

_launch = JITFunction.run
_emulate_driver = cache(driver.install_driver)


class DoesNotFit(Failure):
    """A failure for which an autotuner skips the configuration."""


class Compiler:
    """Takes over all of this process's launches, from the moment that it is made."""

    def __init__(self, platform: str, arch: str, every_config: bool) -> None:
        self.arch, self.every_config = arch, every_config
        self.compiled: dict[str, ResourceUsage] = {}
        self.failure: Failure | None = None  # kept, in case the backend swallows the exception
        _emulate_driver(platform, arch)
        emulation.only_compile(platform, arch)
        JITFunction.run = _as_method(self._compile)
        Autotuner.run = _as_method(self._autotune)

    def _compile(self, kernel: Any, /, *args: Any, warmup: bool, **kwargs: Any) -> None:
        code = kernel.fn.__code__
        line = SourceLine(code.co_filename, code.co_firstlineno, code.co_name)
        about = {"line": line, "kernel": code.co_name, "arch": self.arch}
        try:
            binary = _launch(kernel, *args, warmup=True, **kwargs)
        except Exception as error:
            skipped = isinstance(error, CompileTimeAssertionFailure | PTXASError)
            rejected = finding("compile/rejected", error=_root_cause(error), **about)
            self._fail(DoesNotFit if skipped else Failure, rejected)
        usage = usage_of(binary)
        threads = binary.metadata.num_warps * binary.metadata.target.warp_size
        for name, needed, limit in [
            ("compile/shared-memory", usage.shared_bytes, RESOURCES[self.arch].shared_bytes),
            ("compile/threads", threads, MAX_THREADS),
        ]:
            if needed > limit:
                self._fail(DoesNotFit, finding(name, needed=needed, limit=limit, **about))
        self.compiled[binary.hash] = usage

    def _autotune(self, tuner: Any, /, *args: Any, **kwargs: Any) -> None:
        """On a chip the autotuner skips configurations that do not fit, so one is enough."""
        tuner.nargs, fits = dict(zip(tuner.arg_names, args, strict=False)), False
        for config in tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs:
            if config.pre_hook:
                config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
            with suppress(DoesNotFit):
                tuner.fn.run(*args, **kwargs, **config.all_kwargs())
                tuner.best_config, fits = config, True
            if fits and not self.every_config:
                break
        if not fits and self.failure:
            if len(tuner.configs) > 1:
                self._fail(DoesNotFit, *self.failure.findings, finding("compile/autotuned"))
            raise self.failure
        self.failure = None

    def _fail(self, error: type[Failure], *findings: Finding) -> NoReturn:
        self.failure = error(*findings, kind=FailureKind.COMPILE)
        raise self.failure


def _as_method(function: Callable[..., None]) -> Callable[..., None]:
    return lambda self, /, *args, **kwargs: function(self, *args, **kwargs)


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each kernel function on the way to it."""
    while isinstance(error.__cause__, type(error)):
        error = error.__cause__
    return f"{type(error).__name__}: {str(error)[-MAX_MESSAGE:]}"

"""What is under test: a backend on a platform. A subject lives for one test."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple

import torch
from typing_extensions import TypeVar

from harness.core.case import Case
from harness.core.errors import BadInput, CannotEmulate, Inconclusive, Unsupported, WantsGpu
from harness.core.findings import Failure, FailureKind, Finding, finding
from harness.core.frames import describe, headline, raised_at
from harness.core.op import Contract
from harness.core.platform import Platform
from harness.emulation.memory.checker import Checker
from harness.runtime.backend import Backend
from harness.runtime.global_settings import own_settings
from harness.runtime.launches import device_launches
from harness.runtime.usual_kernel import noting_fallbacks

C = TypeVar("C", bound=Contract, default=Any)

_WANTS_A_GPU = re.compile(
    r"\.is_cuda\b|\.device\.type\b|not compiled with CUDA|No \w+ GPUs|no NVIDIA driver"
    r"|pin_memory|[Pp]inned memory"
)


class Fallback(NamedTuple):
    case: Case  # the case that ran in place of the declined one
    reason: str  # why the backend declined the original case


@dataclass
class Subject(Generic[C]):
    """`OpSubject` is one operation, and `EngineSubject` keeps state over many steps."""

    CONTRACTS: ClassVar[Mapping[str, Any]]  # all that a subject of this class can be tested against

    contract: C
    backend: Backend
    platform: Platform
    spec: str = ""  # what another process can load the backend by
    level: str = "quick"
    before_call: Callable[[Case], None] = lambda case: None  # restarts the watchdog's clock
    is_known: Callable[..., bool] = lambda failure, *cases: False
    # What goes into the test's result.
    metrics: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, None] = field(default_factory=dict)  # that were launched, in order
    interpreters: set[str] = field(default_factory=set)  # that ran them
    counts_costs: bool = False  # of compiled code, which slows it
    remarks: list[Finding] = field(default_factory=list)  # warnings and notes
    elements_watched: int = 0  # for stray writes
    fallback: Fallback | None = None
    served_by: str = ""  # for a subject of several operations: which backend ran each

    @property
    def is_emulated(self) -> bool:
        """On the cpu platform too, a Triton kernel can only have been interpreted."""
        return self.platform.emulated or (self.platform.on_host and bool(self.kernels))

    def require_support(self, case: Case) -> None:
        if reason := case.unsupported_on(self.platform.arch):
            raise Unsupported(reason)

    def remark(self, *findings: Finding) -> None:
        self.remarks += [each for each in findings if each not in self.remarks]

    @contextmanager
    def running_backend(self, checker: Checker, *, timed: bool = False) -> Iterator[None]:
        """Wrap any work of the backend's, and turn what it raises into a `Failure`."""
        on_host = self.platform.on_host
        watching = checker.watching() if on_host else device_launches(checker.launches)
        try:
            with (
                own_settings(self.backend._settings),
                noting_fallbacks(self.remark),
                nullcontext() if timed else watching,
            ):
                yield
        except (KeyboardInterrupt, MemoryError, torch.OutOfMemoryError, Unsupported, Inconclusive):
            raise
        except BadInput:  # such as a compiler that is missing
            raise
        except CannotEmulate as error:
            line = error.line or raised_at(error)
            raise CannotEmulate(
                f"The emulator cannot compute {error}, so it gives no verdict. "
                "Run this on a device." + (f"\n    at {line}" if line else "")
            ) from error
        except Failure as failure:
            raise failure from None
        except BaseException as error:  # sys.exit, too
            if on_host and _WANTS_A_GPU.search(describe(error)):
                raise WantsGpu(
                    "The backend insists on a GPU, and the tensors are on the CPU. Use their own "
                    f"device, and do not assert which it is, or pin memory.\n{describe(error)}"
                ) from error
            name = f"exception/{type(error).__name__}"
            raised = finding(name, line=raised_at(error), error=headline(error))
            raise Failure(raised, kind=FailureKind.EXCEPTION) from error
        finally:
            self.kernels.update(dict.fromkeys(checker.launches))
            self.interpreters |= checker.interpreters

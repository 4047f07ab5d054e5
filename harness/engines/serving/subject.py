"""A whole engine under test."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from harness.core.case import Case
from harness.core.errors import Unsupported
from harness.core.findings import finding
from harness.engines.contract import Engine
from harness.engines.serving.cases import SERVER, ServingParams
from harness.engines.serving.checkpoints import ServedPair
from harness.engines.serving.driver import Setup
from harness.engines.serving.process import run_engine
from harness.engines.serving.source import EngineSource
from harness.engines.serving.trace import Trace
from harness.engines.serving.workload import ScheduledRequest
from harness.runtime.backend import Backend
from harness.runtime.subject import Subject
from harness.runtime.watchdog import WATCHDOG

PLATFORMS = ("cuda", "rocm")


class EngineBackend(Backend):
    """What `--engine` adds to a run's backends."""

    def __init__(self, source: EngineSource) -> None:
        known = Path(__file__).parents[1] / source.name / "known_failures.toml"
        super().__init__(f"{source.name}-engine", PLATFORMS, known_failures=known)
        self.source = source

    def __str__(self) -> str:
        return f"{self.name} ({self.source})"

    @property
    def implemented(self) -> list[str]:
        return [SERVER.name]


@dataclass
class ServerSubject(Subject[Engine]):
    CONTRACTS = MappingProxyType({SERVER.name: SERVER})

    replaced: set[str] = field(default_factory=set)  # compiled operators

    def serve(self, case: Case, pair: ServedPair, requests: list[ScheduledRequest]) -> list[Trace]:
        """Start the engine, serve the requests, and return each rank's trace."""
        assert isinstance(self.backend, EngineBackend)
        assert isinstance(case.params, ServingParams)
        self.require_support(case)
        if not self.platform.on_host and case.params.ranks > self.platform.device_count():
            raise Unsupported(f"it takes {case.params.ranks} devices")
        with tempfile.TemporaryDirectory() as folder:
            setup = Setup(
                self.platform, pair.params, requests, *pair.export(Path(folder)), case.seed
            )
            WATCHDOG.rest()  # The engine's process has a watchdog of its own, for each step.
            traces = run_engine(self.backend.source, setup, WATCHDOG.seconds)
        self.before_call(case)
        self.kernels.update(dict.fromkeys(traces[0].kernels))
        self.interpreters |= traces[0].interpreters
        if self.platform.emulated:
            self._note_replaced(traces[0].replaced)
        return traces

    def _note_replaced(self, names: list[str]) -> None:
        """One note covers all the cases that a search serves."""
        self.replaced.update(names)
        self.remarks = [each for each in self.remarks if each.symptom != "replaced"]
        self.remark(finding("engine/replaced", names=", ".join(sorted(self.replaced)) or "none"))

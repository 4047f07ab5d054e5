"""The plan of a run: its options, checked and resolved."""

import re
import shlex
import zlib
from argparse import Namespace
from dataclasses import dataclass, replace

from harness import emulation
from harness.backends.known_failures import Entry, read_known_failures
from harness.backends.loader import BUILT_IN, Loaded, default_backends, load
from harness.core.case import Case
from harness.core.errors import BadInput, OtherPlatform, Unavailable, require_one_of
from harness.core.op import Contract
from harness.core.platform import Platform, choose
from harness.core.suites import CHECKS, TIMED
from harness.engines.serving.cases import SERVER
from harness.engines.serving.source import EngineSource
from harness.engines.serving.subject import EngineBackend
from harness.engines.subject import ENGINES
from harness.judging.check import Check
from harness.ops import OPS

CONTRACTS: dict[str, Contract] = {**OPS, **ENGINES, SERVER.name: SERVER}  # the built-in ones


@dataclass(frozen=True)
class Plan:
    options: Namespace
    platform: Platform
    backends: dict[str, Loaded]
    known: dict[str, list[Entry]]  # by backend
    left_out: list[str]  # each backend or operation that was asked for and does not run, and why
    case: Case | None
    shard: tuple[int, int]

    @property
    def level(self) -> str:
        return self.options.level

    @property
    def seed(self) -> int:
        return self.options.seed

    @property
    def checks(self) -> list[str]:
        return [name for name in CHECKS if name in (self.options.check or CHECKS.keys() - {TIMED})]

    def contracts_for(self, check: Check, loaded: Loaded) -> list[Contract]:
        contracts = check.subject_type.CONTRACTS
        if contracts is OPS:
            contracts = OPS | loaded.backend.declared
        # An engine runs every operation, so a check of engines that was asked for ignores `--op`.
        takes_all = contracts is ENGINES and check.name in self.options.check and not self.case
        chosen = contracts if takes_all else self.options.op or contracts
        return [contract for name, contract in contracts.items() if name in chosen]

    def case_of(self, contract: Contract) -> Case:
        """`--case`. Two backends may each declare their own operation under one name."""
        return replace(Case.parse(self.options.case, contract), seed=self.seed)

    def is_in_shard(self, test: str) -> bool:
        """Decided by the name, so that a test stays in its shard when others are added."""
        index, count = self.shard
        return zlib.crc32(test.encode()) % count == index - 1

    def repro(self, backend: str, op: str, check: str, case: str) -> str:
        words = ["harness", "run", *self.platform.options(self.options.emulate)]
        if isinstance((loaded := self.backends[backend]).backend, EngineBackend):
            words += [*loaded.backend.source.options(), "--check", check]
        else:
            words += ["--backend", loaded.spec, "--op", op, "--check", check]
        words += ["--case", case] if case else []
        words += ["--level", self.level] if self.level != "quick" else []
        return shlex.join([*words, "--seed", str(self.seed)])


def make_plan(options: Namespace, device: int = 0) -> Plan:
    """Starts the emulator if need be, and imports the backends. Raises `BadInput`."""
    # The built-in backends declare no operation, so a wrong name need not wait for their import.
    for name in options.op if BUILT_IN.keys() >= set(options.backend) else ():
        require_one_of(CONTRACTS, name, "operation")
    for name in options.check:
        require_one_of(CHECKS, name, "check")
    require_one_of(["quick", "full"], options.level, "level")
    shard = _shard(options.shard)
    platform = start_platform(
        options.platform,
        options.arch,
        options.require_device,
        options.emulate,
        device,
        compiled=options.compiled,
    )
    engines = load_engines(options.engine, options.engine_source, platform.name)
    has_backends = options.backend or not engines
    backends, left_out = load_backends(options.backend, platform.name) if has_backends else ({}, [])
    if taken := backends.keys() & engines.keys():
        raise BadInput(f"a backend is named {taken.pop()!r}, like the engine. Rename it.")
    backends |= engines
    every = {name: x for loaded in backends.values() for name, x in contracts_of(loaded).items()}
    for name in options.op:
        require_one_of(every, name, "operation")
    contracts = [every[name] for name in dict.fromkeys(options.op or every)]
    case = _case(options, contracts if options.op or has_backends else [SERVER])
    known = {name: known_failures(loaded) for name, loaded in backends.items()}
    implemented = {op for loaded in backends.values() for op in loaded.backend.implemented}
    if not any(contract.is_run_by(implemented) for contract in contracts):
        raise BadInput(
            f"no chosen backend implements {', '.join(options.op)}. "
            f"Choose --op from: {', '.join(sorted(implemented))}."
        )
    for name, loaded in backends.items():
        implements = loaded.backend.implemented
        if lacks := [op for op in options.op if not every[op].is_run_by(implements)]:
            left_out.append(f"backend {name!r} does not implement {', '.join(lacks)}.")
    return Plan(options, platform, backends, known, left_out, case, shard)


def start_platform(
    name: str | None,
    arch: str | None,
    require_device: bool,
    emulate: bool,
    device: int = 0,
    *,
    compiled: bool = False,
) -> Platform:
    """This must come before any backend is imported."""
    platform = choose(name, arch, require_device=require_device, emulate=emulate)
    platform = platform.as_compiled() if compiled else platform
    platform.use_device(device)
    if platform.on_host and not require_device:
        emulation.install(platform.name, platform.arch, platform.compiled)
    return platform


def load_backends(specs: list[str], platform: str) -> tuple[dict[str, Loaded], list[str]]:
    backends: dict[str, Loaded] = {}
    left_out = []
    for spec in dict.fromkeys(specs or default_backends(platform)):
        try:
            loaded = load(spec, platform)
        except Unavailable as error:
            # One list of backends can serve every platform of a nightly run.
            if specs and not isinstance(error, OtherPlatform):
                raise
            left_out.append(str(error))
            continue
        name = loaded.backend.name
        if backends.setdefault(name, loaded).spec != loaded.spec:
            raise BadInput(f"{backends[name].spec} and {spec} are both named {name!r}. Rename one.")
    if not backends:
        raise BadInput(" ".join(left_out))
    return backends, left_out


def load_engines(names: list[str], source: str | None, platform: str) -> dict[str, Loaded]:
    """This only finds them. Each is imported in a process of its own."""
    if source is not None and len(set(names)) != 1:
        raise BadInput("--engine-source needs exactly one --engine.")
    engines = [EngineBackend(EngineSource.find(name, source)) for name in names]
    if engines and platform not in engines[0].platforms:
        raise BadInput("--engine needs --platform cuda or rocm.")
    return {each.name: Loaded(each, each.source.name, each.known_failures) for each in engines}


def contracts_of(loaded: Loaded) -> dict[str, Contract]:
    return {**CONTRACTS, **loaded.backend.declared}


def known_failures(loaded: Loaded) -> list[Entry]:
    path = loaded.known_failures
    return read_known_failures(path, contracts_of(loaded)) if path else []


def _case(options: Namespace, contracts: list[Contract]) -> Case | None:
    if options.case is None:
        return None
    if len(contracts) != 1:
        raise BadInput("--case needs exactly one --op.")
    try:
        case = Case.parse(options.case, contracts[0])
    except BadInput as error:
        raise BadInput(f"--case: {error}") from None
    if case.repeats and (set(options.check) != {TIMED} or case.views or case.far or case.high):
        raise BadInput(f"--case: repeats goes with --check {TIMED} alone, and with no layout.")
    return replace(case, seed=options.seed)


def _shard(text: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text or "1/1")
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadInput(f"--shard takes I/N with I from 1 to N, such as 2/4, not {text!r}.")
    return int(match[1]), int(match[2])

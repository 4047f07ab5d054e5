"""Run an engine in processes of its own, which reach nothing but this machine's loopback.

Importing an engine takes longer than serving a case. So one process imports it, and each rank of
each case runs in a fork of that process. No case can leave anything behind for the next.
"""

import atexit
import gc
import importlib
import multiprocessing
import os
import pickle
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness import emulation
from harness.core.errors import BadInput
from harness.core.findings import Failure
from harness.core.frames import HARNESS, describe, is_backend_code
from harness.core.platform import Platform
from harness.emulation import cuda_runtime
from harness.emulation.memory.checker import Checker
from harness.engines.serving import operators
from harness.engines.serving.calls import recording_calls
from harness.engines.serving.cases import SERVER
from harness.engines.serving.driver import Setup, serve
from harness.engines.serving.source import TESTED, EngineSource
from harness.engines.serving.trace import Trace
from harness.runtime.backend import Backend
from harness.runtime.isolation import Isolated
from harness.runtime.processes import die_with_parent
from harness.runtime.subject import Subject
from harness.runtime.watchdog import LONG_SECONDS, WATCHDOG, read_note

LOG = "HARNESS_ENGINE_LOG"  # This variable names a file for what the engine prints.
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TOKENIZERS_PARALLELISM": "false",
}
_PROCESSES: dict[tuple[EngineSource, Platform], Isolated] = {}


def run_engine(source: EngineSource, setup: Setup, seconds_per_step: float) -> list[Trace]:
    """Each rank's trace. Raises `Failure`, `Unsupported`, or an error that is no verdict."""
    process = _PROCESSES.setdefault((source, setup.platform), Isolated(LONG_SECONDS))
    return pickle.loads(process.call(_run_ranks, source, setup, seconds_per_step))


@atexit.register
def stop_engines() -> None:
    while _PROCESSES:
        _PROCESSES.popitem()[1].close()


def _run_ranks(source: EngineSource, setup: Setup, seconds: float) -> bytes:
    driver = _imported(source, setup.platform)
    if isinstance(driver, Exception):
        raise driver
    ranks, fork = setup.params.ranks, multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder, pool = Path(name), ProcessPoolExecutor(ranks, fork, initializer=die_with_parent)
        notes = [folder / f"note{rank}" for rank in range(ranks)]
        jobs = [pool.submit(_run_rank, source, setup, n, notes[n], seconds) for n in range(ranks)]
        try:
            for job in as_completed(jobs):  # If one fails, the other would wait for ever.
                job.result()
        except BrokenExecutor:
            causes = [read_note(note)[1] for note in notes if note.exists()]
            raise Failure(max(causes, key=lambda cause: cause.line is not None)) from None
        finally:
            for child in fork.active_children():
                child.kill()
            pool.shutdown()
        return pickle.dumps([pickle.loads(job.result()) for job in jobs])


@cache
def _imported(source: EngineSource, platform: Platform) -> Any:
    """The engine's driver class, or the error of its import, which cannot be tried twice."""
    log = os.open(os.environ.get(LOG, os.devnull), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.environ.update(_ENVIRONMENT)
    sys.addaudithook(_refuse_other_hosts)
    torch.set_num_threads(1)  # A pool of threads would not survive the fork.
    source.put_first()
    package = f"harness.engines.{source.name}"
    try:
        with WATCHDOG.watching({"importing": source.name}):
            os.environ.update(importlib.import_module(package).ENVIRONMENT)
            if platform.emulated:
                emulation.install(platform.name, platform.arch, platform.compiled)
                cuda_runtime.install(source.name)
                importlib.import_module(f"{package}.patches").apply(platform)
            driver = pkgutil.resolve_name(f"{package}.driver:{source.name.capitalize()}Driver")
        gc.freeze()  # Or each collection, and each search for a pointer's tensor, takes 0.3 s.
        return driver
    except Exception as error:
        traceback.print_exc()
        return _no_verdict(error, source) or BadInput(
            f"{source} fails to import. {describe(error)}"
        )


def _run_rank(source: EngineSource, setup: Setup, rank: int, note: Path, seconds: float) -> bytes:
    WATCHDOG.start(note, seconds)
    WATCHDOG.watch("starting", at_least=3 * seconds)  # which includes the capture of graphs
    trace, checker = Trace(step=-1), Checker({}, poison="nan")
    subject = Subject(SERVER, Backend(source.name), setup.platform)
    calls = recording_calls(trace.calls) if setup.platform.emulated else nullcontext()
    try:
        with subject.running_backend(checker), _nan_in_new_tensors(), calls:
            _join_ranks(setup, rank, note.with_name("store"))
            driver = _imported(source, setup.platform)(setup, trace)
            trace.step = 0
            WATCHDOG.rest()
            serve(driver, before_step=lambda: WATCHDOG.watch("serving"))
    except Failure as failure:
        traceback.print_exception(failure.__cause__ or failure.__context__ or failure)
        failure.when = f"In step {trace.step}:" if trace.step >= 0 else "While it starts:"
        raise (failure.__cause__ and _no_verdict(failure.__cause__, source)) or failure from None
    finally:
        WATCHDOG.rest()
    source.require_no_other_copy()
    trace.kernels, trace.replaced = list(subject.kernels), sorted(operators.CALLED)
    trace.interpreters, trace.remarks = subject.interpreters, checker.remarks()
    return pickle.dumps(trace)  # or torch would send each tensor through shared memory


def _join_ranks(setup: Setup, rank: int, store: Path) -> None:
    """They meet in a file, since an engine's own rendezvous listens on every interface."""
    ranks = setup.params.ranks
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    setup.platform.use_device(rank)
    backend = "gloo" if setup.platform.on_host else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store.as_uri(), rank=rank, world_size=ranks)


@contextmanager
def _nan_in_new_tensors() -> Iterator[None]:
    """In this mode `torch.empty` fills floats with NaN, and integers with their largest value."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield


def _no_verdict(error: BaseException, source: EngineSource) -> BadInput | None:
    """The error to report, if the harness or its installation is at fault and not the engine."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    ours = str(HARNESS / "engines")
    last = next((x for x in reversed(files) if x.startswith(ours) or is_backend_code(x)), "")
    owner = getattr(error, "obj", None)
    if isinstance(error, BadInput):
        return BadInput(str(error))
    if isinstance(error, ModuleNotFoundError):
        advice = "Run `make vendors`. A package that only a newer engine needs may be missing."
    elif isinstance(error, AttributeError) and isinstance(owner, torch._ops._OpNamespace):
        advice = "That compiled operator has no replacement in torch, so it needs a device."
    elif last.startswith(ours):
        advice = f"The harness drives {source.name} as of {TESTED[source.name]}, in {last}."
    else:
        return None
    return BadInput(f"{describe(error)}\n{advice}")


def _refuse_other_hosts(event: str, args: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if host not in ("localhost", "127.0.0.1", "::1"):
        raise PermissionError(f"an engine under test may use only loopback, and not {host!r}")

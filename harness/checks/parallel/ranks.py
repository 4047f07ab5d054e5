"""Ranks as real processes.

Where only host tensors are exchanged, the group is gloo's and this process is rank 0. Where a
backend communicates between devices, every rank is another process. NCCL and HCCL wait for a peer
that has failed and then end the process, so this one stays out of their group to report the cause.
"""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness import emulation
from harness.checks.remote import RemoteTest
from harness.core.errors import Inconclusive, Unsupported
from harness.core.findings import Failure, Finding, finding
from harness.runtime.op_subject import OpSubject
from harness.runtime.processes import cause_of_death, process_pool
from harness.runtime.session import Session

Work = Callable[[Session, int], None]  # takes a rank's session and its number, and judges the call
TIMEOUT = timedelta(seconds=60)
GRACE_SECONDS = 2  # for the other ranks to fail too, so that a run always reports the same one


class RankRecord(NamedTuple):
    """What a rank adds to the test's result."""

    metrics: dict[str, float]
    kernels: dict[str, None]
    remarks: list[Finding]
    served_by: str


def require_devices(subject: OpSubject, ranks: int) -> None:
    """NCCL and HCCL want a device for each rank, and gloo cannot take every device's tensors."""
    platform = subject.platform
    if not platform.on_host and platform.device_count() < ranks:
        raise Unsupported(
            f"{ranks} ranks that communicate need {ranks} devices, "
            f"and there are only {platform.device_count()}"
        )


def on_each(subject: OpSubject, session: Session, work: Work) -> None:
    """Run `work` on every rank, in one process group. Raises what the first rank to fail did."""
    if not dist.is_available():
        raise Inconclusive("This build of torch has no torch.distributed.")
    store = f"{session.enter_context(tempfile.TemporaryDirectory())}/store"
    test, device = RemoteTest.of(subject, session.case), subject.platform.device_index()
    takes_part = _group_device(session).type == "cpu"
    elsewhere = range(int(takes_part), count(session))
    pools = {rank: session.enter_context(process_pool()) for rank in elsewhere}
    try:
        # Start them first, since the group would wait a minute for a rank that cannot start.
        _wait([pool.submit(_start, test, device + rank) for rank, pool in pools.items()])
        others = [pool.submit(_work, test, work, store, rank) for rank, pool in pools.items()]
        if takes_part:
            _as_rank_0(session, work, store, others)
        else:
            first = _supervise(others)
            subject.metrics.update(first.metrics)
            subject.kernels.update(first.kernels)
            subject.remark(*first.remarks)
            subject.served_by = first.served_by
    except BrokenExecutor as death:
        raise Failure(finding("ranks/crash", error=cause_of_death(death))) from None


def count(session: Session) -> int:
    return session.case.parallel or 1


def gather(session: Session, tensor: Tensor) -> list[Tensor]:
    own = tensor.contiguous().to(_group_device(session))
    parts = [torch.empty_like(own) for _ in range(count(session))]
    dist.all_gather(parts, own)
    return [part.cpu() for part in parts]


def _as_rank_0(session: Session, work: Work, store: str, others: list[Future[RankRecord]]) -> None:
    try:
        with _group(session, store, rank=0):
            work(session, 0)
    except (Failure, RuntimeError) as error:
        if "gloo" in str(error).lower():  # Another rank has left, and its error is the cause.
            _wait(others)
        raise
    _wait(others)


def _supervise(ranks: list[Future[RankRecord]]) -> RankRecord:
    """Rank 0's record. After a failure, the ranks that still wait are killed with their pools."""
    wait(ranks, return_when=FIRST_EXCEPTION)
    done = wait(ranks, timeout=GRACE_SECONDS).done
    errors = [error for rank in ranks if rank in done and (error := rank.exception())]
    if errors:  # A rank's death can make the others raise, so it comes first.
        raise min(errors, key=lambda error: not isinstance(error, BrokenExecutor))
    return ranks[0].result()


def _wait(futures: list[Future[Any]]) -> None:
    for future in futures:
        future.result()


_load = cache(RemoteTest.load)


def _start(test: RemoteTest, device: int) -> None:
    if test.platform.on_host:
        emulation.install(test.platform.name, test.platform.arch, test.platform.compiled)
    test.platform.use_device(device)
    _load(test)


def _work(test: RemoteTest, work: Work, store: str, rank: int) -> RankRecord:
    subject = _load(test)
    try:
        with subject.session(test.case) as session, _group(session, store, rank):
            work(session, rank)
    except Unsupported as reason:  # A backend's own subclass could not be sent back.
        raise Unsupported(str(reason)) from None
    return RankRecord(subject.metrics, subject.kernels, subject.remarks, subject.served_by)


@contextmanager
def _group(session: Session, store: str, rank: int) -> Iterator[None]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    device = _group_device(session)
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        init_method=f"file://{store}",
        timeout=TIMEOUT,
        world_size=count(session),
        rank=rank,
    )
    try:
        dist.barrier()  # A rank that failed at once would leave the others still connecting.
        yield
    except BaseException:
        # Destroying a gloo group wakes its other ranks. On devices it could hang or hide the cause.
        if device.type == "cpu":
            dist.destroy_process_group()
        raise
    with suppress(RuntimeError):  # No rank may leave while another is still reading.
        dist.barrier()
    dist.destroy_process_group()


def _group_device(session: Session) -> torch.device:
    """The platform's device if the backend is given the group, and otherwise the CPU."""
    return session.platform.device if session.op.sharded_weight else torch.device("cpu")

"""Context parallelism: each rank makes the call on its run of the tokens. Outputs are joined."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness import emulation
from harness.call import Call, Trial
from harness.case import Case
from harness.errors import Failure, Inconclusive
from harness.helper import Died, Helper
from harness.op import NONE, Problem, Role
from harness.platforms.platform import Platform
from harness.probes.placement import Memory
from harness.probes.poison import poison_value
from harness.rules import stray_changes
from harness.session import Session, Step
from harness.subject import Script, Subject
from harness.ticket import Ticket, redeem, ticket_for
from reference.kernels.parallel import rank_rows

Outputs = dict[str, Tensor]


def script_for(subject: Subject, case: Case) -> Script:
    return partial(_on_processes, subject) if case.distributed else _in_turn


def _in_turn(session: Session) -> Iterator[Call]:
    step, calls = next(session.steps()), []
    for rank in range(_ranks(session)):
        calls.append(_on_rank(session, step, rank))
    yield _joined(session, step, calls, [_outputs(call) for call in calls])


def _on_processes(subject: Subject, session: Session) -> Iterator[Call]:
    """This process is rank 0."""
    if not dist.is_available():
        raise Inconclusive("This build of torch has no torch.distributed.")
    store = f"{session.enter_context(tempfile.TemporaryDirectory())}/store"
    ticket = ticket_for(subject, session.case)
    others = [
        session.enter_context(closing(Helper())).start(_serve_rank, ticket, rank, store)
        for rank in range(1, _ranks(session))
    ]
    step = next(session.steps())
    call = _on_rank(session, step, rank=0)
    try:
        for other in others:
            next(other)  # A rank that has failed would never come to the meeting.
    except Died as death:
        raise Failure(f"Another rank died: {death}") from None
    yield _joined(session, step, [call], _gather(session, _outputs(call), 0, store))


def _serve_rank(ticket: Ticket, rank: int, store: str) -> Iterator[str]:
    platform = Platform(**ticket["platform"])
    if platform.on_host:
        emulation.install(platform.name, platform.arch)
    else:
        runtime = torch.get_device_module(platform.device)
        runtime.set_device(rank % runtime.device_count())
    subject, case = redeem(ticket)
    with subject.session(case) as session:
        call = _on_rank(session, next(session.steps()), rank)
        yield "ready"
        _gather(session, _outputs(call), rank, store)


def _gather(session: Session, outputs: Outputs, rank: int, store: str) -> list[Outputs]:
    """Through the platform's own backend if each rank has a device, and otherwise gloo."""
    platform, ranks = session.platform, _ranks(session)
    enough = (
        not platform.on_host and torch.get_device_module(platform.device).device_count() >= ranks
    )
    device = platform.device if enough else torch.device("cpu")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        init_method=f"file://{store}",
        timeout=timedelta(seconds=60),
        world_size=ranks,
        rank=rank,
    )
    try:
        gathered: list[Outputs] = [{} for _ in range(ranks)]
        for name, tensor in outputs.items():
            own = tensor.contiguous().to(device)
            parts = [torch.empty_like(own) for _ in range(ranks)]
            dist.all_gather(parts, own)
            for each, part in zip(gathered, parts, strict=True):
                each[name] = part.cpu()
        dist.barrier()  # Nobody leaves while another is still reading.
        return gathered
    finally:
        dist.destroy_process_group()


def _on_rank(session: Session, step: Step, rank: int) -> Call:
    """Only the joined outputs have a right value, but a rank must not stray."""
    op, args = session.op, step.problem.args | step.before.views()
    per_token = [name for name, argument in op.tensors(args).items() if argument.is_per_token]
    tokens = len(args[per_token[0]])
    rows = rank_rows(tokens, rank, _ranks(session))
    tables, clues = _tables(
        session, args | {"tokens": tokens, "rank": rank, "ranks": _ranks(session)}
    )
    own = {name: _cut(args[name], rows, session.case.poison) for name in per_token}
    calls = list(session.call(session.step_of(Problem(args | tables | own)), f"On rank {rank}:"))
    Trial(calls).forbid(stray_changes)
    calls[0].clues += clues
    return calls[0]


def _tables(session: Session, args: dict[str, object]) -> tuple[Outputs, list[str]]:
    """A rank's own offsets and lengths: the backend's if it shards, or else the reference's."""
    shard = session.op.sharded_by
    if shard is None:
        return {}, []
    outputs = {n: n.removeprefix("rank_") for n, a in shard.arguments.items() if a.is_written}
    given = {name: args[outputs.get(name, name)] for name in shard.signature.parameters}
    right = {name: x.clone() if isinstance(x, Tensor) else x for name, x in given.items()}
    shard.invoke(shard.reference, right)
    got: dict[str, Any] = right
    if shard.name in session.backend.implementations:
        case = Case(shard.cases.typical)
        with Session(shard, session.backend, session.platform, case, session.record) as sharding:
            step = sharding.step_of(Problem(given))
            got = next(
                sharding.call(step, f"In {shard.name}, on rank {args['rank']}:")
            ).after.views()
    else:
        session.record.note(f"The ranks' tables are from the reference's {shard.name}.")
    clues = [
        f"{shard.name} gave rank {args['rank']} {name} {got[name].tolist()}, not {want}"
        for name in outputs
        if got[name].tolist() != (want := torch.as_tensor(right[name]).tolist())
    ]
    return {stands_for: got[name] for name, stands_for in outputs.items()}, clues


def _cut(tensor: Tensor, rows: range, poison: str | None) -> Tensor:
    padding = poison_value(poison, tensor.dtype) if tensor.is_floating_point() else NONE
    own = tensor.new_full((len(rows), *tensor.shape[1:]), padding)
    there = tensor[rows.start : rows.stop]
    own[: len(there)] = there
    return own


def _outputs(call: Call) -> Outputs:
    views = call.after.views()
    return {name: views[name] for name in views if call.op.argument(name).role is Role.OUTPUT}


def _joined(session: Session, step: Step, calls: list[Call], parts: list[Outputs]) -> Call:
    """The call that one rank would have made, had it given these outputs."""
    after = Memory({name: x.clone() for name, x in step.before.buffers.items()}, step.before.places)
    for name, view in after.views().items():
        if name in parts[0]:
            view.copy_(torch.cat([part[name] for part in parts])[: len(view)])
    run = len(next(iter(parts[0].values())))
    joined = replace(
        calls[0],
        problem=step.problem,
        before=step.before,
        after=after,
        clues=list(dict.fromkeys(clue for call in calls for clue in call.clues)),
        when=f"Joined from {len(parts)} ranks of {run} tokens each:",
    )
    session.record.count(joined)
    return joined


def _ranks(session: Session) -> int:
    return session.case.parallel or 1

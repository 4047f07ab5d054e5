"""Time the two interpreters side by side, on recurrent KDA at a model's size.

    python -m benchmarks.interpreters [BACKEND]

Each figure is the least CPU time of some calls after the first, with all the memory checks on.
"""

import sys
import time

import torch

from harness import emulation
from harness.backends.loader import load
from harness.core.case import Case
from harness.core.platform import choose
from harness.ops import OPS
from harness.runtime.call import Calls
from harness.runtime.op_subject import OpSubject
from harness.runtime.processes import process_pool
from harness.runtime.rules import wrong_values
from harness.runtime.session import Launch

CASE = "lens=8+8+8+8+8+8+8+8,width=8,heads=12,k=128,v=128"
CALLS = 4


def seconds(backend: str, compiled: bool) -> list[float]:
    torch.set_num_threads(1)
    platform, op = choose("cuda", "sm_90", emulate=True), OPS["kda_recurrent"]
    emulation.install(platform.name, platform.arch, compiled)
    subject, times = OpSubject(op, load(backend, platform.name).backend, platform), []
    with subject.session(Case.parse(CASE, op)) as session:
        step = next(session.steps())
        for _ in range(CALLS):
            with session.watch(Launch(step, "")) as launch:
                start = time.process_time()
                launch.work()
                times.append(time.process_time() - start)
        Calls([session.finish(launch)]).forbid(wrong_values)
    return times


def main(backends: list[str]) -> None:
    print(f"kda_recurrent {CASE}, emulated for sm_90")
    for backend in backends:
        least = []
        for compiled in (False, True):
            with process_pool() as pool:  # A process has one interpreter for Triton.
                least.append(min(pool.submit(seconds, backend, compiled).result()[1:]))
        source, ptx = least
        print(
            f"{backend}: source {source:.3f} s, PTX {ptx:.3f} s, {source / ptx:.1f} times as fast"
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["triton"])

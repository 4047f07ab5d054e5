"""The least that a call must do: read each live element once, and write each defined one."""

import math
from dataclasses import dataclass

from harness.checks.speed.repeats import batch_axis
from harness.core.op import Role
from harness.runtime.call import Call
from reports.formats.metrics import SECTOR


@dataclass(frozen=True)
class Work:
    bytes: dict[str, int]  # of each tensor
    flops: int

    @property
    def sectors(self) -> int:
        """As if the bytes of each tensor were adjacent."""
        return sum(math.ceil(size / SECTOR) for size in self.bytes.values())


def least_work(call: Call, repeats: int) -> Work:
    op, problem = call.op, call.problem
    looked_up = op.looks_up(problem.args, call.after.views())
    moved = {}
    for name, argument in op.tensors(problem.args).items():
        tensor = problem.args[name]
        read = int(problem.live[name].sum()) if name in problem.live else tensor.numel()
        read = 0 if argument.role is Role.OUTPUT else looked_up.get(name, read)
        written = int(problem.defined[name].sum()) if name in problem.defined else 0
        times = 1 if batch_axis(argument) is None else repeats
        moved[name] = (read + written) * tensor.itemsize * times
    return Work(moved, op.flops(problem.args) * repeats)

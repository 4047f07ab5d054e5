"""Run PTX on the interpreter. `chip.run` takes the same arguments."""

import numpy as np
import torch

from harness.emulation.memory.checker import Checker, Order
from harness.emulation.ptx.kernel import PtxModule
from harness.emulation.ptx.launch import KernelLaunch, launch


def run(ptx, grid, block, dynamic_shared, buffers, order=Order.FORWARD):
    """Change the buffers as the kernel `test` does, and return the checker's remarks."""
    kernel = PtxModule(ptx).kernel("test")
    # torch aligns its own allocations as a device does, and numpy does not.
    tensors = {name: torch.from_numpy(bytes_of(x)).clone() for name, x in buffers.items()}
    parameters = np.array([each.data_ptr() for each in tensors.values()], np.uint64).tobytes()
    pointers = {8 * n: name for n, name in enumerate(tensors)}
    frozen = KernelLaunch(kernel, "sm_90", grid, block, dynamic_shared, parameters, pointers)
    checker = Checker({}, orders={0: order})
    with checker.watching():
        launch(frozen, tensors)
    for name, tensor in tensors.items():
        bytes_of(buffers[name])[:] = tensor.numpy()
    return checker.remarks()


def bytes_of(array):
    return array.reshape(-1).view(np.uint8)


def results_of(case, runner=run, **options):
    """The buffers afterwards, and whatever the runner returns."""
    buffers = case.buffers()
    said = runner(case.ptx(), case.grid, case.block, case.dynamic_shared, buffers, **options)
    return buffers, said

"""A device for tests, which computes on the CPU and refuses what CUDA refuses.

MOCK_DEVICE is `cuda` or `npu`, and MOCK_DEVICES is how many there are. With MOCK_TRITON=compile,
Triton compiles and launches each kernel as it does on a chip, but the kernel does not run.
"""

import importlib
import os
import sys
from importlib.machinery import PathFinder

TYPE = os.getenv("MOCK_DEVICE", "cuda")
COUNT = int(os.getenv("MOCK_DEVICES", "1"))
NAME = "mock device (no real chip)"
ARCH = {"cuda": "sm_90", "npu": "Ascend910B"}[TYPE]
INTERPRETS = TYPE == "cuda" and os.getenv("MOCK_TRITON") != "compile"


def install_on_import():
    """Nothing is imported now, since many processes never need torch."""
    if os.getenv("CUDA_VISIBLE_DEVICES") == "":
        return
    if INTERPRETS:
        os.environ["TRITON_INTERPRET"] = "1"
    hooks = {
        "triton": lambda triton: _part("kernels").install(),
        # At their real sizes, these would take a CPU minutes.
        "harness.checks.speed.peaks": lambda x: vars(x).update(SIZES=x.PeakSizes(2**16, 64)),
        "harness.checks.speed.stopwatch": lambda watch: vars(watch).update(EVICTING_BYTES=2**10),
    }
    if TYPE == "cuda":
        hooks["torch"] = lambda torch: _part("runtime").install_cuda()
        hooks["tests.ptx.chip"] = lambda x: vars(x).update(load_driver=_libcuda)
    sys.meta_path.insert(0, _AfterImport(hooks))


def _libcuda():
    return _part("libcuda").library


def _part(name):
    return importlib.import_module(f"{__name__}.{name}")


class _AfterImport:
    def __init__(self, hooks):
        self.hooks = hooks

    def find_spec(self, name, path, target=None):
        if name not in self.hooks or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            execute(module)
            self.hooks[name](module)

        spec.loader.exec_module = execute_and_hook
        return spec

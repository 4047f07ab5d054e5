"""Compile the `triton` backend for a chip, at production sizes, and print each kernel's needs.

A script, since one process cannot both interpret and compile.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from harness.backends.triton import backend
from harness.op import Draw
from harness.ops import OPS

target = {"gfx942": GPUTarget("hip", "gfx942", 64), "sm_90": GPUTarget("cuda", 90, 32)}[sys.argv[1]]
driver = SimpleNamespace(
    get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
)
triton.runtime.driver.set_active(driver)
launch, shared_memory = JITFunction.run, {}


def compile_only(self, *args, warmup, **kwargs):
    needed = launch(self, *args, warmup=True, **kwargs).metadata.shared
    shared_memory[self.fn.__name__] = max(needed, shared_memory.get(self.fn.__name__, 0))


JITFunction.run = compile_only
op = OPS["kda_layer"]
for changes in [{}, {"dtype": "f32", "state": "bf16", "bound": None}]:
    problem = next(
        op.problems(replace(op.cases.production[0], **changes), Draw(torch.Generator(), 0))
    )
    op.invoke(backend.implementations[op.name].build(), problem.args)
print(json.dumps(shared_memory))

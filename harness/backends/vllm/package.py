"""Reach vLLM's kernels."""

import os
from importlib.util import find_spec
from typing import Any

from harness.backends.vendor import EMULATED, Package
from harness.backends.vllm_common import WITHOUT_VLLM

vllm = Package("vllm", "0.33.0", WITHOUT_VLLM)


def entry_point(module: str, name: str) -> Any:
    return vllm.entry_point(f"vllm.{module}", name)


if EMULATED:
    entry_point("utils.torch_utils", "async_tensor_h2d").__globals__["PIN_MEMORY"] = False
elif find_spec("vllm_ascend"):  # Its plugin would claim any machine for an NPU.
    os.environ.setdefault("VLLM_PLUGINS", "")

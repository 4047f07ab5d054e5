"""Reach vLLM's kernels. With no GPU that must be without the engine around them."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from harness.backends.vendor import EMULATED, Package

# What the kernels' files import for their other contents, which are never used here.
_ENGINE = (
    "transformers",
    "vllm.config",
    "vllm.model_executor.custom_op",
    "vllm.model_executor.layers.attention_layer_base",
    "vllm.transformers_utils.deepseek_v4_utils",
    "vllm.v1.attention.backend",
    "vllm.v1.attention.backends.mla.compressor_utils",
    "vllm.v1.attention.backends.utils",
    "vllm.v1.attention.ops.flashmla",
    "vllm.v1.kv_cache_interface",
    "vllm.config.compilation",
    "vllm.config.model",
    "vllm.config.speculative",
    "vllm.forward_context",
    "vllm.v1.outputs",
    *(f"vllm.v1.sample.{name}" for name in ("logits_processor.builtin", "metadata", "sampler")),
    *(f"vllm.v1.sample.ops.{name}" for name in ("bad_words", "penalties", "topk_topp_sampler")),
    *(f"vllm.v1.spec_decode.{name}" for name in ("metadata", "utils")),
    "vllm.v1.worker.utils",
    *(f"vllm.v1.worker.gpu.{name}" for name in ("attn_utils", "block_table", "dp_utils")),
    *(f"vllm.v1.worker.gpu.{name}" for name in ("input_batch", "model_states.interface")),
    *(f"vllm.v1.worker.gpu.spec_decode.{name}" for name in ("speculator", "utils")),
    *(f"vllm.v1.worker.gpu.spec_decode.dflash.{name}" for name in ("cudagraph", "utils")),
    "vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils",
)
_CONSTANTS = {"NULL_BLOCK_ID": 0, "PAD_SLOT_ID": -1}

_vllm = Package("vllm", tested="0.33.0")


def entry_point(module: str, name: str) -> Any:
    with _without_the_engine():
        return _vllm.entry_point(f"vllm.{module}", name)


@contextmanager
def _without_the_engine() -> Iterator[None]:
    missing = [name for name in _ENGINE if EMULATED and name not in sys.modules]
    sys.modules.update({name: _StandIn(name) for name in missing})
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return _CONSTANTS[name] if name in _CONSTANTS else _Anything(name, (), {})


class _Anything(type):
    """A class to derive from, whose attributes are more of its kind."""

    def __getattr__(cls, name: str) -> "_Anything":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def register(cls, name: str) -> object:
        return lambda decorated: decorated


def _start_without_a_gpu() -> None:
    """vLLM would disable Triton, and these packages' `__init__` would import the whole engine."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    for name in (
        "model_executor",
        "models.kimi_k3",
        "models.kimi_k3.nvidia.ops",
        "v1.watermarking",
        "v1.watermarking.prfs",
    ):
        spec = importlib.util.find_spec(f"vllm.{name}")
        if spec is not None:
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    vars(importlib.import_module("vllm.utils.torch_utils"))["PIN_MEMORY"] = False


if EMULATED:
    _start_without_a_gpu()

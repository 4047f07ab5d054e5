"""Import SGLang's kernels with their CUDA left in. In emulation, what `load_jit` builds is PTX."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from harness.backends.cuda import CudaModule, build_module
from harness.backends.import_stubs import ImportStubs
from harness.backends.packages import flashinfer, sglang
from harness.backends.vendor import EMULATED, Package
from harness.emulation.building import built

_BUILD = "sglang.kernels.jit.utils.compile"


@dataclass(frozen=True)
class StubsWithOwnModules(ImportStubs):
    """While it is active, `sglang` is a copy of its own.

    The `sglang` backend stubs out the CUDA kernels, and both may be loaded in one process.
    """

    modules: dict[str, ModuleType] = field(default_factory=dict)

    @contextmanager
    def active(self) -> Iterator[None]:
        usual = _swap_sglang(self.modules)
        try:
            with super().active():
                yield
        finally:
            self.modules.update(_swap_sglang(usual))


def _swap_sglang(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name == "sglang" or name.startswith("sglang.")]
    replaced = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return replaced


# SGLang calls FlashInfer's softmax, so that is importable too.
_TRITON, _FLASHINFER = sglang.sglang.stubs, flashinfer.flashinfer.stubs
_STUBS = StubsWithOwnModules(
    vendors=("sglang", "flashinfer"),
    skip_init=(*_TRITON.skip_init, *_FLASHINFER.skip_init),
    stubbed=(
        *("sglang.srt", "sglang.kernels.ops.quantization", f"{_BUILD}.cache", f"{_BUILD}.ninja"),
        *_FLASHINFER.stubbed,
    ),
    not_stubbed=_TRITON.not_stubbed,
    attributes={
        **_TRITON.attributes,
        **_FLASHINFER.attributes,
        "is_flashinfer_available": lambda: True,
        "register_custom_op": lambda **_: lambda function: function,
    },
)

sglang_cuda = Package(sglang.sglang.name, sglang.sglang.tested, _STUBS)


def import_from(module: str, name: str) -> Any:
    return sglang_cuda.import_from(f"sglang.kernels.ops.{module}", name)


def _build(*, spec: Any, scope: object) -> CudaModule:
    """`spec` is the `BuildSpec` that `load_jit` has made."""
    (unit,) = spec.translation_units()
    folder = built("source", unit.source, lambda x: (x / unit.filename).write_text(unit.source))
    flags = [*spec.cuda_cflags, *(f"-I{path}" for path in spec.include_paths)]
    versions = sglang_cuda.version, flashinfer.flashinfer.version
    return build_module([folder / unit.filename], [*flags, *flashinfer.CURAND], versions)


if EMULATED:
    sglang.describe_chip(sglang_cuda)
    _loader = sglang_cuda.import_from(_BUILD, "loader")
    vars(_loader).update(_find_prebuilt=_build, _load=lambda module: module)

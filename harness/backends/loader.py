"""Import the backend that `--backend` names."""

import importlib
import importlib.metadata
import importlib.util
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from harness.backends.clashes import refuse_clashes
from harness.core.chips import PLATFORMS
from harness.core.errors import BadInput, OtherPlatform, Unavailable, require_one_of
from harness.core.frames import describe
from harness.ops import OPS
from harness.runtime.backend import Backend
from harness.runtime.global_settings import Settings, own_settings
from harness.runtime.watchdog import LONG_SECONDS, WATCHDOG

ENTRY_POINTS = "dspark_conformance.backends"
_TRITON = {"triton": "pip install triton"}
_GPUS = ("cuda", "rocm")


@dataclass(frozen=True)
class BuiltIn:
    about: str
    needs: dict[str, str] = field(default_factory=dict)  # a module, and how to install it
    platforms: tuple[str, ...] = PLATFORMS
    default_on: tuple[str, ...] = ()
    source: str | None = None  # in `harness.backends`, if it is not `NAME:backend`
    needs_device_on: tuple[str, ...] = ()  # the platforms whose compiled code cannot be emulated


def _vendor(*modules: str) -> dict[str, str]:
    return _TRITON | dict.fromkeys(modules, "make vendors")


def _compiled(whose: str, package: str, platforms: tuple[str, ...], *others: str) -> BuiltIn:
    needs_device_on = tuple(name for name in platforms if name != "cuda")
    return BuiltIn(
        f"{whose} compiled operators"
        + f", which need a device on {platforms[-1]}" * bool(needs_device_on),
        _vendor(package, *others),
        platforms,
        source=f"{package}.compiled:backend",
        needs_device_on=needs_device_on,
    )


BUILT_IN = {
    "torch": BuiltIn("batched PyTorch", default_on=PLATFORMS),
    "triton": BuiltIn("our Triton kernels", _TRITON, default_on=("cuda", "rocm", "npu")),
    "vllm": BuiltIn("vLLM's kernels", _vendor("vllm"), _GPUS),
    "vllm-v2": BuiltIn(
        "the samplers of vLLM's second model runner",
        _vendor("vllm"),
        _GPUS,
        source="vllm:second_runner",
    ),
    "fla": BuiltIn("flash-linear-attention's kernels", _vendor("fla"), _GPUS),
    "sglang": BuiltIn("SGLang's kernels", _vendor("sglang", "msgspec"), _GPUS),
    "sglang-fp8": BuiltIn(
        "SGLang's MLA decode on an fp8 cache, which computes in fp8",
        _vendor("sglang", "msgspec"),
        _GPUS,
        source="sglang:in_fp8",
    ),
    "aiter": BuiltIn("AMD's AITER, in Triton", _vendor("aiter"), ("rocm",)),
    "vllm-ascend": BuiltIn(
        "the kernels of vLLM's Ascend plugin",
        _vendor("vllm", "vllm_ascend"),
        ("npu",),
        source="vllm_ascend:backend",
    ),
    "flashinfer": BuiltIn("FlashInfer's samplers", _vendor("flashinfer", "tvm_ffi"), ("cuda",)),
    "vllm-compiled": _compiled("vLLM's", "vllm", _GPUS),
    "sglang-compiled": _compiled(
        "SGLang's", "sglang", ("cuda",), "msgspec", "flashinfer", "tvm_ffi"
    ),
    "aiter-compiled": _compiled("AITER's", "aiter", ("rocm",)),
    "vllm-ascend-compiled": _compiled("Ascend's", "vllm_ascend", ("npu",)),
}


@dataclass(frozen=True)
class Loaded:
    backend: Backend
    spec: str  # names it again from any folder
    known_failures: Path | None = None


def default_backends(platform: str) -> list[str]:
    return [name for name, built_in in BUILT_IN.items() if platform in built_in.default_on]


def named_backends() -> dict[str, str]:
    """Each name that `--backend` takes, and the module:attribute behind it."""
    added = importlib.metadata.entry_points(group=ENTRY_POINTS)
    built_in = {
        name: f"harness.backends.{entry.source or f'{name}:backend'}"
        for name, entry in BUILT_IN.items()
    }
    return built_in | {entry.name: entry.value for entry in added if entry.name not in built_in}


def load(spec: str, platform: str) -> Loaded:
    if spec in BUILT_IN:
        _require_available(spec, platform)
    if spec.endswith((".py", ".cu")):
        spec = str(Path(spec).expanduser().absolute())
        source, attribute = spec, "backend"
    else:
        if ":" not in spec:
            require_one_of(named_backends(), spec, "backend", ", FILE.py, FILE.cu or module:attr")
        source, _, attribute = named_backends().get(spec, spec).partition(":")
    settings: Settings = {}
    try:
        # A vendor's import can take longer than a timeout that was meant for kernels.
        patience = LONG_SECONDS * (spec in BUILT_IN)
        with WATCHDOG.watching({"importing": spec}, at_least=patience), own_settings(settings):
            module = _IMPORTERS.get(source[-3:], _import_module)(source)
            backend = getattr(module, attribute or "backend", None)
    except BadInput as error:
        raise type(error)(f"backend {spec}: {error}") from None
    except (Exception, SystemExit) as error:
        raise BadInput(
            f"backend {spec} fails to import. Fix this first:\n  {describe(error)}"
        ) from None
    if not isinstance(backend, Backend):
        raise BadInput(f'{source} must define `{attribute} = harness.Backend("name")`.')
    backend._settings.update(settings)
    if not backend.implementations:
        raise BadInput(f'backend {spec} implements nothing. Add @backend.implements("...").')
    _require_platform(backend.name, platform, sorted(backend.platforms))
    if backend.known_failures is None:
        return Loaded(backend, spec)
    folder = Path(module.__file__ or ".").parent
    return Loaded(backend, spec, folder / backend.known_failures)


def _require_available(name: str, platform: str) -> None:
    for module, remedy in BUILT_IN[name].needs.items():
        if importlib.util.find_spec(module) is None:
            raise Unavailable(f"backend {name!r} needs {module}, which is missing. Run `{remedy}`.")
    _require_platform(name, platform, BUILT_IN[name].platforms)
    if platform in BUILT_IN[name].needs_device_on:
        from harness.backends.vendor import EMULATED  # late, since it imports Triton

        if EMULATED:
            raise Unavailable(
                f"backend {name!r} is compiled code, which cannot be emulated on {platform}."
            )


def _require_platform(name: str, platform: str, platforms: Sequence[str]) -> None:
    if platform not in platforms:
        raise OtherPlatform(
            f"backend {name!r} is for {' and '.join(platforms)}. Add --platform {platforms[-1]}."
        )


def _import_module(name: str) -> ModuleType:
    _search_last(Path.cwd())
    return importlib.import_module(name)


def _import_cuda(file: str) -> ModuleType:
    from harness.backends.cuda import backend_of  # late, since few runs need it

    module = ModuleType(Path(file).stem)
    vars(module).update(backend=backend_of(Path(file), OPS))
    return module


def _import_file(file: str) -> ModuleType:
    if not (path := Path(file)).is_file():
        raise BadInput("no such file.")
    refuse_clashes(path)
    _search_last(path.parent)
    # Not the file's own name, which may be `triton.py` or that of another backend's file.
    name = f"harness_backend_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_last(folder: Path) -> None:
    """Let a backend import its neighbours, without letting them hide an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


_IMPORTERS = {".py": _import_file, ".cu": _import_cuda}

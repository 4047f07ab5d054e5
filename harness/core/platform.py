"""Choose the platform, and whether it is native or emulated."""

import importlib
import platform as host
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from harness.core.chips import ACCELERATORS, PLATFORMS, accelerator
from harness.core.errors import BadInput, require_one_of

OLDEST_TORCH = "2.10"  # which vllm-ascend pins


@dataclass(frozen=True)
class Platform:
    name: str
    arch: str
    device_name: str
    emulated: bool
    compiled: bool = False  # whether Triton's kernels are emulated as PTX, and not as source

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.on_host else accelerator(self.name).device)

    @property
    def on_host(self) -> bool:
        """Whether tensors live in host memory, where Triton kernels can only be interpreted."""
        return self.emulated or self.name == "cpu"

    @property
    def runs_compiled_code(self) -> bool:
        return self.compiled or not self.on_host

    def options(self, emulation_forced: bool) -> list[str]:
        """The command-line options that choose this platform again."""
        words = ["--platform", self.name]
        if self.emulated:
            words += ["--arch", self.arch] + ["--emulate"] * emulation_forced
            return words + ["--compiled"] * self.compiled
        return words + ["--require-device"] * (not self.on_host)

    def as_compiled(self) -> "Platform":
        """For `--compiled`. A device runs compiled code anyway."""
        if self.on_host and self.name != "cuda":
            raise BadInput(
                "--compiled emulates only NVIDIA's chips. Use --platform cuda, or drop it."
            )
        if self.emulated and self.arch not in ("sm_80", "sm_90"):
            raise BadInput(f"--compiled emulates sm_80 and sm_90, and not {self.arch}.")
        return replace(self, compiled=self.emulated)

    def device_count(self) -> int:
        return 1 if self.on_host else torch.get_device_module(self.device).device_count()

    def device_index(self) -> int:
        """The index of the device that this process uses."""
        return 0 if self.on_host else torch.get_device_module(self.device).current_device()

    def use_device(self, index: int) -> None:
        """Select the device. A new process must call this before it uses one."""
        if not self.on_host:
            if module := accelerator(self.name).module:
                importlib.import_module(module)  # torch's autoloading may be switched off.
            torch.get_device_module(self.device).set_device(index % self.device_count())

    def synchronize(self) -> None:
        if not self.on_host:
            torch.get_device_module(self.device).synchronize()

    def answers(self) -> bool:
        """False once a faulty kernel has broken this process's context on the device."""
        try:
            return torch.ones(1, device=self.device).item() == 1
        except RuntimeError:
            return False


def choose(
    name: str | None, arch: str | None, *, require_device: bool = False, emulate: bool = False
) -> Platform:
    if torch.__version__ < OLDEST_TORCH:  # torch's version string compares as a version
        raise BadInput(f"torch {torch.__version__} is too old. Install {OLDEST_TORCH} or newer.")
    if require_device and emulate:
        raise BadInput("--require-device and --emulate contradict each other. Drop one.")
    if name is None:
        name = _default(arch, require_device, emulate)
    require_one_of(PLATFORMS, name, "platform")
    if name == "cpu":
        if emulate or arch not in (None, host.machine()):
            raise BadInput("--arch and --emulate need --platform cuda, rocm or npu.")
        return Platform("cpu", host.machine(), "CPU", emulated=False)
    if not emulate and (native := _native(name)):
        if arch not in (None, native.arch):
            raise BadInput(
                f"--arch is {arch}, but the device is {native.arch}. Drop --arch, or add --emulate."
            )
        return native
    if require_device:
        raise BadInput(
            f"--require-device, but no {name} device answers torch {torch.__version__}. "
            "Run where there is one, or drop --require-device to emulate it."
        )
    if not emulate and (file := _driver_file(name)):
        raise BadInput(
            f"this machine has a {name} driver ({file}), but no device answers torch "
            f"{torch.__version__}. Check the device and that torch is a {name} build, "
            "or add --emulate."
        )
    arch = arch or accelerator(name).archs[0]
    require_one_of(accelerator(name).archs, arch, f"{name} architecture")
    return Platform(name, arch, f"emulated {arch}", emulated=True)


def _default(arch: str | None, require_device: bool, emulate: bool) -> str:
    for name in ACCELERATORS if arch else ():
        if arch in accelerator(name).archs:
            return name
    for name in ACCELERATORS:
        if _native(name):
            return name
    if require_device:
        raise BadInput(
            f"--require-device, but no accelerator answers torch {torch.__version__}. "
            "Run where there is one, or add --platform cpu."
        )
    return "cpu"


def _native(name: str) -> Platform | None:
    about = accelerator(name)
    if about.device != "cuda":
        try:
            importlib.import_module(about.module or "torch")
        except (ImportError, OSError):  # It is missing, or the vendor's libraries are.
            return None
        runtime = getattr(torch, about.device, None)
        if runtime is None or not runtime.is_available():
            return None
        return Platform(name, runtime.get_device_name(), runtime.get_device_name(), emulated=False)
    if not torch.cuda.is_available() or (name == "rocm") != bool(torch.version.hip):
        return None
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    arch = (
        device.gcnArchName.split(":")[0] if name == "rocm" else f"sm_{device.major}{device.minor}"
    )
    return Platform(name, arch, device.name, emulated=False)


def _driver_file(name: str) -> str | None:
    return next((path for path in accelerator(name).driver_files if Path(path).exists()), None)

"""The first line of a run file: when, where and with what the run was made."""

import importlib.metadata
import os
import re
import subprocess
import zlib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from platform import python_version

import torch

from harness.core.platform import Platform
from reports.formats.results import Run

_PACKAGES = (
    "dspark-conformance",
    "triton",
    "triton-ascend",
    "torch-npu",
    "numpy",
    "vllm",
    "fla-core",
    "flashinfer-python",
    "sglang",
    "amd-aiter",
    "vllm-ascend",
)
_DRIVER_FILES = {
    "cuda": Path("/proc/driver/nvidia/version"),
    "rocm": Path("/sys/module/amdgpu/version"),
    "npu": Path("/usr/local/Ascend/driver/version.info"),
}


def describe_run(platform: Platform, seed: int) -> Run:
    return Run(
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        platform=platform.name,
        emulated=platform.emulated,
        arch=platform.arch,
        device=platform.device_name,
        commit=_commit(),
        versions=_versions() | ({} if platform.on_host else _driver(platform.name)),
        seed=seed,
        edits=_edits(),
        commit_time=_commit_time(),
        compiled=platform.compiled,
    )


def _commit() -> str | None:
    """The commit of the working folder, which is where the user's kernels are."""
    return _git("rev-parse", "HEAD").decode().strip() or None


def _commit_time() -> int | None:
    """Without this, a pass during a bisection would look like a fix."""
    seconds = _git("log", "-1", "--no-show-signature", "--format=%ct").strip()
    return int(seconds) if seconds.isdigit() else None


def _edits() -> str:
    """Without this, a fix that is not yet committed would look like a flaky test."""
    changes = _git("diff", "--no-ext-diff", "HEAD")
    untracked = _git(
        "ls-files", "-z", "--others", "--exclude-standard", "*.py", ":!*site-packages*"
    )
    for name in filter(None, untracked.split(b"\0")):
        with suppress(OSError):
            changes += Path(os.fsdecode(name)).read_bytes()
    return f"{zlib.crc32(changes):08x}" if changes else ""


def _git(*words: str) -> bytes:
    """Empty without git, or outside a checkout."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(["git", *words], capture_output=True, check=True).stdout
    return b""


def _versions() -> dict[str, str]:
    versions = {"python": python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _driver(platform: str) -> dict[str, str]:
    """Empty if the driver gives no version, like the amdgpu that comes with Linux."""
    with suppress(OSError, KeyError):
        text = _DRIVER_FILES[platform].read_text(errors="replace")
        if version := re.search(r"\d+\.\d[\w.]*", text):
            return {"driver": version[0]}
    return {}

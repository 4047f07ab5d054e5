"""The first line of a run file: when, where and with what the run was made."""

import importlib.metadata
import platform
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch

from harness.backends.loader import BUILT_IN
from harness.checks import CHECKS
from harness.plan import Plan
from reports.results import Run

_PACKAGES = (
    "dspark-conformance",
    "triton",
    "triton-ascend",
    "torch-npu",
    "numpy",
    "vllm",
    "fla-core",
)
_DRIVER_FILES = {
    "cuda": Path("/proc/driver/nvidia/version"),
    "rocm": Path("/sys/module/amdgpu/version"),
    "npu": Path("/usr/local/Ascend/driver/version.info"),
}


def describe_run(config: pytest.Config, plan: Plan) -> Run:
    option = config.option
    filters = ("case", "keyword", "markexpr", "deselect", "lf", "ignore", "ignore_glob")
    return Run(
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        platform=plan.platform.name,
        emulated=plan.platform.emulated,
        arch=plan.platform.arch,
        device=plan.platform.device_name,
        commit=_commit(),
        versions=_versions() | ({} if plan.platform.on_host else _driver(plan.platform.name)),
        level=plan.level,
        seed=plan.seed,
        shard=option.shard,
        partial=any(getattr(option, name, None) for name in filters)
        or any("::" in arg for arg in config.args),
        backends=_backends(config, plan),
        checks=_checks(config, plan),
        ops=sorted(set(option.op)),
    )


def _backends(config: pytest.Config, plan: Plan) -> list[str]:
    """With a default that could not be loaded, whose tests are then seen to be gone."""
    defaults = [name for name, known in BUILT_IN.items() if plan.platform.name in known.default_on]
    return sorted({*plan.backends, *([] if config.option.backend else defaults)})


def _checks(config: pytest.Config, plan: Plan) -> list[str]:
    paths = [(config.invocation_params.dir / a.partition("::")[0]).resolve() for a in config.args]
    return [check for check in plan.checks if any(map(CHECKS[check].is_relative_to, paths))]


def _commit() -> str | None:
    """That of the folder where the run was started, which is where the user's kernels are."""
    with suppress(OSError, subprocess.SubprocessError):
        git = subprocess.run(
            ["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True
        )
        return git.stdout.strip()
    return None


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _driver(platform_name: str) -> dict[str, str]:
    """Nothing where the driver does not say, as with the amdgpu that comes with Linux."""
    with suppress(OSError):
        text = _DRIVER_FILES[platform_name].read_text(errors="replace")
        if version := re.search(r"\d+\.\d[\w.]*", text):
            return {"driver": version[0]}
    return {}

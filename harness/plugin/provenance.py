"""The first line of a run file: when, where and with what the run was made."""

import importlib.metadata
import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime

import pytest
import torch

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
    "sglang",
    "amd-aiter",
    "vllm-ascend",
)


def describe_run(config: pytest.Config, plan: Plan) -> Run:
    option = config.option
    filters = ("case", "shard", "keyword", "markexpr", "deselect", "lf")
    return Run(
        time=datetime.now(UTC).isoformat(timespec="milliseconds"),
        platform=plan.platform.name,
        emulated=plan.platform.emulated,
        arch=plan.platform.arch,
        device=plan.platform.device_name,
        commit=_commit(),
        versions=_versions(),
        level=plan.level,
        seed=plan.seed,
        shard=option.shard,
        partial=any(getattr(option, name, None) for name in filters)
        or any("[" in arg for arg in config.args),
    )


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

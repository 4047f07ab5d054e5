"""The metrics that have a history, and what counts as a change in each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    family: str  # the page's History section shows one family at a time
    unit: str = ""
    threshold: float = 0  # the least relative change that is reported. 0 for an exact count
    two_sided: bool = False  # whether a fall is as suspect as a rise
    gates: bool = True  # whether a change can be a regression
    autotuned: bool = False  # whether an autotuner may change it from run to run, on a device
    offset: float = 0  # added before the logarithm is taken

    @property
    def is_exact(self) -> bool:
        return not self.threshold

    def gates_in(self, check: str, emulated: bool) -> bool:
        # The cases that fuzzing tries and the choices of an autotuner don't depend on the commit.
        return self.gates and check != "fuzz" and (emulated or not self.autotuned)

    def show(self, value: float) -> str:
        if self.unit == "s":
            scale, unit = next((u for u in _TIMES if value >= 0.9995 * u[0]), _TIMES[-1])
            return f"{value / scale:.3g} {unit}"
        return f"{value:,.0f} {self.unit}".strip() if self.is_exact else f"{value:.3g}"


SECTOR = 32  # bytes. An NVIDIA chip moves global memory in whole sectors.
_LARGEST = 1e100
_TIMES = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))

SECONDS = Metric("seconds", "time", "time", "s", threshold=0.05)
LENGTH = Metric("accepted_length", "accepted length", "acceptance", threshold=0.02, two_sided=True)
LOW, HIGH = f"{LENGTH.name}.low", f"{LENGTH.name}.high"  # the ends of its interval
# An error within its bound is correct, so a step in it is marked but is never a regression.
ERROR = Metric("error", "error, as a share of its bound", "error", "", 1, gates=False, offset=0.01)
METRICS = (
    SECONDS,
    LENGTH,
    Metric("launches", "launches", "counts"),
    Metric("bytes_loaded", "bytes loaded", "counts", "B"),
    Metric("bytes_stored", "bytes stored", "counts", "B"),
    Metric("pool_bytes", "bytes of state and cache", "counts", "B"),
    Metric("bytes_copied", "bytes copied", "counts", "B"),
    Metric("torch_bytes", "bytes moved by torch", "counts", "B"),
    Metric("sectors", "sectors of global memory", "counts"),
    Metric("instructions", "warp instructions", "counts"),
    Metric("bank_conflicts", "bank conflicts", "counts"),
    Metric("registers", "registers", "counts", autotuned=True),
    Metric("spilled_bytes", "spills", "counts", "B", autotuned=True),
    Metric("shared_bytes", "shared memory", "counts", "B", autotuned=True),
    ERROR,
)


def number(metrics: Mapping[str, Any], name: str) -> float:
    """The metric's value, or NaN if it is missing or is not a plausible measurement."""
    value: Any = metrics.get(name)
    return value if type(value) in (float, int) and 0 <= value < _LARGEST else math.nan


def sector_ratios(metrics: Mapping[str, Any]) -> tuple[float, float]:
    """The sectors of a call's kernels and of its torch operators, as multiples of the least.

    Only their sum can be compared between backends, or one could win by working in torch.
    """
    least = max(number(metrics, "least_sectors"), 1)
    return number(metrics, "sectors") / least, number(metrics, "torch_bytes") / SECTOR / least


def interval_of(
    value: float, low: float | None, high: float | None, noise: float = 0
) -> tuple[float, float]:
    """The interval of a figure of acceptance. Without one, go by its noise or the threshold."""
    if low is not None and high is not None and low <= high:
        return low, high
    margin = value * max(LENGTH.threshold / 2, 2 * noise)
    return value - margin, value + margin


def are_apart(a: tuple[float, float], b: tuple[float, float]) -> bool:
    return a[1] < b[0] or b[1] < a[0]


def relative_change(before: float, after: float) -> float | None:
    return after / before - 1 if before else None


def describe_change(metric: Metric, before: float, after: float) -> str:
    change = relative_change(before, after)
    share = "" if change is None else f" ({change:+.1%})"
    return f"{metric.show(before)} → {metric.show(after)}{share}"

"""The figures of a `speed` run, as lines for the terminal."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from reports.formats.metrics import sector_ratios
from reports.formats.results import Result

Metrics = Mapping[str, float]


def speed_table(results: Iterable[Result]) -> Iterator[str]:
    """Each case, and under it a line for each backend that was right."""
    cases: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if "least_bytes" in result.metrics:
            cases[f"{result.op} {result.case}"].append(result)
    width = max((len(result.backend) for group in cases.values() for result in group), default=0)
    for case, group in sorted(cases.items()):
        times = [result.metrics["seconds"] for result in group if "seconds" in result.metrics]
        yield case
        for result in group:
            m = result.metrics
            words = _times(m, times) if "seconds" in m else _counts(m)
            yield f"    {result.backend:{width}}  {words}"
            if "sectors" in m:
                yield f"    {'':{width}}  {_costs(m)}"


def _times(metrics: Metrics, all_times: list[float]) -> str:
    seconds = metrics["seconds"]
    words = [
        f"{seconds * 1e6:10,.1f} µs, spread {metrics['spread']:5.1%}",
        f"{metrics['floor_share']:5.1%} of the roofline",
    ]
    if len(all_times) > 1:
        words.append(f"{seconds / min(all_times):5.2f}× the fastest")
    return ", ".join(words)


def _counts(m: Metrics) -> str:
    words: dict[str, Callable[[], str]] = {
        "launches": lambda: f"launches {m['launches']}, {_in_torch(m)}",
        "bytes_loaded": lambda: (
            f"its kernels move {_ratio(m['bytes_loaded'] + m['bytes_stored'], m['least_bytes'])} "
            "the least bytes"
        ),
        "pool_bytes": lambda: f"{_ratio(m['pool_bytes'], m['least_pool_bytes'])} in its pools",
        "registers": lambda: f"{m['registers']} registers, {m['spilled_bytes']} bytes spilled",
    }
    return ", ".join(say() for name, say in words.items() if name in m)


def _in_torch(m: Metrics) -> str:
    operators = f"torch operators {m['torch_operators']}"
    if not m.get("torch_bytes"):
        return operators
    return f"{operators} that move {_ratio(m['torch_bytes'], m['least_bytes'])} the least bytes"


def _costs(m: Metrics) -> str:
    in_kernels, in_torch = sector_ratios(m)
    with_torch = f" ({in_kernels + in_torch:.2f}× with torch's)" if in_torch > 0 else ""
    return (
        f"{m['sectors']:,} sectors, {in_kernels:.2f}× the least {m['least_sectors']:,}"
        f"{with_torch}, {m['instructions']:,} warp instructions, "
        f"{m['bank_conflicts']:,} bank conflicts"
    )


def _ratio(moved: float, least: float) -> str:
    return f"{moved / max(least, 1):.2f}×"

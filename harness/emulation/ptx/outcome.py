"""Turn what the core reports into findings."""

from typing import Any

from harness.core.errors import CannotEmulate
from harness.core.findings import Finding, finding
from harness.emulation.memory.checker import Checker
from harness.emulation.ptx.interface import SPACES, CoreLaunch, CoreReport, Event
from harness.emulation.ptx.kernel import PtxKernel
from harness.emulation.ptx.regions import ACCESSES, Regions

_FINDINGS = {
    Event.TRAPPED: "kernel/trap",
    Event.STUCK: "kernel/stuck",
    Event.MISALIGNED: "memory/misaligned",
    Event.OUTSIDE: "memory/outside-space",
    Event.SHARED_RACE: "shared/race",
    Event.IN_FLIGHT: "shared/in-flight",
    Event.UNWRITTEN: "shared/unwritten",
    Event.IDLE_LANE: "kernel/idle-lane",
    Event.BETWEEN_BLOCKS: "memory/race",
    Event.BETWEEN_WARPS: "memory/warp-race",
}


def tell(watcher: Checker, kernel: PtxKernel, state: CoreLaunch, regions: Regions) -> None:
    fault = state.fault
    if fault.event == Event.OUT_OF_MEMORY:
        raise MemoryError(f"for the checks of {kernel.name}")
    if fault.event == Event.LACKING:
        at = fault.site.instruction
        raise CannotEmulate(f"the PTX instruction `{kernel.opcode(at)}`", kernel.line(at))
    if fault.event == Event.UNWRITTEN:
        watcher.fail(_finding("shared/no-mbarrier", fault, kernel, regions))
    if fault.event:
        watcher.fail(_finding(_FINDINGS[fault.event], fault, kernel, regions))
    if state.undefined.event:  # A launch keeps one clue, and this is the more telling.
        watcher.doubt(_finding(_FINDINGS[state.undefined.event], state.undefined, kernel, regions))
    if state.blocks_synchronize:
        watcher.programs_synchronize()
    elif state.conflict.event:
        watcher.doubt(_finding(_FINDINGS[state.conflict.event], state.conflict, kernel, regions))


def _finding(name: str, report: CoreReport, kernel: PtxKernel, regions: Regions) -> Finding:
    site, other, space = report.site, report.other, SPACES[report.space]
    details: dict[str, Any] = {"program": str(site.block), "warp": site.warp}
    if name.startswith("kernel/"):
        details["instruction"] = kernel.opcode(site.instruction)
        return finding(name, line=kernel.line(site.instruction), **details)
    details["access"] = ACCESSES[site.access]
    if report.event in (
        Event.SHARED_RACE,
        Event.IN_FLIGHT,
        Event.BETWEEN_BLOCKS,
        Event.BETWEEN_WARPS,
    ):
        details |= {"other_program": str(other.block), "other_warp": other.warp}
        details |= {
            "other_access": ACCESSES[other.access],
            "other_line": kernel.line(other.instruction),
        }
    if report.event == Event.MISALIGNED:
        details |= {"size": report.size, "excess": report.address % report.size}
    elif space != "global":
        details |= {"offset": (report.address + 2**63) % 2**64 - 2**63, "size": report.size}
    argument = regions.name_at(report.address) if space == "global" else f"{space} memory"
    return finding(name, argument, line=kernel.line(site.instruction), **details)

"""Backends that are wrong on purpose, to show that each check can fail.

Run one with `--backend harness.faults:NAME`.
"""

from typing import TYPE_CHECKING

from harness.core.errors import require_one_of
from harness.faults import (
    acceptance,
    attention,
    caches,
    combined,
    compiled,
    hyper_routing,
    kda,
    model,
    promises,
    sampling,
    window,
)

if TYPE_CHECKING:
    from harness.runtime.backend import Backend

_FAMILIES = (
    *(kda, caches, attention, window, hyper_routing),
    *(sampling, model, acceptance, combined, promises),
)
FAULTS = {fault.name: fault for family in _FAMILIES for fault in family.FAULTS}
COMPILED = {fault.name: fault for fault in compiled.FAULTS}


def __getattr__(name: str) -> "Backend":
    if name.startswith("__"):
        raise AttributeError(name)
    require_one_of(FAULTS | COMPILED, name, "planted fault")
    return (FAULTS | COMPILED)[name].backend()

"""The cases. Their expected values come from the PTX manual, and never from the interpreter."""

from tests.ptx.cases import (
    conversions,
    copies,
    floats,
    flow,
    integers,
    lanes,
    matrices,
    memory,
    synchronization,
)
from tests.ptx.cases.forms import in_batches

FORMS = [*integers.forms(), *floats.forms(), *conversions.forms()]
KERNELS = [
    recipe
    for module in (lanes, memory, flow, matrices, copies, synchronization)
    for recipe in module.RECIPES
]
RECIPES = in_batches(FORMS) + KERNELS

"""Run the cases on an NVIDIA device and on the interpreter, and list where they differ."""

import re
import sys
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from benchmarks.device.instructions import Agreement, Comparison, append
from harness.core.errors import BadInput, CannotEmulate
from harness.core.findings import Failure
from harness.runtime.isolation import Isolated
from tests.ptx import chip
from tests.ptx.case import same_bits
from tests.ptx.cases import RECIPES
from tests.ptx.interpreter import results_of

SECONDS_PER_CASE = 30


def can_run(arch, capability):
    """What is marked with an `a` runs on that chip alone."""
    needed = int(arch.removeprefix("sm_").removesuffix("a"))
    return capability == needed if arch.endswith("a") else capability >= needed


def differences(case, on_chip, interpreted):
    """Two results may differ only where the manual allows them both."""
    found = []
    for name, expected in case.expected.items():
        ours, theirs = interpreted[name], on_chip[name]
        agree = same_bits(ours, theirs) | (expected.allows(ours) & expected.allows(theirs))
        if not agree.all():
            results = {"the chip": theirs, "the interpreter": ours}
            found.append(expected.describe(name, ~agree, **results))
    return found


def compare(recipe, process, capability):
    case = recipe.case()
    if not can_run(case.arch, capability):
        return Comparison(recipe.name, Agreement.SKIPPED)
    try:
        interpreted, _ = results_of(case)
    except (CannotEmulate, Failure) as error:
        return Comparison(recipe.name, Agreement.ERROR, [f"On the interpreter: {error}"])
    try:
        _, on_chip = results_of(case, partial(process.call, chip.run))
    except (chip.DriverError, Failure) as error:
        process.close()  # The next case gets a new context.
        return Comparison(recipe.name, Agreement.ERROR, [f"On the chip: {error}"])
    found = differences(case, on_chip, interpreted)
    return Comparison(recipe.name, Agreement.DIFFERENT if found else Agreement.SAME, found)


def main():
    parser = ArgumentParser("python -m tests.ptx.compare", description=__doc__)
    parser.add_argument("file", type=Path, help="which gets a line of JSON for each case")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    options = parser.parse_args()
    chosen = [each for each in RECIPES if re.search(options.only, each.name)]
    if not chosen:
        parser.error(f"no case has a name that matches {options.only!r}.")
    options.file.write_bytes(b"")
    with Isolated(SECONDS_PER_CASE) as process:
        capability = process.call(chip.capability)
        for recipe in sorted(chosen, key=lambda each: each.is_soak):  # in case time runs out
            append(options.file, result := compare(recipe, process, capability))
            print(f"{result.case}: {result.agreement}", *result.details, sep="\n  ", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (BadInput, Failure, OSError, chip.DriverError) as error:
        sys.exit(f"ERROR: {error}")

"""Run the suites natively and emulated, time every backend, and leave one folder with a report."""

import os
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

if sys.version_info < (3, 11):  # noqa: UP036  (It runs on whatever Python the machine has.)
    sys.exit("ERROR: this needs Python 3.11 or newer. Name one with `make device PYTHON=...`.")

from benchmarks.device import wheels
from benchmarks.device.wheels import ROOT, CannotPrepare
from harness.core.errors import BadInput

SECONDS, FEWEST_SECONDS, MOST_SECONDS = 570, 10, 86_400


def parse() -> Namespace:
    parser = ArgumentParser("python -m benchmarks.device", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=time.strftime("results/device-%Y%m%d-%H%M%S"))
    add("--seconds", type=float, default=SECONDS, help=f"the deadline. Default: {SECONDS}")
    add("--wheels", type=Path, default=ROOT / "build/wheels", help="from `make device-wheels`")
    add("--platform", help="default: the accelerator here")
    add("--backend", action="append", default=[], help="repeatable. Default: all that load")
    add("--op", action="append", default=[], help="only this operation. Repeatable")
    add("--check", action="append", default=[], help="only this check. Repeatable")
    add("--instructions", action="store_true", help="compare PTX even with those three options")
    options = parser.parse_args()
    options.instructions |= not (options.backend or options.op or options.check)
    options.folder = options.folder.absolute()
    if not FEWEST_SECONDS <= options.seconds <= MOST_SECONDS:
        parser.error(f"--seconds must be from {FEWEST_SECONDS} to {MOST_SECONDS}.")
    if options.folder.is_dir() and any(options.folder.iterdir()):
        parser.error(f"{options.folder} is not empty. Choose another --folder.")
    return options


def main(options: Namespace, scratch: Path) -> int:
    began, site = time.monotonic(), scratch / "site"
    # Bytecode goes here, so that nothing is written among the machine's own packages.
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(scratch / "bytecode"))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    added = wheels.unpack(options.wheels, site, wheels.requirements(), options.seconds / 4)
    paths = [str(ROOT), str(site), *filter(None, [os.getenv("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    sys.path.insert(0, str(site))
    from benchmarks.device.visit import ARCHIVE, Visit  # only now, since it needs those packages

    notes = [f"From the carried wheels: {', '.join(added)}."] if added else []
    report = Visit(options, began, notes).run(scratch)
    print(report.headline())
    print(f"{'ok' if report.is_green else 'FAILED or unfinished'}: {options.folder / 'report.md'}")
    print(f"The whole folder is in {options.folder / ARCHIVE}")
    return 0 if report.is_green else 1


if __name__ == "__main__":
    chosen = parse()
    try:
        (ROOT / "build").mkdir(exist_ok=True)
        with TemporaryDirectory(dir=ROOT / "build", ignore_cleanup_errors=True) as temporary:
            sys.exit(main(chosen, Path(temporary)))
    except (CannotPrepare, BadInput, OSError) as error:
        print(f"ERROR: {error}", file=sys.stderr)
        sys.exit(2)

"""Run one test again, and write its folder: the script, the sources, the calls and the message."""

from pathlib import Path
from typing import Any

from harness.backends import cuda
from harness.backends.loader import named_backends
from harness.core.case import Case
from harness.core.errors import BadInput, CannotEmulate, Inconclusive, Unsupported
from harness.core.findings import Failure
from harness.core.op import Op
from harness.judging.check import load_check
from harness.judging.plan import Plan
from harness.tools.repro import player
from harness.tools.repro.recording import Recording, RecordingSubject
from harness.tools.repro.sources import copy_sources

SCRIPT, MESSAGE = "repro.py", "failure.txt"

_SCRIPT = '''\
"""Repeats the failure of failure.txt on the tensors in this folder: python repro.py [--emulate]"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "support"))
sys.path.append(str(HERE / "backend"))
from harness.tools.repro import player

platform = player.start({platform.name!r}, {platform.arch!r}, compiled={platform.compiled})
{loading}
kernel = backend.implementations[{op.name!r}].build()


def call({parameters}):
    kernel({arguments})


sys.exit(player.Player(HERE, platform).play(call))
'''
_CUDA = """from harness.backends.cuda import backend_of
backend = backend_of(HERE / "backend" / {file!r}, [{op!r}])"""
_CONFIG = """
from reference.draft.config import *
CONFIG = {!r}"""


def write_folder(plan: Plan, folder: Path) -> None:
    """The plan must have one test. Raises `BadInput` unless that test fails."""
    (loaded,), (name,), (check,) = plan.backends.values(), plan.options.op, plan.checks
    case = plan.case
    assert case is not None
    if name not in loaded.backend.implementations:
        raise BadInput(f"backend {loaded.backend.name!r} does not implement {name}.")
    op = loaded.backend.contract(name)
    _write_script(plan, op, case, loaded.spec, folder)
    heading = plan.repro(loaded.backend.name, op.name, check, case.id)
    (folder / MESSAGE).write_text(f"{heading}\n\nIt crashes or hangs.\n", encoding="utf-8")
    subject = RecordingSubject(
        op, loaded.backend, plan.platform, spec=loaded.spec, level=plan.level
    )
    subject.case, subject.recording = case, Recording(folder)
    try:
        load_check(check).function(subject, case)
    except Failure as failure:
        subject.recording.save()
        how = f"On {plan.platform.device_name}:"
        (folder / MESSAGE).write_text(f"{heading}\n\n{how}\n{failure}\n", encoding="utf-8")
    except (Unsupported, Inconclusive, CannotEmulate) as reason:
        raise BadInput(f"that test gives no verdict here: {reason}") from None
    else:
        raise BadInput("that test passes here, so there is nothing to repeat.")


def _write_script(plan: Plan, op: Op, case: Case, spec: str, folder: Path) -> None:
    file = Path(spec) if spec.endswith((".py", ".cu")) else None
    module, _, attribute = named_backends().get(spec, spec).partition(":")
    if file and file.suffix == ".cu":
        module, loading = cuda.__name__, _CUDA.format(file=file.name, op=op.name)
    elif file:
        module, loading = "", f'backend = player.load(HERE / "backend" / {file.name!r}).backend'
    else:
        loading = f"from {module} import {attribute or 'backend'} as backend"
    parameters = list(op.signature.parameters.values())
    words = [f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name for p in parameters]
    names, modules = [p.name for p in parameters], [player.__name__, module]
    if "config" in names:  # the one argument that is neither a tensor nor a number
        params: Any = case.params
        loading += _CONFIG.format(params.config())
        names = [*(name for name in names if name != "config"), "config=CONFIG"]
        modules.append("reference.draft.config")
    copy_sources(modules, file, folder)
    call = {"parameters": ", ".join(names), "arguments": ", ".join(words)}
    script = _SCRIPT.format(platform=plan.platform, loading=loading, op=op, **call)
    (folder / SCRIPT).write_text(script, encoding="utf-8")

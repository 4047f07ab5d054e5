"""Turn the way that a test ended into its result, and word its findings."""

import traceback
from dataclasses import replace

import torch

from harness.core.errors import BadInput, CannotEmulate, Inconclusive, Unsupported
from harness.core.findings import Failure, finding, in_words
from harness.core.frames import describe
from harness.runtime.subject import Subject
from reports.formats.results import Result, Status

_STATUSES = {
    Failure: Status.FAIL,
    Unsupported: Status.UNSUPPORTED,
    Inconclusive: Status.INCONCLUSIVE,
    CannotEmulate: Status.ERROR,
    BadInput: Status.ERROR,
}


def conclude(result: Result, subject: Subject, error: Exception | None) -> Result:
    """`result` names the test. This adds its status, and all that the subject has gathered."""
    status, text = _status(error)
    if status is Status.PASS and subject.metrics.get("compared") == 0:
        subject.metrics["compared"] = subject.elements_watched
        subject.remark(finding("call/empty", count=subject.elements_watched))
    failure = error if isinstance(error, Failure) else None
    findings = list(failure.findings) if failure else []
    remarks = [each for each in subject.remarks if each not in findings]
    return replace(
        result,
        status=status,
        message="\n".join(filter(None, [text, in_words(remarks), subject.served_by])),
        findings=findings + remarks,
        kind=failure.kind.value if failure else None,
        metrics=subject.metrics,
        kernels=list(subject.kernels),
        emulated=subject.is_emulated,
        interpreters=sorted(map(str, subject.interpreters)),
    )


def _status(error: Exception | None) -> tuple[Status, str]:
    if error is None:
        return Status.PASS, ""
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, str(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return Status.ERROR, f"Out of memory. {describe(error)}"
    last_frames = "".join(traceback.format_exception(error, limit=-3))
    return Status.ERROR, f"The harness is at fault.\n{last_frames}"

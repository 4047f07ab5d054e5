"""What an engine did in each step, as its driver observed it."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from harness.core.findings import Finding
from harness.engines.serving.calls import Calls


@dataclass(frozen=True)
class Round:
    """One request's part in one step: a piece of its prompt, or a block to verify.

    Tensors are copies on the host. K is the draft length, and n of the K drafts were sent.
    """

    step: int
    request: int
    start: int  # the position of the first token
    tokens: list[int]  # that the target read. The last n are the drafts.
    states: Tensor  # [tokens, ·]: the target's hidden states that the draft is given
    logits: Tensor  # [n + 1, V]: the target's, before any mask or temperature
    committed: list[int]  # the accepted drafts and one more token, or none within a prompt
    draft_states: Tensor | None = None  # [K, hidden], of the block that the drafts came from
    draft_logits: Tensor | None = None  # [K, V], as the verifier had them, if it had any
    is_kept: Tensor | None = None  # [n + 1, V]: by top-k and top-p, where the driver can see that

    @property
    def drafts(self) -> list[int]:
        return self.tokens[len(self.tokens) - len(self.logits) + 1 :]

    @property
    def anchor(self) -> int:
        """The position of the last token before the drafts."""
        return self.start + len(self.tokens) - len(self.logits)

    @property
    def accepted(self) -> int:
        return len(self.committed) - 1


@dataclass(frozen=True)
class EngineCounters:
    """The engine's own statistics, over all requests."""

    rounds: int  # that verified drafts
    accepted: int  # drafts


@dataclass
class Trace:
    step: int = 0  # the one that is running
    rounds: list[Round] = field(default_factory=list)
    outputs: dict[int, list[int]] = field(default_factory=dict)  # of the requests that finished
    counters: EngineCounters | None = None
    # How often each of these happened: "preemption", "prefix hit" and "graph replay".
    events: Counter[str] = field(default_factory=Counter)
    kernels: list[str] = field(default_factory=list)  # in Triton
    interpreters: set[str] = field(default_factory=set)  # that ran them
    replaced: list[str] = field(default_factory=list)  # compiled operators
    remarks: list[Finding] = field(default_factory=list)  # the memory checker's
    calls: Calls = field(default_factory=dict)  # in emulation

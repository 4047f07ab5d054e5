"""vllm-ascend's rejection sampler, and its top-k and top-p in torch."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.backends.vendor import EMULATED
from harness.backends.vllm_ascend.package import ascend, entry_point
from harness.backends.vllm_common import verify_packed

verify = entry_point("sample.rejection_sampler", "rejection_sample")
apply_top_k_top_p = entry_point("sample.sampler", "_apply_top_k_top_p_pytorch")
if EMULATED:  # There is no pinned memory.
    _unpinned = {"tensor": lambda *args, pin_memory=False, **kwargs: torch.tensor(*args, **kwargs)}
    verify.__globals__["torch"] = SimpleNamespace(**vars(torch) | _unpinned)


@ascend.as_on_a_device()
def rejection_sample(
    draft_tokens: Tensor, num_draft: Tensor, draft_probs: Tensor | None, target_logits: Tensor,
    temperature: Tensor, seeds: Tensor, tokens: Tensor, count: Tensor,
) -> None:  # fmt: skip
    verify_packed(
        _clean_and_verify, draft_tokens, num_draft, draft_probs, target_logits, temperature, seeds,
        tokens, count,
    )  # fmt: skip


def _clean_and_verify(*args: Any) -> Tensor:
    """`AscendRejectionSampler.forward` first makes the drafts' rows of logits finite."""
    *drafts, ends, q, logits, bonus, settings = args
    # On every call its kernels load `ends[-1]`, and discard it. With room there, that is a warning
    # on each result, and not a failure that hides all others.
    ends = F.pad(ends, (1, 0))[1:]
    return verify(*drafts, ends, q, logits.nan_to_num(), bonus, settings)


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor, out: Tensor) -> None:
    out.copy_(apply_top_k_top_p(logits.float(), top_k, top_p))

"""FlashInfer's samplers, through its own wrappers. In emulation their CUDA runs as PTX.

Its noise depends on a request's row as well as on its seed, so each request draws in its own call.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.backends.conventions import markov_steps
from harness.backends.packages.flashinfer import flashinfer
from harness.runtime.backend import Backend

softmax = flashinfer.import_from("flashinfer.sampling", "softmax")
keep_top_k = flashinfer.import_from("flashinfer.sampling", "top_k_mask_logits")
keep_top_p = flashinfer.import_from("flashinfer.sampling", "top_p_renorm_probs")
sample = flashinfer.import_from("flashinfer.sampling", "sampling_from_logits")
verify_chain = flashinfer.import_from("flashinfer.sampling", "chain_speculative_sampling")

# Offsets into a seed's Philox stream. The verifier's start at 0, and a Gumbel draw takes four.
_DRAFTER_OFFSET, _OFFSETS_PER_DRAW = 2**32, 4

backend = Backend("flashinfer", platforms={"cuda"}, known_failures="known.toml")


@backend.implements("top_k_top_p", requires={"logits": "contiguous"})
@flashinfer.as_on_a_device()
def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor, out: Tensor) -> None:
    if len(logits):
        masked = keep_top_k(logits, top_k)
        # Top-p filters probabilities. At p = 1 it drops nothing, so a 0 is only an underflow.
        is_kept = (keep_top_p(softmax(masked), top_p) > 0) | (top_p[:, None] == 1)
        out.copy_(masked.where(is_kept, -torch.inf))


@backend.implements(
    "rejection_sample",
    capturable=False,
    requires={
        "target_logits": "contiguous",
        "draft_tokens draft_probs": "contiguous-rows",
    },
)
@flashinfer.as_on_a_device()
def rejection_sample(
    draft_tokens: Tensor, num_draft: Tensor, draft_probs: Tensor | None, target_logits: Tensor,
    temperature: Tensor, seeds: Tensor, tokens: Tensor, count: Tensor,
) -> None:  # fmt: skip
    R, rows, V = target_logits.shape
    if R == 0:
        return
    # Its softmax is uniform at temperature 0, so a greedy request gets a one-hot row from here.
    heat = temperature[:, None].expand(R, rows).flatten().contiguous()
    p = softmax(target_logits.flatten(0, 1), heat).view(R, rows, V)
    p = p.where(temperature[:, None, None] > 0, F.one_hot(target_logits.argmax(-1), V))
    for r, (n, seed) in enumerate(zip(num_draft.tolist(), seeds.tolist(), strict=True)):
        drafts = draft_tokens[r : r + 1, :n]
        q = F.one_hot(drafts.long(), V) if draft_probs is None else draft_probs[r : r + 1, :n]
        emitted, _, accepted = verify_chain(q, drafts, p[r : r + 1, : n + 1], seed=seed, offset=0)
        tokens[r, : n + 1], count[r] = emitted[0], accepted[0] + 1


@backend.implements("markov_sample", capturable=False)
@flashinfer.as_on_a_device()
def markov_sample(
    base_logits: Tensor, anchors: Tensor, w1: Tensor, w2: Tensor, d2t: Tensor | None,
    temperature: Tensor, seeds: Tensor, tokens: Tensor, logits: Tensor, probs: Tensor,
) -> None:  # fmt: skip
    requests = list(enumerate(zip(temperature.tolist(), seeds.tolist(), strict=True)))

    def draw(step: int, base: Tensor, bias: Tensor) -> Tensor:
        logits[:, step] = corrected = base.float() + bias
        columns, offset = corrected.argmax(-1), _DRAFTER_OFFSET + step * _OFFSETS_PER_DRAW
        for r, (heat, seed) in requests:
            if heat > 0:
                columns[r : r + 1] = sample(corrected[r : r + 1] / heat, seed=seed, offset=offset)
        return columns

    markov_steps(draw, base_logits, anchors, w1, w2, d2t, temperature, tokens, logits, probs)

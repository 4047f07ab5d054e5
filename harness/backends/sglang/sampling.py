"""The samplers of SGLang's DSpark worker, and its top-k and top-p."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.backends.conventions import markov_steps
from harness.backends.packages.sglang import import_from
from harness.backends.vendor import EMULATED, ON_AMD
from harness.runtime.usual_kernel import server_runs
from reference.sampling import noise


class DsparkVerifier(NamedTuple):
    sampling: Any
    greedy: Any
    mixed: Any  # picks one of the other two's results for each request


def import_verifier(import_from: Callable[[str, str], Any]) -> DsparkVerifier:
    names = "AcceptSampling", "AcceptGreedy", "SelectMixedAccept"
    return DsparkVerifier(*(import_from("speculative.dspark.dspark_accept", x) for x in names))


in_triton = import_verifier(import_from)
MarkovStep = import_from("speculative.dspark.markov_sample", "MarkovSampleStep")
keep_top_k = import_from("sampling.renorm_triton", "top_k_renorm_probs_triton")
keep_top_p = import_from("sampling.renorm_triton", "top_p_renorm_probs_triton")


def rejection_sample(*tensors: Any) -> None:
    if EMULATED and not ON_AMD:
        server_runs("rejection_sample", "the argmax in CUDA, and a float32 softmax in FlashInfer")
    verify(in_triton, *tensors)


def verify(
    accept: DsparkVerifier, draft_tokens: Tensor, num_draft: Tensor, draft_probs: Tensor | None,
    target_logits: Tensor, temperature: Tensor, seeds: Tensor, tokens: Tensor, count: Tensor,
) -> None:  # fmt: skip
    R, rows, V = target_logits.shape
    if R == 0:
        return
    # The engine always has K drafts, and truncates the result. A missing draft gets q = 0 here, so
    # the kernel rejects it and draws the replacement from p.
    drafted = torch.arange(rows - 1, device=seeds.device) < num_draft[:, None]
    drafts = draft_tokens.where(drafted, 0).long()
    q = F.one_hot(drafts, V).float() if draft_probs is None else draft_probs
    shared = {
        "candidates": F.pad(drafts, (1, 0)),
        "target_logits": target_logits.flatten(0, 1),
        "verify_num_draft_tokens": rows,
        "cutoff_verify_lens": num_draft + 1,
    }
    # As in `accept_draft_tokens`, for a mixed batch. A greedy request has a temperature of 1.
    settings = SimpleNamespace(
        temperatures=temperature.where(temperature > 0, 1)[:, None],
        facts=SimpleNamespace(truncates=False, need_top_p=False),
    )
    coins = noise.uniform(seeds, noise.ACCEPT, rows)
    sampled = accept.sampling.execute(
        **shared, draft_probs=q.where(drafted[..., None], 0), sampling_info=settings,
        draft_input=None, gamma=rows - 1, uniform_samples=coins[:, 1:],
        uniform_samples_final=coins[:, 0],
    )  # fmt: skip
    greedy = accept.greedy.execute(**shared)
    chosen = accept.mixed.execute(
        greedy_mask=temperature == 0, greedy_len=greedy[0], greedy_bonus=greedy[1],
        greedy_trim=greedy[2], sampling_len=sampled[0], sampling_bonus=sampled[1],
        sampling_trim=sampled[2],
    )  # fmt: skip
    accepted = chosen.correct_len[:, None].long()
    tokens.copy_(F.pad(drafts, (0, 1)).scatter(1, accepted, chosen.bonus[:, None].long()))
    count.copy_(chosen.correct_len + 1)


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor, out: Tensor) -> None:
    if not ON_AMD:
        server_runs("top_k_top_p", "FlashInfer")
    filter_probabilities(keep_top_k, keep_top_p, logits, top_k, top_p, out)


def filter_probabilities(
    keep_top_k: Callable[..., Tensor], keep_top_p: Callable[..., Tensor], logits: Tensor,
    top_k: Tensor, top_p: Tensor, out: Tensor,
) -> None:  # fmt: skip
    # The kernels filter probabilities. The engine runs top-p first, unlike this operation.
    probs = keep_top_p(keep_top_k(logits.float().softmax(-1), top_k), top_p)
    out.copy_(logits.where(probs > 0, -torch.inf))


def markov_sample(
    base_logits: Tensor, anchors: Tensor, w1: Tensor, w2: Tensor, d2t: Tensor | None,
    temperature: Tensor, seeds: Tensor, tokens: Tensor, logits: Tensor, probs: Tensor,
) -> None:  # fmt: skip
    def draw(step: int, base: Tensor, bias: Tensor) -> Tensor:
        # SGLang takes one key for a batch and numbers its rows, so each seed needs its own call.
        columns, kept = seeds.new_empty(len(seeds)), base.new_empty(base.shape)
        for r, key in enumerate(seeds.tolist()):
            row = slice(r, r + 1)
            columns[row] = MarkovStep.execute(
                base_logits=base[row], bias=bias[row], temperatures=temperature[row], key=key,
                offset=seeds.new_zeros(1), step=step, step_dtype=base.dtype, logits_out=kept[row],
            )  # fmt: skip
        logits[:, step] = kept
        return columns

    markov_steps(draw, base_logits, anchors, w1, w2, d2t, temperature, tokens, logits, probs)

"""Faults in the samplers and the draft model, by the check that is meant to catch each."""

from harness.faults.edits import before
from harness.faults.fault import Fault

REJECTION = "rejection_sample", "harness.backends.triton.rejection"
TORCH_REJECTION = "rejection_sample", "harness.backends.torch.sampling"
MARKOV = "markov_sample", "reference.sampling.markov"
FILTER = "top_k_top_p", "harness.backends.triton.filters"
INPUTS = "draft_inputs", "harness.backends.triton.inputs"
STEP = "draft_step", "reference.draft.step"
ROCM = "draft_step", "harness.backends.draft.rocm"
STORE_LAST_TOKEN = "    tl.store(tokens + rs * tokens_s[0] + stop"

# fmt: off
FAULTS = [
    # values
    Fault(
        "padding_lane_wins_a_tie_at_zero", "values", *REJECTION,
        before(STORE_LAST_TOKEN,
               "last_tile = (V - 1) // BV * BV + tl.arange(0, BV)[None, :]",
               "empty = row_sum(residual(p_row, q_row, x, sampled, rejected, last_tile, V)) == 0",
               "token = tl.where(rejected & empty & (total > 0), row_max(last_tile), token)"),
        "expected a token of the vocabulary",
        reports=["https://github.com/vllm-project/vllm/pull/44744"],
    ),
    Fault(
        "argmax_of_nan_is_the_vocabulary_size", "values", *REJECTION,
        {"tl.where(best < V, best, 0)": "tl.minimum(best, V)"},
        "expected a token of the vocabulary",
        reports=["https://github.com/vllm-project/vllm/issues/53029"],
    ),
    Fault(
        "padding_sent_to_slot_zero", "values", *INPUTS,
        {"position % P, -1)": "position % P, 0)"},
        "is 0, expected -1",
        reports=["https://github.com/NVIDIA/TensorRT-LLM/pull/16548"],
    ),
    Fault(
        "token_past_the_vocabulary", "values", *REJECTION,
        before(STORE_LAST_TOKEN, "token = tl.where(total > 0, token, tl.cdiv(V, BV) * BV - 1)"),
        "expected a token of the vocabulary",
        reports=["https://github.com/vllm-project/vllm/pull/45060"],
    ),
    Fault(
        "top_p_before_top_k", "values", *FILTER,
        {"cutoff, -NEG_INF, True": "cutoff + NEG_INF, -NEG_INF, True"},
        "since top-k or top-p drops it",
        reports=["https://github.com/sgl-project/sglang/pull/36173"],
    ),
    Fault(
        "top_k_one_short", "values", *FILTER,
        {"k.to(tl.float32)": "tl.maximum(k - 1, 1).to(tl.float32)"},
        "since top-k and top-p keep it",
    ),
    Fault(
        "uncorrected_probs_reported", "values", *MARKOV,
        {"= q.where(": "= distribution(base_logits[:, k], temperature).where("},
        "probs[",
    ),
    Fault(
        "rejected_tokens_become_context", "values", *INPUTS,
        {"rows < kept_end - tl.load(": "rows < kept_end - 0 * tl.load("},
        "context_slots[",
    ),
    Fault(
        "cross_layer_projection_misses_a_layer", "values", *ROCM,
        {"attention.entry(kv[:, layer])": "attention.entry(kv[:, layer] * (layer != 1))"},
        "caches[1][",
    ),
    Fault(
        "no_token_if_none_qualifies", "values", *REJECTION,
        {"token, mask=live)": "token, mask=live & (total > 0))"},
        "never written",
        reports=["https://github.com/ROCm/aiter/pull/3658"],
    ),
    # replay
    Fault(
        "temperature_kept_from_the_capture", "replay", *TORCH_REJECTION,
        before("    is_draft = ", "if not torch.cuda.is_current_stream_capturing():",
                                  "    _metadata.append(temperature.clone())",
                                  "temperature = _metadata[-1]")
        | before("def rejection_sample(", "_metadata = []"),
        "replayed",
        reports=["https://github.com/NVIDIA/TensorRT-LLM/pull/17033"],
    ),
    # steps
    Fault(
        "positions_kept_from_last_forward", "steps", *ROCM,
        {"        self.attn.unrotated = None\n": ""},
        "At step 2",
    ),
    # parallel
    Fault(
        "one_hot_at_shard_width", "parallel", *STEP,
        before("    _put(draft_probs, request_slots,",
               "in_shard = torch.arange(config.vocabulary) < len(weights['lm_head.weight'])",
               "one_hot = one_hot.where(in_shard, draft_probs[request_slots])"),
        "never written",
        reports=["https://github.com/NVIDIA/TensorRT-LLM/pull/15808"],
    ),
    # distribution
    Fault(
        "block_rule_with_the_plain_residual", "distribution", *TORCH_REJECTION,
        {"* q_x < p_x)": "< (p_x / q_x).cumprod(1))"},
        "draft 1 (of",
        reports=["https://github.com/vllm-project/vllm-ascend/pull/7808"],
    ),
    Fault(
        "always_accept", "distribution", *REJECTION,
        {"u * q < p": "0 * q < p"},
        "draft 0 (of 3 drafts, at temperature 1) is rejected in 0 of",
        reports=["https://github.com/vllm-project/vllm-ascend/pull/13470"],
    ),
    Fault(
        "silently_greedy", "distribution", *TORCH_REJECTION,
        {"temperature[:, None])": "0 * temperature[:, None])"},
        "a draft that is sure to be accepted",
        reports=["https://github.com/sgl-project/sglang/pull/37134"],
    ),
    Fault(
        "greedy_bonus_token", "distribution", *TORCH_REJECTION,
        {"use_residual[:, None], last)":
         "use_residual[:, None], (last / last.amax(-1, True)) ** 99)"},
        "token 3 (of 3 drafts",
    ),
    Fault(
        "residual_missing", "distribution", *TORCH_REJECTION,
        {"(last - q).clamp(min=0)": "last"},
        "a token with p > q",
    ),
    Fault(
        "residual_of_wrong_weights", "distribution", *TORCH_REJECTION,
        {"(last - q).clamp(min=0)": "last * (last > q)"},
        "token 0 (of 3 drafts",
    ),
    Fault(
        "accepts_a_little_too_often", "distribution", *TORCH_REJECTION,
        {"* q_x < p_x": "* q_x < p_x * 1.04"},
        "draft 0 (of",
    ),
    Fault(
        "one_number_for_all_positions", "distribution", *TORCH_REJECTION,
        {"noise.ACCEPT, K)": "noise.ACCEPT, 1)"},
        "draft 1 (of",
    ),
    Fault(
        "noise_shared_with_the_drafter", "distribution", *TORCH_REJECTION,
        {"noise.ACCEPT, K)": "noise.DRAFT, K)"},
        "draft 0 (of 2 drafts",
    ),
    Fault(
        "seed_of_the_batch", "distribution", *MARKOV,
        {"noise.uniform(seeds,": "noise.uniform(seeds.sum() + torch.arange(len(seeds)),"},
        "Equal seeds do not repeat",
    ),
    Fault(
        "neighbouring_seeds_collide", "distribution", *MARKOV,
        {"noise.uniform(seeds,": "noise.uniform(seeds // 3,"},
        "two neighbours",
    ),
    Fault(
        "position_added_to_the_seed", "distribution", *TORCH_REJECTION,
        {"noise.uniform(seeds, noise.ACCEPT, K)":
         "torch.cat([noise.uniform(seeds + k, noise.ACCEPT, 1) for k in range(K)], 1)"},
        "after a seed that accepted draft 1",
    ),
    Fault(
        "temperature_ignored_for_one_hot_drafts", "distribution", *TORCH_REJECTION,
        before("    is_draft = ", "if draft_probs is None:",
                                  "    temperature = temperature.sign()"),
        "at temperature 0.6)",
    ),
    Fault(
        "model_drafts_greedily", "distribution", *STEP,
        {"seeds, follow, **extra)":
         "seeds, follow, **extra)\n"
         "    best = model.heads.draw(hidden, base, anchors, 0 * temperature, seeds).tokens\n"
         "    drafts = model.heads.draw(hidden, base, anchors, temperature, seeds, best)"},
        "of its row",
    ),
    Fault(
        "drawn_before_the_correction", "distribution", *MARKOV,
        {"noise.pick(q,": "noise.pick(distribution(base_logits[:, k], temperature),"},
        "token 0 at temperature 1",
    ),
]
# fmt: on

"""What the adapters for vLLM and for its Ascend plugin share."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from harness.backends.conventions import tempered
from harness.backends.stand_ins import StandIns

_V2 = "vllm.v1.worker.gpu"

WITHOUT_VLLM = StandIns(
    own=("vllm",),
    bare=(
        *("vllm.model_executor", "vllm.models.kimi_k3", "vllm.models.kimi_k3.nvidia.ops"),
        *("vllm.v1.watermarking", "vllm.v1.watermarking.prfs"),
    ),
    # What the kernels' files import for their other contents, which are never used here.
    absent=(
        *("transformers", "vllm.compilation", "vllm.config", "vllm.forward_context"),
        *(f"vllm.model_executor.{name}" for name in ("custom_op", "layers.attention_layer_base")),
        "vllm.transformers_utils.deepseek_v4_utils",
        *(f"vllm.v1.attention.{name}" for name in ("backend", "backends.utils", "ops.flashmla")),
        *(f"vllm.v1.attention.backends.mla.{name}" for name in ("compressor_utils", "indexer")),
        "vllm.v1.attention.ops.common",
        *(f"vllm.v1.{name}" for name in ("kv_cache_interface", "outputs")),
        *(f"vllm.v1.sample.{name}" for name in ("logits_processor", "metadata", "sampler")),
        *(f"vllm.v1.sample.ops.{name}" for name in ("bad_words", "penalties", "topk_topp_sampler")),
        *(f"vllm.v1.spec_decode.{name}" for name in ("metadata", "utils")),
        *(f"vllm.v1.worker.{name}" for name in ("utils", "workspace")),
        *(f"{_V2}.{name}" for name in ("attn_utils", "block_table", "dp_utils", "input_batch")),
        f"{_V2}.model_states",
        *(f"{_V2}.spec_decode.{name}" for name in ("speculator", "utils", "eagle")),
        *(f"{_V2}.spec_decode.dflash.{name}" for name in ("cudagraph", "utils")),
    ),
    values={"NULL_BLOCK_ID": 0, "PAD_SLOT_ID": -1},
    environment={
        "CUDA_VISIBLE_DEVICES": "",  # or it would disable Triton
        "VLLM_PLUGINS": "",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",
    },
)


def verify_packed(
    verify: Callable[..., Tensor], draft_tokens: Tensor, num_draft: Tensor,
    draft_probs: Tensor | None, target_logits: Tensor, temperature: Tensor, seeds: Tensor,
    tokens: Tensor, count: Tensor,
) -> None:  # fmt: skip
    """Call a `rejection_sample` of the first model runner's, with requests packed as it does."""
    (R, K), device = draft_tokens.shape, seeds.device
    if R == 0:
        return
    generators = {r: torch.Generator(device).manual_seed(s) for r, s in enumerate(seeds.tolist())}
    logits, greedy = tempered(target_logits, temperature), temperature == 0
    # The engine draws the bonus token beforehand, with its ordinary sampler.
    last = logits[torch.arange(R, device=device), num_draft]
    noise = torch.stack(
        [row.exponential_(generator=generators[r]) for r, row in enumerate(last.clone())]
    )
    bonus = torch.where(greedy, last.argmax(-1), (last.softmax(-1) / noise).argmax(-1))
    settings = SimpleNamespace(
        temperature=temperature, generators=generators,
        all_greedy=bool(greedy.all()), all_random=not greedy.any(),
    )  # fmt: skip
    packed = torch.arange(K, device=device) < num_draft[:, None]
    result = verify(
        draft_tokens[packed], num_draft.tolist(), K, num_draft.cumsum(0).int(),
        None if draft_probs is None else draft_probs[packed], logits[:, :K][packed],
        bonus[:, None], settings,
    )  # fmt: skip
    tokens.copy_(result)
    count.copy_((result >= 0).sum(1))

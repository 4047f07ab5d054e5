"""The import stubs that vLLM shares with its Ascend plugin."""

from harness.backends.import_stubs import ImportStubs

_V2 = "vllm.v1.worker.gpu"

VLLM_STUBS = ImportStubs(
    vendors=("vllm",),
    skip_init=(
        *("vllm.model_executor", "vllm.models.*", "vllm.models.kimi_k3.nvidia.ops"),
        *("vllm.model_executor.kernels.mhc", "vllm.model_executor.layers.fused_moe"),
        *("vllm.v1.watermarking", "vllm.v1.watermarking.prfs"),
    ),
    # The kernels' files import these for code that is never run here.
    stubbed=(
        *("transformers", "vllm.compilation", "vllm.config", "vllm.forward_context"),
        *("vllm.distributed", "vllm.sampling_params"),
        *(f"vllm.model_executor.{name}" for name in ("custom_op", "layers.attention_layer_base")),
        "vllm.transformers_utils.deepseek_v4_utils",
        *(f"vllm.v1.attention.{name}" for name in ("backend", "backends.utils", "ops.flashmla")),
        *(f"vllm.v1.attention.backends.mla.{name}" for name in ("compressor_utils", "indexer")),
        "vllm.v1.attention.ops.common",
        "vllm.v1.outputs",
        *(f"vllm.v1.sample.{name}" for name in ("logits_processor", "metadata", "sampler")),
        *(f"vllm.v1.sample.ops.{name}" for name in ("bad_words", "penalties", "topk_topp_sampler")),
        *(f"vllm.v1.spec_decode.{name}" for name in ("metadata", "utils")),
        *(f"vllm.v1.worker.{name}" for name in ("utils", "workspace")),
        *(f"{_V2}.{name}" for name in ("attn_utils", "block_table", "dp_utils", "input_batch")),
        f"{_V2}.model_states",
        *(f"{_V2}.spec_decode.{name}" for name in ("speculator", "utils", "eagle")),
        *(f"{_V2}.spec_decode.dflash.{name}" for name in ("cudagraph", "utils")),
    ),
    attributes={
        "NULL_BLOCK_ID": 0,
        "PAD_SLOT_ID": -1,
        "get_kv_cache_dtype_handler": lambda _: None,
        "is_local_first_rank": lambda: False,  # which decides whether to log
    },
    environment={
        "CUDA_VISIBLE_DEVICES": "",  # or vLLM would disable Triton
        "HIP_VISIBLE_DEVICES": "",
        "VLLM_PLUGINS": "",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",
    },
)

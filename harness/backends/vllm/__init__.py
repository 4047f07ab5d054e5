"""vLLM's Triton kernels, called as its engine calls them: AMD's or NVIDIA's."""

from harness import Backend
from harness.backends.vllm import attention, kda

backend = Backend("vllm", platforms={"cuda", "rocm"}, known_failures="known.toml")
backend.implements("kda_recurrent", null_slot=0)(kda.kda_recurrent)
backend.implements("kda_prefill", null_slot=0, capturable=False, clobbers={"v"})(kda.kda_prefill)
backend.implements("causal_conv", null_slot=0)(kda.causal_conv)
backend.implements("causal_conv_prefill", null_slot=0, capturable=False)(kda.causal_conv_prefill)
backend.implements("gated_norm", clobbers={"x"})(kda.gated_norm)
backend.implements("mla_decode")(attention.mla_decode)
backend.implements("merge_attention")(attention.merge_attention)
backend.implements("draft_window_indices")(attention.draft_window_indices)

"""The `triton` backend: our own kernels.

They read token-major activations in place, whatever their token and head strides, and copy only
those whose features are not adjacent. Everything else is addressed through its own strides.
"""

from harness import Backend
from harness.backends.layer import layer_on
from harness.backends.triton import conv, norm, prefill, recurrent

DIRECT = {"fused", "row-gaps", "head-gaps", "broadcast", "broadcast-heads", "misaligned"}

backend = Backend("triton")
backend.implements("kda_recurrent", direct=DIRECT)(recurrent.kda_recurrent)
backend.implements("kda_prefill", direct=DIRECT)(prefill.kda_prefill)
backend.implements("causal_conv", direct=DIRECT)(conv.causal_conv)
backend.implements("causal_conv_prefill", direct=DIRECT)(conv.causal_conv_prefill)
backend.implements("gated_norm", direct=DIRECT)(norm.gated_norm)
backend.implements("kda_layer")(layer_on(backend))

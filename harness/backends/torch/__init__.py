"""The `torch` backend: batched, for any torch device."""

from harness import Backend
from harness.backends.layer import layer_on
from harness.backends.torch import conv, kda, norm

backend = Backend("torch")
backend.implements("kda_recurrent")(kda.kda_recurrent)
backend.implements("kda_prefill", capturable=False)(kda.kda_prefill)
backend.implements("causal_conv")(conv.causal_conv)
backend.implements("causal_conv_prefill")(conv.causal_conv_prefill)
backend.implements("gated_norm")(norm.gated_norm)
backend.implements("kda_layer", capturable=False)(layer_on(backend))

"""One contract per operation."""

from typing import Any

from harness.op import Op
from harness.ops import conv, kda, kda_layer, norm

OPS: dict[str, Op[Any]] = {
    op.name: op
    for op in (kda.RECURRENT, kda.PREFILL, conv.DECODE, conv.PREFILL, norm.NORM, kda_layer.LAYER)
}

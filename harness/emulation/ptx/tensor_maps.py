"""The descriptor of a tensor for the tensor memory accelerator, laid out as core/tensor_maps.h has
it. The fields have the names and the values that `tensormap.replace` gives them."""

from collections.abc import Sequence

import numpy as np

_FIELDS = [
    *[("global_address", "u8"), ("global_stride", "4u8"), ("global_dim", "5u4")],
    *[("box_dim", "5u2"), ("element_stride", "5u1"), ("rank", "u1"), ("elemtype", "u1")],
    *[("interleave_layout", "u1"), ("swizzle_mode", "u1"), ("fill_mode", "u1")],
]
TENSOR_MAP = np.dtype([*_FIELDS, ("unused", "48u1")])


def tensor_map(
    address: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], **others: int
) -> bytes:
    """The axes are in torch's order, and the strides are in bytes."""
    found, rank = np.zeros((), TENSOR_MAP), len(shape)
    for name, value in {"global_address": address, "element_stride": 1, **others}.items():
        found[name] = value
    found["rank"], found["global_stride"][: rank - 1] = (
        rank - 1,
        strides[-2::-1] if rank > 1 else [],
    )
    found["global_dim"][:rank], found["box_dim"][:rank] = shape[::-1], box[::-1]
    return found.tobytes()

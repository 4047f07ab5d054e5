"""The reference's KDA layer, on a backend's own kernels."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from harness import Backend
from reference.kda_layer import kda_layer


def layer_on(backend: Backend) -> Callable[..., None]:
    kernels = {op: found.build() for op, found in backend.implementations.items()}
    return partial(kda_layer, kernels=SimpleNamespace(**kernels))

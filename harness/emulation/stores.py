"""Raw loads and stores, and a way to run a launch's programs as if all at once."""

import numpy as np
from triton._C.libtriton import interpreter as native

from harness.emulation.numerics import Array, as_bits


def load(addresses: Array, lanes: Array, fill: Array) -> Array:
    bits = as_bits(fill)
    return native.load(addresses, lanes, bits, bits.dtype).view(fill.dtype)


def store(addresses: Array, lanes: Array, values: Array) -> None:
    native.store(addresses, as_bits(values), lanes)


class HiddenStores:
    """Keeps each program's stores from the others until the launch ends, as a chip is free to.

    That shows a lost update, which no order of whole programs does.
    """

    def __init__(self) -> None:
        self._running: list[tuple[Array, Array, Array, Array]] = []
        self._hidden: list[tuple[Array, Array, Array]] = []

    def before_store(self, addresses: Array, lanes: Array, values: Array) -> None:
        old = load(addresses, lanes, np.zeros_like(values))
        self._running.append((addresses, lanes, old, values))

    def release(self) -> None:
        """An atomic makes its program's earlier stores visible."""
        self._running.clear()

    def end_program(self) -> None:
        for addresses, lanes, old, _ in reversed(self._running):
            store(addresses, lanes, old)
        self._hidden += [(addresses, lanes, new) for addresses, lanes, _, new in self._running]
        self._running.clear()

    def end_launch(self) -> None:
        for addresses, lanes, values in self._hidden:
            store(addresses, lanes, values)

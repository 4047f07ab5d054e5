"""With several devices, give each worker its own."""

from itertools import count
from typing import Any

import torch

from harness.platforms.platform import Platform


class Seats:
    """In the main process. A worker that replaces another takes its seat, and so its device."""

    def __init__(self) -> None:
        self.taken: dict[str, int] = {}

    def pytest_configure_node(self, node: Any) -> None:
        seat = next(k for k in count() if k not in self.taken.values())
        node.workerinput["seat"] = self.taken[node.gateway.id] = seat

    def pytest_testnodedown(self, node: Any) -> None:
        self.taken.pop(node.gateway.id, None)


def take_seat(platform: Platform, seat: int) -> None:
    """The other devices stay visible, for the checks that run on several ranks."""
    if not platform.on_host:
        runtime = torch.get_device_module(platform.device)
        runtime.set_device(seat % runtime.device_count())

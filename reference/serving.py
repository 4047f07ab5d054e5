"""Continuous batching: a request that ends gives its slot to the next one that is waiting."""

from collections import deque
from collections.abc import Callable, Sequence

from reference.worker import Request, Worker


def generate(
    worker: Worker, requests: Sequence[Request], replay: Callable[[], None] | None = None
) -> list[list[int]]:
    """Each request's new tokens. `replay` stands in for the steps that have no prompts."""
    waiting, free = deque(enumerate(requests)), list(range(len(worker.tokens)))
    running: dict[int, int] = {}  # from a slot to the number of its request
    outputs: list[list[int]] = [[] for _ in requests]
    while waiting or running:
        while waiting and free:
            slot, (number, request) = free.pop(), waiting.popleft()
            running[slot] = number
            worker.admit(slot, request)
        (replay if replay and not worker.has_prompts else worker.step)()
        committed = (worker.seen + worker.pending).tolist()
        for slot, number in list(running.items()):
            start = len(requests[number].prompt)
            stop = start + requests[number].new_tokens
            if committed[slot] >= stop:
                outputs[number] = worker.tokens[slot, start:stop].tolist()
                worker.release(slot)
                free.append(slot)
                del running[slot]
    return outputs

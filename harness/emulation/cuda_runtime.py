"""The parts of `torch.cuda` that a whole engine uses: streams, events, memory and graphs.

Work runs at once and in order, so streams and events have nothing to do. This is for a process
that runs nothing but the engine, and is never undone.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch

from harness.emulation.graphs import recorder

MEMORY = 2**34  # bytes, all of them free


class ImmediateStream(AbstractContextManager["ImmediateStream"]):
    device = torch.device("cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cuda_stream = id(self)  # SGLang tells streams apart by this handle.

    def __exit__(self, *exception: object) -> None:
        pass

    def wait_stream(self, other: object = None) -> None:
        pass

    wait_event = record = wait = wait_stream

    def record_event(self, event: object = None) -> Self:
        return self

    def elapsed_time(self, other: object) -> float:
        return math.nan

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        recorder.synchronize()


class RecordedGraph:
    """In place of `torch.cuda.CUDAGraph`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.recorder = recorder.GraphRecorder()

    def replay(self) -> None:
        self.recorder.replay()


@contextmanager
def _capture(cuda_graph: RecordedGraph, *args: Any, **kwargs: Any) -> Iterator[None]:
    with cuda_graph.recorder.recording([]):
        yield


def install(package: str) -> None:
    """Only the code of `package` is told that its tensors are on a GPU."""

    def is_engines_call(tensor: torch.Tensor) -> bool:
        return sys._getframe(1).f_globals.get("__name__", "").startswith(f"{package}.")

    def returning(value: object) -> Any:
        return lambda *args, **kwargs: value

    stream = ImmediateStream()
    shared = {
        "synchronize": recorder.synchronize,
        "current_stream": returning(stream),
        **dict.fromkeys(["set_stream", "empty_cache", "reset_peak_memory_stats"], returning(None)),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated"], returning(0)),
        **dict.fromkeys(["memory_reserved", "max_memory_reserved"], returning(0)),
        "memory_stats": returning({}),
    }
    vars(torch).update(Event=ImmediateStream)
    vars(torch.accelerator).update(
        shared, get_memory_info=returning((MEMORY, MEMORY)), empty_host_cache=returning(None)
    )
    vars(torch.cuda).update(
        shared,
        Stream=ImmediateStream,
        Event=ImmediateStream,
        stream=returning(nullcontext()),
        mem_get_info=returning((MEMORY, MEMORY)),
        CUDAGraph=RecordedGraph,
        graph=_capture,
        graph_pool_handle=returning((0, 0)),
    )
    tensor: Any = torch.Tensor
    tensor.is_cuda = property(is_engines_call)
    tensor.record_stream = returning(None)
    tensor.pin_memory = lambda self: self.clone()

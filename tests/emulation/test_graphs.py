"""The graph recorder freezes and refuses what a real graph does, and nothing else."""

import ctypes
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import flex_attention
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.core.errors import CannotEmulate
from harness.core.findings import Failure
from harness.emulation.graphs.recorder import GraphRecorder, HostSync


@triton.jit
def add_kernel(x, out, amount):
    i = tl.program_id(0)
    tl.store(out + i, tl.load(x + i) + amount)


@triton.jit
def through_table_kernel(x, table):
    i = tl.program_id(0)
    tl.store(tl.load(table).to(x.dtype) + i, tl.load(x + i))


@triton.jit
def descriptor_kernel(x, out):
    tl.store(out + tl.arange(0, 4), x.load([0]))


class Captured:
    """`function(x, out)`, warmed up and captured with x = 1, 2, 3, 4."""

    def __init__(self, function):
        self.x, self.out = torch.tensor([1.0, 2, 3, 4]), torch.zeros(4)
        self.recorder = GraphRecorder()
        for stage in (self.recorder.warm_up, self.recorder.capture):
            self.out.zero_()
            stage(lambda: function(self.x, self.out), [self.x, self.out])

    def replay(self, *values):
        self.x.copy_(torch.tensor(values))
        self.recorder.replay()
        return self.out.tolist()


ADD = {
    "torch": lambda x, out, amount: out.copy_(x + amount),
    "triton": lambda x, out, amount: add_kernel[(len(x),)](x, out, amount),
}


@pytest.fixture(params=ADD)
def add(request):
    return ADD[request.param]


def test_a_replay_sees_what_is_written_in_place(add):
    graph = Captured(lambda x, out: add(x * 2, out, 1))
    assert graph.replay(5, 6, 7, 8) == [11, 13, 15, 17]
    assert graph.replay(0, 0, 0, 1) == [1, 1, 1, 3]


def test_a_capture_does_no_work(add):
    counter, made = torch.zeros(4), []

    def function(x, out):
        add(x, out, 1)
        add(counter, counter, 1)
        made.append(x + 0)

    graph = Captured(function)
    assert graph.out.tolist() == [0] * 4
    assert counter.tolist() == [1] * 4  # from the warm-up
    assert made[-1].isnan().all()
    graph.replay(5, 6, 7, 8)
    assert counter.tolist() == [2] * 4
    assert made[-1].tolist() == [5, 6, 7, 8]


def test_numbers_grids_and_branches_are_frozen(add):
    settings = {"amount": 1, "rows": 2, "twice": False}

    def function(x, out):
        x = x * 2 if settings["twice"] else x
        add(x[: settings["rows"]], out[: settings["rows"]], settings["amount"])

    graph = Captured(function)
    settings.update(amount=100, rows=4, twice=True)
    assert graph.replay(5, 6, 7, 8) == [6, 7, 0, 0]


def test_a_replay_reads_the_captured_tensor_and_not_its_replacement(add):
    old = torch.ones(4)
    held = {"positions": old}
    graph = Captured(lambda x, out: add(held["positions"], out, 0))
    held["positions"] = torch.full((4,), 9.0)
    assert graph.replay(0, 0, 0, 0) == [1] * 4
    old.fill_(3)
    assert graph.replay(0, 0, 0, 0) == [3] * 4


def test_work_on_the_host_is_not_replayed_and_its_numbers_go_by_value():
    held = {}

    def function(x, out):
        if not held:
            held["calls"] = torch.zeros(())
        held["calls"] += 1
        out.copy_(x * held["calls"])

    graph = Captured(function)
    assert graph.replay(1, 1, 1, 1) == [2] * 4
    assert held["calls"] == 2
    held["calls"] += 5
    assert graph.replay(1, 1, 1, 1) == [2] * 4


def test_a_pointer_table_keeps_its_old_target():
    old, new = torch.zeros(4), torch.zeros(4)
    table = torch.tensor([old.data_ptr()])
    graph = Captured(lambda x, out: through_table_kernel[(4,)](x, table))
    graph.replay(5, 6, 7, 8)
    assert (old.tolist(), new.tolist()) == ([5, 6, 7, 8], [0] * 4)
    table[0] = new.data_ptr()
    graph.replay(9, 9, 9, 9)
    assert (old.tolist(), new.tolist()) == ([5, 6, 7, 8], [9] * 4)


def test_a_descriptor_is_kept_by_address():
    graph = Captured(
        lambda x, out: descriptor_kernel[(1,)](TensorDescriptor(x, [4], [1], [4]), out)
    )
    assert graph.replay(5, 6, 7, 8) == [5, 6, 7, 8]


def test_scratch_keeps_what_the_last_replay_left():
    def function(x, out):
        scratch = x.new_empty(4)
        out.copy_(scratch)
        scratch.copy_(x)

    graph = Captured(function)
    assert np.isnan(graph.replay(5, 6, 7, 8)).all()
    assert graph.replay(0, 0, 0, 0) == [5, 6, 7, 8]


def test_random_numbers_are_drawn_anew():
    graph = Captured(lambda x, out: out.copy_(torch.rand_like(x)))
    assert graph.replay(0, 0, 0, 0) != graph.replay(0, 0, 0, 0)


@pytest.mark.parametrize("how", ["dropped", "grown"])
def test_a_buffer_that_is_freed_after_the_capture_is_reported_with_the_line_that_uses_it(add, how):
    held = [torch.ones(4)]
    graph = Captured(lambda x, out: add(held[0], out, 0))
    graph.replay(0, 0, 0, 0)
    held.pop() if how == "dropped" else held[0].resize_(1 << 20)
    with pytest.raises(Failure, match=r"shape \[4\] that has been freed(.|\n)*test_graphs.py"):
        graph.replay(0, 0, 0, 0)


def test_a_copy_that_does_not_block_reads_its_host_buffer_again():
    held = []

    def function(x, out):
        held[:] = held or [torch.ones(4)]
        out.copy_(held[0].to(x.device, non_blocking=True))

    graph = Captured(function)
    held[0].fill_(7)
    assert graph.replay(0, 0, 0, 0) == [7] * 4


def assign(target, index, value):
    target[index] = value


REFUSED = {
    "item": lambda x, out: x.max().item(),
    "if": lambda x, out: 1 if x.any() else 0,
    "int": lambda x, out: int((x * 2)[0]),
    "slice bound": lambda x, out: x[: x.long()[0]],
    "scalar index": lambda x, out: x[x.long()[0]],
    "equal": lambda x, out: torch.equal(x, out),
    "tolist": lambda x, out: x.tolist(),
    "cpu": lambda x, out: x.cpu(),
    "to cpu": lambda x, out: x.to("cpu"),
    "numpy": lambda x, out: x.numpy(),
    "asarray": lambda x, out: np.asarray(x),
    "print": lambda x, out: f"{x}",
    "nonzero": lambda x, out: x.nonzero(),
    "where": lambda x, out: torch.where(x > 1),
    "unique": lambda x, out: x.unique(),
    "mask read": lambda x, out: x[x > 1],
    "mask write": lambda x, out: assign(out, x > 0, x),
    "number at indices": lambda x, out: assign(out, x.long() - 1, 0),
    "list index": lambda x, out: x[[0, 2]],
    "host index": lambda x, out: x[torch.arange(2)],
    "repeat_interleave": lambda x, out: x.repeat_interleave(x.long()),
    "one_hot": lambda x, out: F.one_hot(x.long()),
    "tensor": lambda x, out: torch.tensor([1, 2], device=x.device),
    "new_tensor": lambda x, out: x.new_tensor([1, 2]),
    "upload": lambda x, out: torch.ones(4).to(x.device),
    "copy up": lambda x, out: out.copy_(torch.ones(4)),
    "copy down": lambda x, out: torch.empty(4).copy_(x),
    "own buffer": lambda x, out: torch.zeros(1, device=x.device).item(),
    "inverse": lambda x, out: torch.linalg.inv(x.view(2, 2)),
    "synchronize": lambda x, out: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_waiting_for_the_device_is_refused(name):
    with pytest.raises(HostSync, match="which a graph cannot capture"):
        Captured(REFUSED[name])


MADE_BEFORE = torch.tensor([3, 2, 1, 0])
ALLOWED = {
    "sized repeat": lambda x, out: x.repeat_interleave(torch.ones_like(x).long(), output_size=4),
    "constant repeat": lambda x, out: x.repeat_interleave(2)[::2],
    "sized one_hot": lambda x, out: F.one_hot(x.long(), 9).argmax(1),
    "host item": lambda x, out: x * torch.ones(3).max().item(),
    "host list": lambda x, out: x * torch.tensor([1, 2]).tolist()[0],
    "host mask": lambda x, out: x * len(torch.arange(2)[torch.arange(2) > 0]),
    "masked fill": lambda x, out: (assign(out, x > 0, 0), x)[1],
    "number assigned": lambda x, out: (assign(out, slice(1), 7), x)[1],
    "device index": lambda x, out: x[torch.arange(4, device=x.device)],
    "index from an earlier test": lambda x, out: x[MADE_BEFORE].flip(0),
    "own device": lambda x, out: x.to(x.device).to(out).to(torch.float64),
    "as_tensor": lambda x, out: torch.as_tensor(x, device=x.device),
    "several results": lambda x, out: x.sort().values,
    "out=": lambda x, out: torch.add(x, 0, out=x.new_empty(4)),
    "view in place": lambda x, out: x.clone().unsqueeze_(0)[0],
}


@pytest.mark.parametrize("name", ALLOWED)
def test_calls_that_do_not_sync_are_captured(name):
    graph = Captured(lambda x, out: out.copy_(ALLOWED[name](x, out)))
    assert graph.replay(5, 6, 7, 8) == [5, 6, 7, 8]


def test_a_sync_error_that_is_caught_still_fails_the_capture():
    def function(x, out):
        with suppress(RuntimeError):
            x.tolist()

    with pytest.raises(HostSync):
        Captured(function)


def test_code_can_ask_whether_it_is_being_captured():
    answers = []
    Captured(lambda x, out: answers.append(torch.cuda.is_current_stream_capturing()))
    assert answers == [False, True]


def accumulate(x: torch.Tensor, out: torch.Tensor) -> None:
    out.add_(x.square())


@torch.library.custom_op("tests::peek", mutates_args=["out"])
def peek(x: torch.Tensor, out: torch.Tensor) -> None:
    out.fill_(x.tolist()[0])


@pytest.mark.parametrize(
    "wrap",
    [
        torch.inference_mode(),
        lambda f: torch.compile(f, backend="aot_eager"),
        lambda f: torch.library.custom_op("tests::accumulate", f, mutates_args=["out"]),
    ],
    ids=["inference mode", "compiled", "custom operator"],
)
def test_wrapped_work_is_replayed_once(wrap):
    assert Captured(wrap(accumulate)).replay(1, 2, 3, 0) == [1, 4, 9, 0]


def test_a_sync_inside_a_custom_operator_is_seen():
    with pytest.raises(HostSync, match="tolist"):
        Captured(peek)


def native_copy(x, out):
    scratch = torch.empty_like(x)
    ctypes.memmove(scratch.data_ptr(), x.data_ptr(), x.nbytes)
    out.copy_(scratch)


def dlpack_copy(x, out):
    np.from_dlpack(out)[:] = np.from_dlpack(x)


@pytest.mark.parametrize("function", [native_copy, dlpack_copy])
def test_work_that_cannot_be_recorded_gets_no_verdict(function):
    with pytest.raises(CannotEmulate, match="neither torch's nor an emulated kernel's"):
        Captured(function)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_an_operator_whose_parts_are_hidden_gets_no_verdict():
    with pytest.raises(CannotEmulate, match="torch's flex_attention in a graph"):
        Captured(lambda x, out: flex_attention(*[x.view(1, 1, 1, 4)] * 3))


def test_work_inside_vmap_is_replayed():
    graph = Captured(lambda x, out: out.copy_(torch.vmap(lambda each: 2 * each)(x)))
    assert graph.replay(4, 3, 2, 1) == [8, 6, 4, 2]

"""A CUDA file's own launch code runs on the stand-in for the runtime."""

import re
from pathlib import Path

import pytest
import torch

from harness import emulation, load_cuda
from harness.core.errors import BadInput, CannotEmulate
from harness.core.findings import Failure
from harness.emulation.cuda_host.tensors import RECENT
from harness.emulation.graphs.recorder import GraphRecorder
from harness.emulation.memory.checker import Checker, Order

pytest.importorskip("tvm_ffi", reason="needs `make vendors`")
pytestmark = pytest.mark.vendor
FILE = Path(__file__).with_name("host_code.cu")


@pytest.fixture(scope="module")
def module():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulation, "_chip", ("cuda", "sm_90"))
        yield load_cuda(FILE)


def zeros(count):
    return torch.zeros(count, dtype=torch.int32)


def test_a_kernel_runs_and_the_host_reads_its_result(module):
    with (checker := Checker({"x": (x := zeros(80))}, ["x"])).watching():
        module.add(x, 3, 2, 40, 64 * 1024, True)
        assert module.first(x) == 3
        module.clear(x, 8)
    assert x.tolist() == [0, 0] + [3] * 78
    assert (checker.launches, checker.interpreters) == (["add_kernel"], {"ptx"})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("add", 1, 1, 9, 0, False), "A kernel loads outside `x`: offset 8 is past its end"),
        (("add", 1, 0, 8, 0, False), "its grid is (0, 1, 1)"),
        (("add", 1, 1, 1025, 0, False), "may have 1024 threads"),
        (("add", 1, 1, 8, 64 * 1024, False), "65536 bytes of dynamic shared memory"),
        (("clear", 33), "outside `x`"),
    ],
)
def test_what_a_chip_would_refuse_or_get_wrong_fails(module, call, message):
    checker = Checker({"x": (x := zeros(8))}, ["x"])
    with pytest.raises(Failure, match=re.escape(message)), checker.watching():
        getattr(module, call[0])(x, *call[1:])
    assert not x.any()


@pytest.mark.parametrize(
    ("function", "name"),
    [("lacking_instruction", "%clock"), ("lacking_function", "cudaDeviceReset")],
)
def test_what_is_lacking_is_named_and_is_no_verdict(module, function, name):
    with pytest.raises(CannotEmulate, match=name), Checker({}).watching():
        getattr(module, function)(zeros(1))


def test_a_graph_freezes_a_launch_and_refuses_a_download(module):
    x, graph = zeros(8), GraphRecorder()
    with Checker({}).watching():
        with graph.recording([x]):
            module.add(x, 2, 1, 8, 0, False)
        assert not x.any()
        graph.replay()
        graph.replay()
    assert x.tolist() == [4] * 8
    with pytest.raises(Exception, match="captur"), Checker({}).watching(), graph.recording([x]):
        module.first(x)


@pytest.mark.parametrize("function", ["with_malloc", "with_tensor"])
def test_scratch_starts_as_garbage_has_bounds_and_outlives_a_capture(module, function):
    call, x, graph = getattr(module, function), zeros(2), GraphRecorder()
    with Checker({}).watching():
        call(x, 2, True)
        assert (x.tolist(), RECENT.allocated) == ([4, 5], {})
        with graph.recording([x.zero_()]):
            call(x, 2, True)
        graph.replay()
    assert x[1] == 5
    with pytest.raises(Failure, match="offset 8 is past its end"), Checker({}).watching():
        call(x, 3, True)
    RECENT.allocated.clear()


def test_a_graph_refuses_cudamalloc(module):
    x, graph = zeros(2), GraphRecorder()
    with pytest.raises(Exception, match="cudaMalloc"), Checker({}).watching(), graph.recording([x]):
        module.with_malloc(x, 2, False)


def test_occupancy_follows_a_kernels_bounds_and_shared_memory(module):
    assert (module.best_block(), module.blocks_at_once()) == (96, 228 // 41)


TWIN = """#include <tvm/ffi/function.h>
#include "amount.h"
static __global__ void kernel(int *x) {{ *x += AMOUNT * {factor}; }}
static void run(int64_t address) {{ kernel<<<1, 1>>>((int *)address); }}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(times_{factor}, run);"""


@pytest.mark.soak
def test_files_and_static_kernels_may_share_a_name(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "include/amount.h": "#define AMOUNT 7",
        "a b/ké.cu": TWIN.format(factor=1),
        "c/ké.cu": TWIN.format(factor=10),
    }.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    both, x = load_cuda("a b/ké.cu", "c/ké.cu", flags=["-Iinclude"]), zeros(1)
    with Checker({"x": x}, ["x"]).watching():
        both.times_1(x.data_ptr())
        both.times_10(x.data_ptr())
    assert x.item() == 77
    with pytest.raises(Failure, match=r"ké\.cu:3 in kernel"), Checker({"x": x}).watching():
        both.times_1(x.data_ptr())


def test_a_race_of_a_load_with_a_later_store_shows_only_in_the_second_order(module):
    def run(order):
        count, seen = zeros(1), zeros(64)
        with (checker := Checker({}, orders={0: order})).watching():
            module.count(count, seen)
        return seen.unique().tolist(), checker.conflicts[0].symptom

    assert run(Order.FORWARD) == ([0], "warp-race")
    assert run(Order.TOGETHER) == ([0, 1], "warp-race")


def test_a_file_that_cannot_be_built_is_bad_input(module, tmp_path):
    (tmp_path / "wrong.cu").write_text('#include "absent.h"')
    for name, cause in [("wrong.cu", "absent.h"), ("absent.cu", "no such file")]:
        with pytest.raises(BadInput, match=cause):
            load_cuda(tmp_path / name)

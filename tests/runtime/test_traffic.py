"""Copies and fresh allocations are seen, however a backend wraps its code."""

import pytest
import torch

from harness.runtime.new_memory import new_memory
from harness.runtime.traffic import Traffic


def staged(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x.contiguous() + torch.empty_like(out))


WRAPPED = {
    "plain": staged,
    "inference mode": torch.inference_mode()(staged),
    "custom operator": torch.library.custom_op("tests::staged", staged, mutates_args=["out"]),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_copy_is_counted_and_an_allocation_poisoned(wrapper):
    (q, k), out = torch.zeros(5, 8).split(4, dim=1), torch.zeros(5, 4)
    with new_memory("nan", emulated=False), Traffic({"q": q, "k": k}).watching() as traffic:
        WRAPPED[wrapper](k, out)
    assert traffic.metrics() == {"torch_operators": 3, "bytes_copied": 160, "bytes_allocated": 240}
    assert traffic.copied == {"k": "clone"}
    assert out.isnan().all()


@pytest.mark.parametrize("poison", ["nan", "inf", "huge", None])
@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float16, torch.bool, torch.int8, torch.int64, torch.uint32]
)
def test_scratch_of_any_type_is_filled(dtype, poison):
    with new_memory(poison, emulated=True):
        scratch = torch.empty(4, dtype=dtype)
    assert (scratch.double() != 0).all()


def test_a_sparse_tensor_and_a_type_that_torch_cannot_fill_can_be_allocated():
    with new_memory("nan", emulated=False):
        sparse = torch.empty_like(torch.eye(3).to_sparse())
        packed = torch.empty(2, dtype=torch.uint4)
    assert sparse.is_sparse
    assert packed.view(torch.uint8).tolist() == [127, 127]


def test_an_operator_that_takes_functions_runs():
    x = torch.ones(2)
    with new_memory("nan", emulated=False), Traffic({}).watching():
        assert torch.cond(x.sum() > 0, torch.neg, torch.exp, (x,)).tolist() == [-1, -1]


def test_a_compiled_function_runs_compiled():
    graph_runs = []

    def compiler(graph, inputs):
        return lambda *args: graph_runs.append(1) or graph(*args)

    compiled = torch.compile(lambda x: x.sin() + 1, backend=compiler, fullgraph=True)
    for _ in range(2):
        with new_memory("nan", emulated=False), Traffic({}).watching():
            assert compiled(torch.zeros(2)).tolist() == [1, 1]
    assert len(graph_runs) == 2

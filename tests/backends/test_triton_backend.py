"""Our kernels make the intended number of launches and loads."""

import pytest
import torch

from harness.core.case import Case
from harness.core.platform import choose
from harness.emulation.memory.checker import Access, Checker
from harness.ops import OPS
from harness.runtime.op_subject import OpSubject
from harness.runtime.rules import wrong_values

pytest.importorskip("triton")


def call(op, case):
    from harness.backends.triton import backend

    subject = OpSubject(OPS[op], backend, choose("rocm", None, emulate=True))
    return subject.run(Case.parse(case, OPS[op]))[0]


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        ("layers=5", 1),
        ("layers=5,own_slots=true,caches:pooled", 1),
        ("layers=3,last_page=4", 3),
        ("layers=3,caches:row-gaps", 3),
    ],
)
def test_context_goes_in_with_one_launch_unless_the_layouts_differ(case, launches):
    assert call("mla_context_insert", case).checker.launches == ["insert_kernel"] * launches


@pytest.mark.parametrize(
    ("op", "case"),
    [
        ("mla_decode", "lens=8+3,width=8,context=600+5,heads=9"),
        ("mla_decode", "lens=8+3,width=8,context=600+5,heads=9,page=64,causal=false"),
        ("sparse_attention", "heads=70,holes=true"),
    ],
)
def test_the_wide_tiles_of_sm_90_are_right(op, case, monkeypatch):
    from harness.backends.triton import launch

    monkeypatch.setitem(launch._TILES, "hip", launch._TILES[90])
    assert not [*wrong_values(call(op, f"{case},poison=nan"))]


@pytest.mark.parametrize(("heads", "tiles"), [(4, 1), (5, 2)])
def test_decode_reads_the_cache_once_for_each_tile_of_16_query_rows(heads, tiles, monkeypatch):
    loaded, access = [], Checker.access

    def counted(self, kind, origin, addresses, *rest):
        if kind is Access.LOAD and origin.name == "cache":
            loaded.append(len(addresses))
        access(self, kind, origin, addresses, *rest)

    monkeypatch.setattr(Checker, "access", counted)
    launches = call("mla_decode", f"lens=4,context=596,heads={heads}").checker.launches
    assert launches == ["split_kernel", "join_kernel"]
    assert sum(loaded) == tiles * 600 * (32 + 16)


@pytest.mark.parametrize(
    "op", ["hyper_weights", "hyper_collapse", "hyper_expand", "hyper_head", "route_experts"]
)
def test_hyper_connections_and_routing_take_one_launch_each(op):
    assert len(call(op, "tokens=5,all:feature-gaps").checker.launches) == 1


ROW = torch.randn(5000, generator=torch.Generator().manual_seed(0))
AWKWARD_ROWS = {
    "ascending": ROW.sort().values,
    "descending": ROW.sort(descending=True).values,
    "masked with the lowest number": ROW.where(ROW > 1, torch.finfo().min),
    "tiny": ROW * 1e-40,
    "one is infinite": ROW.where(ROW[7] != ROW, torch.inf),
}


@pytest.mark.parametrize("row", AWKWARD_ROWS)
def test_top_k_is_exact_in_few_passes_however_the_logits_lie(row):
    from harness.backends.triton.filters import top_k_top_p

    logits, k = AWKWARD_ROWS[row][None], 300
    out, checker = torch.empty_like(logits), Checker({})
    with checker.watching():
        top_k_top_p(logits, torch.tensor([k]), torch.ones(1), out)
    assert torch.equal(out[out > -torch.inf].sort(descending=True).values, logits[0].topk(k).values)
    assert checker.loaded.total() < 4 * logits.nbytes

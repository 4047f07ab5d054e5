"""SGLang's MLA cache write and decode, its merge, and DSpark's window."""

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.backends import conventions
from harness.backends.conventions import as_rows, is_fp8
from harness.backends.packages.sglang import import_from
from harness.backends.vendor import ARCH, EMULATED, ON_AMD, SM, chip
from harness.core.errors import Unsupported
from harness.runtime.usual_kernel import server_runs

_WINDOW = "speculative.dspark.dspark_attn_metadata"
write_rows = import_from("kvcache.mla_buffer", "set_mla_kv_buffer_triton")
paged_layout = import_from("kvcache.paged_rows", "paged_layout")
gather_slots = import_from("attention.kv_indices", "create_flashinfer_kv_indices_triton")
decode_attention = import_from("attention.decode_attention", "decode_attention_fwd")
merge_state = import_from("attention.merge_state", "merge_state_triton")
WindowGather = import_from(_WINDOW, "ComputeDsparkWindowGather")
WindowIndices = import_from(_WINDOW, "BuildDsparkSwaPageIndices")
if ON_AMD:
    attend_sparsely = import_from(
        "attention.dsv4.unified_kv_kernels.paged_decode", "sparse_attn_v4_paged_decode"
    )
if ON_AMD and EMULATED:  # SGLang gets the CU count from AITER, which would ask the driver.
    attend_sparsely.__globals__["_cu_count"] = lambda: chip().multi_processor_count


def contiguous_rows_or_no_gaps(cache: Tensor) -> bool:
    """Only for a cache with gaps between its pages does the kernel assert contiguous rows."""
    return cache.stride(2) == 1 or conventions.pages_without_gaps(cache)


def mla_cache_write(
    latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, scale: Tensor
) -> None:
    if is_fp8(cache):
        raise Unsupported("the kernel takes no fp8 scale: the engine divides beforehand, in torch")
    paged = cache[:, :, None]
    rows = as_rows(cache) if paged_layout(paged) is None else paged
    # On a device, this same call picks that kernel.
    if EMULATED and SM >= 90 and k_rope.numel() and cache.shape[2] * cache.itemsize % 16 == 0:
        server_runs("mla_cache_write", "a CUDA kernel, which `sglang-compiled` binds")
    write_rows(rows, slots, latent[:, None], k_rope[:, None])


def mla_decode(
    q: Tensor, cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor,
    scale: Tensor, out: Tensor, lse: Tensor, *, softmax_scale: float, causal: bool,
    max_query_len: int, fp8: bool = False,
) -> None:  # fmt: skip
    (T, H, L), P = out.shape, cache.shape[1]
    if is_fp8(cache) != fp8:
        raise Unsupported(f"this cache is for `--backend sglang{'' if fp8 else '-fp8'}`")
    if q.shape[2] not in (288, 576):
        raise Unsupported("the kernel finds the rotary part only in entries of 288 or 576 features")
    if SM == 90 or SM // 10 == 10:
        server_runs("mla_decode", "FlashAttention 3" if SM == 90 else "FlashInfer")
    elif ON_AMD and H in (16, 128):
        server_runs("mla_decode", "AITER, with 16 or 128 heads on a rank")
    if T == 0 or len(seq_lens) == 0:
        return
    owner, lengths = conventions.one_request_per_query(T, cu_seqlens, seq_lens, causal)
    starts = F.pad(lengths.cumsum(0), (1, 0)).int()
    slots = owner.new_empty(T * block_table.shape[1] * P)
    gather_slots[(T,)](
        block_table, owner, lengths, starts, None, slots, block_table.stride(0), ENTRY_PAGE_SIZE=P
    )
    splits, rows = conventions.kv_splits(block_table, P), as_rows(cache)
    parts, factor = lse.new_empty(T, H, splits, L), float(scale) if is_fp8(cache) else 1.0
    decode_attention(
        q, rows, rows[..., :L], out, starts, slots, parts, lse.new_empty(T, H, splits),
        torch.full_like(lengths, splits), splits, softmax_scale, factor, factor, has_mla=True,
        page_size=P, lse_out=lse,
    )  # fmt: skip


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    if not ON_AMD and out.shape[2] * out.itemsize % 16 == 0:
        server_runs("merge_attention", "the compiled operator, which `sglang-compiled` binds")
    merge_state(out_a, lse_a, out_b, lse_b, out, lse)


def draft_window_indices(
    block_table: Tensor, cu_seqlens: Tensor, seq_lens: Tensor, indices: Tensor, lengths: Tensor,
    *, window: int, page_size: int,
) -> None:  # fmt: skip
    # SGLang's tables have a slot per token. Its kernels take blocks of one size, and no padding.
    table, sizes = conventions.slots_by_position(block_table, page_size), cu_seqlens.diff()
    indices.fill_(-1)
    lengths.zero_()
    for size in set(sizes[seq_lens > 0].tolist()) - {0}:
        requests = ((sizes == size) & (seq_lens > 0)).nonzero()
        steps = torch.arange(size, device=table.device)
        positions = seq_lens[requests] - size + steps
        rows = (cu_seqlens[requests] + steps).flatten()
        found = WindowGather.execute(
            seq_lens_casual=positions.flatten() + 1, block_size=size, swa_window=window,
            req_pool_indices_repeated=requests.repeat_interleave(size),
        )  # fmt: skip
        result, lengths[rows] = WindowIndices.execute(
            req_to_token=table, full_to_swa_mapping=torch.arange(int(table.max()) + 1).to(table),
            req_pool_indices_per_request=found.req_pool_indices_per_request, offsets=found.offsets,
            invalid=found.invalid, out_loc=table[requests, positions].flatten(),
            context_lens=found.context_lens, block_size=size, swa_window=window,
            page_index_aligned_size=indices.shape[1],
        )  # fmt: skip
        indices[rows] = result


def sparse_attention(
    q: Tensor, cache: Tensor, indices: Tensor, sink: Tensor | None, scale: Tensor, out: Tensor,
    *, softmax_scale: float,
) -> None:  # fmt: skip
    if sink is None or is_fp8(cache) or q.dtype == torch.float32:
        raise Unsupported("the kernel needs a sink, and 16-bit values or fp8 with per-block scales")
    if q.shape[2] < 32:
        raise Unsupported("a head must have at least 32 features")
    server_runs("sparse_attention", "AITER" if ARCH == "gfx950" else "a TileLang kernel")
    if len(q):
        slots, starts = conventions.ragged(indices, indices >= 0)
        out.copy_(attend_sparsely(q, as_rows(cache)[:, 0], slots, starts, sink, softmax_scale))

"""Faults in MLA decode and the merge, by the check that is meant to catch each."""

from harness.faults.edits import before
from harness.faults.fault import Fault

DECODE = "mla_decode", "harness.backends.triton.mla_decode"
MERGE = "merge_attention", "harness.backends.triton.merge"
TORCH_DECODE = "mla_decode", "harness.backends.torch.attention"

# fmt: off
FAULTS = [
    # values
    Fault(
        "verify_block_sees_later_drafts", "values", *DECODE,
        {"constants = causal,": "constants = causal and H >= 16,"},
        "elements are wrong",
        reports=["https://github.com/vllm-project/vllm/pull/50476"],
    ),
    Fault(
        "hidden_split_times_zero", "values", *DECODE,
        {"(reciprocal(total) * cache_scale)":
         "(tl.where(split * per_split < length, 1 / total, 0.0) * cache_scale)",
         "inside & (one_lse != NEG_INF)": "inside"},
        "all NaN",
        reports=["https://github.com/ROCm/aiter/pull/4711"],
    ),
    Fault(
        "work_buffer_for_16_requests", "values", *DECODE,
        before("    row_tiles = ", "seq_lens = seq_lens[:16].clone()"),
        "loads outside `seq_lens`",
        reports=["https://github.com/vllm-project/vllm/pull/41016"],
    ),
    Fault(
        "product_of_two_scales", "values", *DECODE,
        {"(softmax_scale * cache_scale)": "(softmax_scale * cache_scale * cache_scale)"},
        "elements are wrong",
        reports=["https://github.com/vllm-project/vllm/pull/37054"],
    ),
    Fault(
        "merge_in_base_2", "values", "merge_attention", "harness.backends.triton.softmax",
        {"tl.exp(lse - base), tl.exp(top - base)": "tl.exp2(lse - base), tl.exp2(top - base)"},
        "elements are wrong",
        used_by=[MERGE[1]],
        reports=["https://github.com/sgl-project/sglang/pull/33065"],
    ),
    Fault(
        "fn_bytes_read_as_fnuz", "values", *DECODE,
        before("    row_tiles = ", "if cache.dtype == torch.float8_e4m3fn:",
                                   "    cache = cache.view(torch.float8_e4m3fnuz)"),
        "elements are wrong",
        reports=["https://github.com/vllm-project/vllm/pull/42893"],
    ),
    Fault(
        "lse_in_base_2", "values", *DECODE,
        {"h * lse_s[1], top + tl.log(total)": "h * lse_s[1], top * 1.442695 + tl.log2(total)"},
        "lse[",
        reports=[
            "https://github.com/vllm-project/vllm/pull/47079",
            "https://github.com/sgl-project/sglang/issues/40903",
        ],
    ),
    Fault(
        "last_key_of_a_split_dropped", "values", *DECODE,
        {"(split + 1) * per_split, length": "(split + 1) * per_split - (per_split > 200), length"},
        "elements are wrong",
    ),
    Fault(
        "top_score_starts_at_zero", "values", *DECODE,
        {"tl.full((BM,), NEG_INF, tl.float32)": "tl.zeros((BM,), tl.float32)"},
        "is -inf",
    ),
    # strides
    Fault(
        "page_stride_from_page_size", "strides", *DECODE,
        {"entries_in(cache, cache_s,": "entries_in(cache, (P * cache_s[1], cache_s[1]),"},
        "loads outside `cache`",
        reports=["https://github.com/ROCm/aiter/pull/3498"],
    ),
    # padding
    Fault(
        "tail_reads_slot_zero", "padding", *DECODE,
        {"pages, ts % P)": "tl.where(cached, pages, 0), tl.where(cached, ts % P, 0))",
         "mask=cached[:, None] & in_l": "mask=in_l"},
        "all NaN",
        reports=["https://github.com/ROCm/aiter/pull/4245"],
    ),
    Fault(
        "padding_rows_refused", "padding", *DECODE,
        before("    row_tiles = ",
               "torch._assert_async(cu_seqlens[-1] == T, 'offsets fall short')"),
        "offsets fall short",
        reports=["https://github.com/vllm-project/vllm-ascend/pull/13470"],
    ),
    Fault(
        "page_tail_times_zero", "padding", *DECODE,
        {"mask=cached[:, None] & in_l": "mask=(ts < tl.cdiv(stop, P) * P)[:, None] & in_l",
         "mask=ts < stop, other=0": "mask=ts < tl.cdiv(stop, P) * P, other=0"},
        "all NaN",
        reports=[
            "https://github.com/flashinfer-ai/flashinfer/pull/942",
            "https://github.com/vllm-project/vllm/pull/53856",
        ],
    ),
    Fault(
        "empty_side_times_zero", "padding", *MERGE,
        {"inside & (b_lse != NEG_INF)": "inside"},
        "all NaN",
    ),
    # replay
    Fault(
        "table_evicted_under_a_graph", "replay", *MERGE,
        before("PAIRS = 8", "import functools, torch",
                            "@functools.lru_cache(maxsize=128)",
                            "def no_offsets(T, H, device):",
                            "    return torch.zeros(T, H, device=device)")
        | before("    tensors = ", "lse_a = lse_a + no_offsets(T, H, out.device)"),
        "has been freed",
        reports=["https://github.com/ROCm/aiter/issues/5193"],
    ),
    Fault(
        "scratch_from_last_replay", "replay", *DECODE,
        {"q.new_empty(splits, T, H, dtype=torch.float32).permute(1, 2, 0)":
         "_scratch.setdefault((splits, T, H), q.new_empty(splits, T, H).float()).permute(1, 2, 0)\n"
         "        if not torch.cuda.is_current_stream_capturing():\n"
         "            part_lse.fill_(-torch.inf)",
         "PAIRS = 4": "_scratch = {}\nPAIRS = 4",
         "        tl.store(part_lse, NEG_INF, mask=in_m)\n": ""},
        "At step 3, replayed",
        reports=["https://github.com/ROCm/aiter/pull/4494"],
    ),
    Fault(
        "host_length_frozen", "replay", *TORCH_DECODE,
        before("    keys = ", "if not torch.cuda.is_current_stream_capturing():",
                              "    mla_decode.longest = max(int(seq_lens.max()), 1)")
        | {"arange(block_table.shape[1] * P,": "arange(mla_decode.longest,"},
        "At step 2, replayed",
    ),
    Fault(
        "host_length_frozen_at_a_split", "replay", *TORCH_DECODE,
        before("    keys = ", "if not torch.cuda.is_current_stream_capturing():",
                              "    mla_decode.longest = (int(seq_lens.max()) // 1024 + 1) * 1024")
        | {"(block_table.shape[1] * P, d": "(min(mla_decode.longest, block_table.shape[1] * P), d"},
        "At step 2, replayed",
    ),
    Fault(
        "length_read_during_capture", "replay", *DECODE,
        {"longest = block_table.shape[1] * P": "longest = seq_lens.max().item() + 1"},
        "in mla_decode: longest = seq_lens.max().item()",
    ),
    Fault(
        "workspace_freed_when_it_grows", "replay", *DECODE,
        {"parts = q.new_empty(T, H, splits, L, dtype=torch.float32)":
         "if len(_workspace.get(q.device, ())) < T * H * splits * L:\n"
         "            _workspace[q.device] = q.new_empty(T * H * splits * L, dtype=torch.float32)\n"
         "        parts = _workspace[q.device][: T * H * splits * L].view(T, H, splits, L)",
         "PAIRS = 4": "_workspace = {}\nPAIRS = 4"},
        "has been freed",
    ),
    # offsets
    Fault(
        "page_byte_offset_in_uint32", "offsets", *DECODE,
        {"entries_in(cache, cache_s, pages, ts % P)":
         "(cache + (pages.to(tl.int64) * cache_s[0] * 2).to(tl.uint32).to(tl.int64) // 2\n"
         "            + ts % P * cache_s[1])"},
        "elements are wrong",
        reports=["https://github.com/ROCm/aiter/pull/4341"],
    ),
    Fault(
        "page_offset_in_int32", "offsets", *DECODE,
        {"entries_in(cache, cache_s, pages, ts % P)":
         "(cache + pages * cache_s[0] + ts % P * cache_s[1])"},
        "loads outside `cache`: offset -",
        reports=[
            "https://github.com/ROCm/aiter/pull/4474",
            "https://github.com/ROCm/aiter/pull/2183",
            "https://github.com/vllm-project/vllm/issues/50427",
        ],
    ),
    # compile
    Fault(
        "too_much_shared_memory", "compile", *DECODE,
        {"tile.rows, tile.columns": "tile.rows, 4 * tile.columns"},
        "gfx942 has 65536 bytes of shared memory",
    ),
    Fault(
        "too_many_threads", "compile", *MERGE,
        {"WARPS = 2": "WARPS = 32"},
        "gfx942 has 1024 threads, but 2048 are needed",
    ),
]
# fmt: on

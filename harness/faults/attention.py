"""Faults in the MLA and window operations, by the check that is meant to catch each."""

from harness.faults.fault import Fault

WRITE = "mla_cache_write", "harness.backends.triton.cache_write"
ROPE_CACHE = "mla_rope_cache", "harness.backends.triton.cache_write"
INSERT = "mla_context_insert", "harness.backends.triton.context_insert"
DECODE = "mla_decode", "harness.backends.triton.mla_decode"
MERGE = "merge_attention", "harness.backends.triton.merge"
WINDOW = "draft_window_indices", "harness.backends.triton.tables"
SPARSE = "sparse_attention", "harness.backends.triton.sparse"
TORCH_WRITE = "mla_cache_write", "harness.backends.torch.mla_writes"
TORCH_DECODE = "mla_decode", "harness.backends.torch.attention"

# fmt: off
FAULTS = [
    # values
    Fault(
        "verify_block_sees_later_drafts", "values", *DECODE,
        {"scale, softmax_scale, causal, H,": "scale, softmax_scale, causal and H >= 16, H,"},
        "elements are wrong",
        reports=["https://github.com/vllm-project/vllm/pull/50476"],
    ),
    Fault(
        "hidden_split_times_zero", "values", *DECODE,
        {"(reciprocal(total) * cache_scale)":
         "(tl.where(split * per_split < length, 1 / total, 0.0) * cache_scale)",
         "inside & (one_lse != EMPTY)": "inside"},
        "all NaN",
        reports=["https://github.com/ROCm/aiter/pull/4711"],
    ),
    Fault(
        "work_buffer_for_16_requests", "values", *DECODE,
        {"    row_tiles = ": "    seq_lens = seq_lens[:16].clone()\n    row_tiles = "},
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
        "scale_as_a_power_of_two", "values", *SPARSE,
        {"read_scale(scale, LIMIT)\n": "tl.exp2(tl.ceil(tl.log2(tl.full((), 1, tl.float32)\n"
                                       "        * read_scale(scale, LIMIT))))\n"},
        "elements are wrong",
        reports=["https://github.com/deepseek-ai/FlashMLA/pull/184"],
    ),
    Fault(
        "fnuz_bytes_read_as_fn", "values", *SPARSE,
        {"import triton\n": "import torch\nimport triton\n",
         "    if T == 0:": "    if cache.dtype == torch.float8_e4m3fnuz:\n"
                           "        cache = cache.view(torch.float8_e4m3fn)\n"
                           "    if T == 0:"},
        "elements are wrong",
        reports=["https://github.com/vllm-project/vllm/pull/45720"],
    ),
    Fault(
        "no_kernel_for_192_columns", "values", *SPARSE,
        {"    if T == 0:": "    assert indices.shape[1] % 128 != 64 or indices.shape[1] < 128\n"
                           "    if T == 0:"},
        "AssertionError",
        reports=["https://github.com/sgl-project/sglang/issues/33943"],
    ),
    Fault(
        "page_size_from_a_missing_attribute", "values", *WINDOW,
        {"window, page_size, TOKENS": "window, block_table.block_size, TOKENS"},
        "AttributeError",
        reports=["https://github.com/vllm-project/vllm-ascend/pull/14696"],
    ),
    Fault(
        "fnuz_cache_written_as_fn", "values", *WRITE,
        {"import triton\n": "import torch\nimport triton\n",
         "    write_kernel[": "    if cache.dtype == torch.float8_e4m3fnuz:\n"
                              "        cache = cache.view(torch.float8_e4m3fn)\n"
                              "    write_kernel["},
        "elements are wrong",
        reports=["https://github.com/sgl-project/sglang/pull/28455"],
    ),
    Fault(
        "slot_from_the_rotary_position", "values", *INSERT,
        {"    entries, scale = ":
         "    place = tl.load(positions + rows * positions_s[0], mask=slot >= 0, other=0)\n"
         "    slot = tl.where(slot >= 0, slot // P * P + place % P, slot)\n"
         "    entries, scale = "},
        "elements are wrong",
        reports=["https://github.com/vllm-project/vllm-ascend/pull/9340"],
    ),
    Fault(
        "halves_of_the_tile_rotated", "values", "mla_rope_cache", "harness.backends.triton.rope",
        {"(rs + R // 2) % R": "(rs + BR // 2) % BR % R"},
        "elements are wrong",
        used_by=[ROPE_CACHE[1]],
        reports=["https://github.com/vllm-project/vllm-ascend/pull/12726"],
    ),
    Fault(
        "window_not_widened", "values", *WINDOW,
        {"stop - block - window": "stop - window"},
        "lengths[",
    ),
    Fault(
        "index_rows_padded_with_zero", "values", *WINDOW,
        {"positions % P, -1)": "positions % P, 0)"},
        "is 0, expected -1",
        reports=["https://github.com/vllm-project/vllm/pull/45324"],
    ),
    Fault(
        "fn_bytes_read_as_fnuz", "values", *DECODE,
        {"    row_tiles = ": "    if cache.dtype == torch.float8_e4m3fn:\n"
                             "        cache = cache.view(torch.float8_e4m3fnuz)\n"
                             "    row_tiles = "},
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
        {"tl.full((BM,), EMPTY, tl.float32)": "tl.zeros((BM,), tl.float32)"},
        "is -inf",
    ),
    Fault(
        "values_not_descaled", "values", *SPARSE,
        {"(reciprocal(total) * cache_scale)": "reciprocal(total)"},
        "elements are wrong",
        reports=["https://github.com/sgl-project/sglang/pull/34765"],
    ),
    Fault(
        "stops_at_first_hole", "values", *SPARSE,
        {"listed = slots >= 0": "listed = tl.cumsum((slots < 0).to(tl.int32), 0) == 0"},
        "elements are wrong",
    ),
    Fault(
        "fnuz_clamped_to_224", "values", *WRITE,
        {"fp8_limit(cache), *with_tiles(L, R), TOKENS":
         "224.0 if fp8_limit(cache) == 240 else fp8_limit(cache), *with_tiles(L, R), TOKENS"},
        "224, expected",
    ),
    Fault(
        "fp8_subnormals_flushed", "values", *TORCH_WRITE,
        {"torch.cat([latent, k_rope], dim=-1), scale)":
         "F.hardshrink(torch.cat([latent, k_rope], dim=-1),\n"
         "        float(scale) * torch.finfo(cache.dtype).smallest_normal), scale)"},
        "is 0, expected",
    ),
    Fault(
        "query_skipped_with_its_slot", "values", *ROPE_CACHE,
        {"    out += row": "    if tl.load(slots + row * slots_s[0]) < 0:\n"
                           "        return\n"
                           "    out += row"},
        "never written",
        reports=["https://github.com/ROCm/aiter/pull/4342"],
    ),
    # strides
    Fault(
        "one_layout_for_all_layers", "strides", *INSERT,
        {"(cache.shape[1], cache.stride())": "cache.shape[1]"},
        "stores outside `caches[1]`",
    ),
    Fault(
        "page_stride_from_page_size", "strides", *DECODE,
        {"entries_on(cache, cache_s,": "entries_on(cache, (P * cache_s[1], cache_s[1]),"},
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
        {"    row_tiles = ": "    torch._assert_async(cu_seqlens[-1] == T, 'offsets fall short')\n"
                             "    row_tiles = "},
        "offsets fall short",
        reports=["https://github.com/vllm-project/vllm-ascend/pull/13470"],
    ),
    Fault(
        "rows_with_no_slot_left_unwritten", "padding", *SPARSE,
        {"result, mask=inside)": "result, mask=inside & (tl.max(tl.abs(result)) > 0))"},
        "never written",
        reports=["https://github.com/vllm-project/vllm/pull/37682"],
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
        "holes_read_slot_zero", "padding", *SPARSE,
        {"cache_s, slots, P)": "cache_s, tl.maximum(slots, 0), P)",
         "mask=listed[:, None] & (ds < D)": "mask=ds < D"},
        "all NaN",
    ),
    Fault(
        "empty_side_times_zero", "padding", *MERGE,
        {"inside & (b_lse != EMPTY)": "inside"},
        "all NaN",
    ),
    # steps
    Fault(
        "owners_of_tokens_remembered", "steps", *WINDOW,
        {"    window_kernel[": "    if not hasattr(indices, 'layout_of_batch'):\n"
                               "        indices.layout_of_batch = cu_seqlens.clone()\n"
                               "    cu_seqlens = indices.layout_of_batch\n"
                               "    window_kernel["},
        "At step 2",
        reports=["https://github.com/NVIDIA/TensorRT-LLM/pull/16925"],
    ),
    # replay
    Fault(
        "table_evicted_under_a_graph", "replay", *MERGE,
        {"PAIRS = 8": "import functools\nimport torch\nPAIRS = 8\n"
                      "@functools.lru_cache(maxsize=128)\n"
                      "def no_offsets(T, H, device):\n"
                      "    return torch.zeros(T, H, device=device)",
         "    merge_kernel[": "    lse_a = lse_a + no_offsets(T, H, out.device)\n"
                              "    merge_kernel["},
        "has been freed",
        reports=["https://github.com/ROCm/aiter/issues/5193"],
    ),
    Fault(
        "positions_replaced", "replay", *INSERT,
        {"        addresses = tuple": "        if not torch.cuda.is_current_stream_capturing():\n"
                                      "            self.kept = [*getattr(self, 'kept', [])]\n"
                                      "            self.kept.append(positions.clone())\n"
                                      "        positions = self.kept[-1]\n"
                                      "        addresses = tuple"},
        "At step 2, replayed",
    ),
    Fault(
        "scratch_from_last_replay", "replay", *DECODE,
        {"part_lse = q.new_empty(T, H, splits, dtype=torch.float32)":
         "part_lse = _scratch.setdefault((T, H, splits), q.new_empty(T, H, splits).float())\n"
         "        if not torch.cuda.is_current_stream_capturing():\n"
         "            part_lse.fill_(-torch.inf)",
         "PAIRS = 4": "_scratch = {}\nPAIRS = 4",
         "        tl.store(part_lse, EMPTY, mask=in_m)\n": ""},
        "At step 3, replayed",
        reports=["https://github.com/ROCm/aiter/pull/4494"],
    ),
    Fault(
        "host_length_frozen", "replay", *TORCH_DECODE,
        {"    keys = torch.arange(block_table.shape[1] * P,":
         "    if not torch.cuda.is_current_stream_capturing():\n"
         "        mla_decode.longest = max(int(seq_lens.max()), 1)\n"
         "    keys = torch.arange(mla_decode.longest,"},
        "At step 2, replayed",
    ),
    Fault(
        "host_length_frozen_at_a_split", "replay", *TORCH_DECODE,
        {"    keys = torch.arange(block_table.shape[1] * P,":
         "    if not torch.cuda.is_current_stream_capturing():\n"
         "        mla_decode.longest = (int(seq_lens.max()) // 1024 + 1) * 1024\n"
         "    keys = torch.arange(min(mla_decode.longest, block_table.shape[1] * P),"},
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
    # rebind
    Fault(
        "pointer_table_outlives_rebind", "rebind", *INSERT,
        {"        if addresses not in": "        addresses = next(iter(self.tables), addresses)\n"
                                        "        if addresses not in"},
        "writes to `the old caches[0]`",
        reports=["https://github.com/vllm-project/vllm/pull/58814"],
    ),
    Fault(
        "only_first_cache_compared", "rebind", *INSERT,
        {"        if addresses not in":
         "        addresses = next((k for k in self.tables if k[0] == addresses[0]), addresses)\n"
         "        if addresses not in"},
        "writes to `the old caches[1]`",
    ),
    Fault(
        "cache_remembered_by_shape", "rebind", *TORCH_WRITE,
        {"    paged.write(cache, slots, torch.cat":
         "    cache = vars(mla_cache_write).setdefault(f'{cache.shape}{cache.dtype}', cache)\n"
         "    paged.write(cache, slots, torch.cat"},
        "of the old `cache` changed",
    ),
    Fault(
        "list_compared_by_identity", "rebind", *INSERT,
        {"        if addresses not in":
         "        addresses = vars(self).setdefault(str(id(caches)), addresses)\n"
         "        if addresses not in"},
        "writes to `the old caches[0]`",
    ),
    Fault(
        "strides_outlive_rebind", "rebind", *INSERT,
        {"like = caches[first]": "like = vars(self).setdefault(str(first), caches[first])"},
        "stores outside `caches[0]`",
    ),
    # offsets
    Fault(
        "page_byte_offset_in_uint32", "offsets", *DECODE,
        {"entries_on(cache, cache_s, pages, ts % P)":
         "(cache + (pages.to(tl.int64) * cache_s[0] * 2).to(tl.uint32).to(tl.int64) // 2\n"
         "            + ts % P * cache_s[1])"},
        "elements are wrong",
        reports=["https://github.com/ROCm/aiter/pull/4341"],
    ),
    Fault(
        "stores_past_2_gib_dropped", "offsets", *SPARSE,
        {"result, mask=inside)": "result, mask=inside & (row * out_s[0] * 2 < 2**31))"},
        "never written",
        reports=["https://github.com/ROCm/aiter/pull/4244"],
    ),
    Fault(
        "page_offset_in_int32", "offsets", *DECODE,
        {"entries_on(cache, cache_s, pages, ts % P)":
         "(cache + pages * cache_s[0] + ts % P * cache_s[1])"},
        "loads outside `cache`: offset -",
        reports=[
            "https://github.com/ROCm/aiter/pull/4474",
            "https://github.com/ROCm/aiter/pull/2183",
            "https://github.com/vllm-project/vllm/issues/50427",
        ],
    ),
    Fault(
        "byte_offset_in_uint32", "offsets", *WRITE,
        {"entries = entries_at(cache, cache_s, slot, P)":
         "offset = (slot // P * cache_s[0] + slot % P * cache_s[1]) * 2\n"
         "    entries = cache + offset.to(tl.uint32).to(tl.int64) // 2"},
        "wrap around to in 32 bits",
    ),
    Fault(
        "row_offset_in_int32", "offsets", *SPARSE,
        {"row, hs = tl.program_id(0).to(tl.int64)": "row, hs = tl.program_id(0)"},
        "before its start",
    ),
    # compile
    Fault(
        "too_much_shared_memory", "compile", *DECODE,
        {"tile.rows, tile.columns": "tile.rows, 4 * tile.columns"},
        "gfx942 has 65536 bytes of shared memory",
    ),
    Fault(
        "type_changes_in_a_loop", "compile", *SPARSE,
        {"weighted = tl.zeros((BH, BD), tl.float32)":
         "weighted, listed = tl.zeros((BH, BD), tl.float32), 0"},
        "the compiler rejects sparse_kernel",
    ),
    Fault(
        "too_many_threads", "compile", *MERGE,
        {"*with_tiles(D), PAIRS": "*with_tiles(D), PAIRS, num_warps=32"},
        "gfx942 has 1024 threads, but 2048 are needed",
    ),
    # parallel
    Fault(
        "causal_lengths_on_a_rank", "parallel", "context_shard", "harness.backends.triton.tables",
        {"    if CAUSAL:\n        lengths -=": "    lengths -="},
        "context_shard gave rank 0 rank_seq_lens",
        shows_in="mla_decode",
    ),
]
# fmt: on

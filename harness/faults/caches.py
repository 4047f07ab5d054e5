"""Faults in the MLA cache writes, by the check that is meant to catch each."""

from harness.faults.fault import Fault

WRITE = "mla_cache_write", "harness.backends.triton.cache_write"
ROPE_CACHE = "mla_rope_cache", "harness.backends.triton.cache_write"
INSERT = "mla_context_insert", "harness.backends.triton.context_insert"
TORCH_WRITE = "mla_cache_write", "harness.backends.torch.mla_writes"

# fmt: off
FAULTS = [
    # values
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
    # replay
    Fault(
        "positions_replaced", "replay", *INSERT,
        {"        addresses = tuple": "        if not torch.cuda.is_current_stream_capturing():\n"
                                      "            self.kept = [*getattr(self, 'kept', [])]\n"
                                      "            self.kept.append(positions.clone())\n"
                                      "        positions = self.kept[-1]\n"
                                      "        addresses = tuple"},
        "At step 2, replayed",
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
        "byte_offset_in_uint32", "offsets", *WRITE,
        {"entries = entries_at(cache, cache_s, slot, P)":
         "offset = (slot // P * cache_s[0] + slot % P * cache_s[1]) * 2\n"
         "    entries = cache + offset.to(tl.uint32).to(tl.int64) // 2"},
        "wrap around to in 32 bits",
    ),
]
# fmt: on

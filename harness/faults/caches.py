"""Faults in the MLA cache writes, by the check that is meant to catch each."""

from harness.faults.edits import before
from harness.faults.fault import Fault

WRITE = "mla_cache_write", "harness.backends.triton.cache_write"
ROPE_CACHE = "mla_rope_cache", "harness.backends.triton.cache_write"
INSERT = "mla_context_insert", "harness.backends.triton.context_insert"
TORCH_WRITE = "mla_cache_write", "harness.backends.torch.mla_writes"
TABLE_LOOKUP = "        if addresses not in"

# fmt: off
FAULTS = [
    # values
    Fault(
        "fnuz_cache_written_as_fn", "values", *WRITE,
        before("    (T, L), R = ", "import torch",
                                   "if cache.dtype == torch.float8_e4m3fnuz:",
                                   "    cache = cache.view(torch.float8_e4m3fn)"),
        "elements are wrong",
        reports=["https://github.com/sgl-project/sglang/pull/28455"],
    ),
    Fault(
        "slot_from_the_rotary_position", "values", *INSERT,
        before("    entries, scale = ",
               "place = tl.load(positions + rows * positions_s[0], mask=slot >= 0, other=0)",
               "slot = tl.where(slot >= 0, slot // P * P + place % P, slot)"),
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
        {"constants = cache.shape[1], fp8_limit(cache)":
         "constants = cache.shape[1], 224.0 if fp8_limit(cache) == 240 else fp8_limit(cache)"},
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
        before("    out += row", "if tl.load(slots + row * slots_s[0]) < 0:", "    return"),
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
        before("        addresses = tuple", "if not torch.cuda.is_current_stream_capturing():",
                                            "    self.kept = [*getattr(self, 'kept', [])]",
                                            "    self.kept.append(positions.clone())",
                                            "positions = self.kept[-1]"),
        "At step 2, replayed",
    ),
    # rebind
    Fault(
        "pointer_table_outlives_rebind", "rebind", *INSERT,
        before(TABLE_LOOKUP, "addresses = next(iter(self.tables), addresses)"),
        "writes to `the old caches[0]`",
        reports=["https://github.com/vllm-project/vllm/pull/58814"],
    ),
    Fault(
        "only_first_cache_compared", "rebind", *INSERT,
        before(TABLE_LOOKUP,
               "addresses = next((k for k in self.tables if k[0] == addresses[0]), addresses)"),
        "writes to `the old caches[1]`",
    ),
    Fault(
        "cache_remembered_by_shape", "rebind", *TORCH_WRITE,
        before("    paged.write(cache, slots, torch.cat",
               "cache = vars(mla_cache_write).setdefault(f'{cache.shape}{cache.dtype}', cache)"),
        "of the old `cache` changed",
    ),
    Fault(
        "list_compared_by_identity", "rebind", *INSERT,
        before(TABLE_LOOKUP, "addresses = vars(self).setdefault(str(id(caches)), addresses)"),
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

#include "binding/sparsity.hpp"

namespace heedful::python {

const heedful_block_mask* read_block_mask(Call& call, Argument mask, heedful_block_mask& slot) {
  if (!given(mask)) return nullptr;
  const auto [indices, counts, len_q, len_k, block_size, pattern_indices, patterns] =
      to_fields(mask, "a heedful.BlockMask; BlockMask.from_dense and from_flex make one from other masks",
                {"block_mask.indices", "block_mask.counts", "block_mask.len_q", "block_mask.len_k",
                 "block_mask.block_size", "block_mask.pattern_indices", "block_mask.patterns"});
  call.add_indices(indices, slot.indices);
  call.add_indices(counts, slot.counts, shape_of(slot.indices, 1));
  slot.len_q = to_integer(len_q);
  slot.len_k = to_integer(len_k);
  slot.block_size = to_integer(block_size);
  call.add_indices(pattern_indices, slot.pattern_indices);
  call.add(patterns, Role::kCache, slot.patterns, "int32");
  return &slot;
}

const heedful_key_lists* read_key_lists(Call& call, Argument lists, std::span<const int64_t> tokens,
                                        heedful_key_lists& slot) {
  if (!given(lists)) return nullptr;
  const auto [indices, counts, block_size, slots] =
      to_fields(lists, "a heedful.KeyLists",
                {"key_lists.indices", "key_lists.counts", "key_lists.block_size", "key_lists.slots"});
  call.add_indices(indices, slot.indices);
  call.add_indices(counts, slot.counts, tokens);
  slot.block_size = {1, to_integer(block_size)};
  slot.slots = to_flag(slots) ? 1 : 0;
  return &slot;
}

const heedful_extra_cache* read_extra_cache(Call& call, Argument cache, std::span<const int64_t> tokens,
                                            heedful_extra_cache& slot) {
  if (!given(cache)) return nullptr;
  const auto [kv_latent, k_rope, indices, counts] =
      to_fields(cache, "a heedful.ExtraCache",
                {"extra_cache.kv_latent", "extra_cache.k_rope", "extra_cache.indices", "extra_cache.counts"});
  call.require(kv_latent, Role::kCache, slot.kv_latent);
  call.add(k_rope, Role::kCache, slot.k_rope);
  call.add_indices(indices, slot.indices);
  call.add_indices(counts, slot.counts, tokens);
  return &slot;
}

}  // namespace heedful::python

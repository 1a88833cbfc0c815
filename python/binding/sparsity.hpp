// Readers of the named tuples that choose keys: BlockMask, KeyLists and ExtraCache. Each returns `slot`, or null for
// None.
#pragma once

#include <cstdint>
#include <span>

#include "binding/call.hpp"

namespace heedful::python {

const heedful_block_mask* read_block_mask(Call& call, Argument mask, heedful_block_mask& slot);
// `tokens` is the shape of the queries' token axes.
const heedful_key_lists* read_key_lists(Call& call, Argument lists, std::span<const int64_t> tokens,
                                        heedful_key_lists& slot);
const heedful_extra_cache* read_extra_cache(Call& call, Argument cache, std::span<const int64_t> tokens,
                                            heedful_extra_cache& slot);

}  // namespace heedful::python

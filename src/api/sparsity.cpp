// Key ranges, block masks and key lists.
#include <algorithm>

#include "api/numbers.hpp"
#include "api/options.hpp"
#include "api/versioned.hpp"
#include "core/records.hpp"

namespace heedful::api {
namespace {

using core::DType;

bool is_given(const heedful_block_mask& mask) {
  return api::is_given(mask.indices) || api::is_given(mask.counts) || api::is_given(mask.pattern_indices) ||
         api::is_given(mask.patterns) || (mask.len_q | mask.len_k | mask.block_size) != 0;
}

core::IndexLists block_lists(const TensorArgument& tensor) {
  const int first = -tensor.rank();
  return {tensor.vector<int32_t>().data,
          {tensor.stride(first), tensor.stride(first + 1), tensor.stride(first + 2)},
          tensor.stride(-1)};
}

// Where lengths vary, the mask's becomes their bound.
int32_t read_mask_length(const char* name, int64_t length, bool is_uniform, int32_t& max_length) {
  const int32_t count = count_at_least(name, length, 0);
  if (is_uniform && count != max_length) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got ", length, ", but each sequence has ", max_length,
               "; make the mask for this call's lengths");
  }
  max_length = std::min(max_length, count);
  return count;
}

void read_patterns(const CallMemory& memory, const heedful_block_mask& options, const TensorArgument& indices,
                   core::BlockMask& mask) {
  const TensorArgument chosen = memory.input("block_mask.pattern_indices", options.pattern_indices, {DType::kInt32});
  const TensorArgument patterns = memory.input("block_mask.patterns", options.patterns, {DType::kInt32});
  const int64_t words = mask.block_size / core::BlockMask::kWordKeys;
  chosen.require_shape(indices.shape(), "the shape of block_mask.indices");
  patterns.require_shape({patterns.size(-3), mask.block_size, words}, "[count, block_size, block_size / 32]");
  mask.pattern_indices = block_lists(chosen);
  mask.patterns = patterns.vector<uint32_t>().data;
  mask.pattern_count = patterns.size(-3);
  if (!patterns.empty() && (patterns.stride(-1) != 1 || patterns.stride(-2) != words ||
                            (mask.pattern_count > 1 && patterns.stride(-3) != words * mask.block_size))) {
    patterns.refuse(HEEDFUL_INVALID_LAYOUT, "got strides ", patterns.strides(), "; it must be contiguous");
  }
}

core::KeyLists read_lists(const CallMemory& memory, LatentPair::Named given_indices, LatentPair::Named given_counts,
                          const TensorArgument& q, int32_t kv_heads, int32_t block_size) {
  const TensorArgument indices = memory.input(given_indices.name, given_indices.tensor, {DType::kInt32});
  const Axes tokens = q.token_shape();
  const int inner = indices.rank() - tokens.rank();
  const bool has_heads = inner == 2 && (indices.size(-2) == 1 || indices.size(-2) == kv_heads);
  if ((inner != 1 && !has_heads) || indices.shape().less_last(inner) != tokens) {
    indices.refuse_shape("the token axes of ", q.name(), ", which are ", tokens, ", and then [width] or [", kv_heads,
                         ", width]");
  }
  if (int64_t{indices.size(-1)} * block_size > core::kMaxListedKeys) {
    indices.refuse_shape("at most 2^30 keys in a list, with ", block_size, " for each entry");
  }
  return {.indices = {indices.vector<int32_t>().data,
                      {indices.stride(-inner - 2), indices.stride(-inner - 1), has_heads ? indices.stride(-2) : 0},
                      indices.stride(-1)},
          .counts = read_per_token(memory, given_counts.name, given_counts.tensor, tokens),
          .width = indices.size(-1),
          .block_size = block_size};
}

void check_options_beside_slots(const core::Problem& problem, const core::KeyRanges& ranges) {
  constexpr const char* kReason = "has no meaning for lists of slots, which have no positions; leave it out";
  const auto& [left, right, sink_tokens, chunk, align_start] = problem.rules;
  forbid(right == 0, "causal", "has no meaning for lists of slots, which have no positions; set it to false");
  forbid(left != core::kUnbounded || right != core::kUnbounded, "window", kReason);
  forbid(chunk != 0, "chunk", kReason);
  forbid(static_cast<bool>(ranges), ranges.first_key ? "first_key" : "last_key", kReason);
  forbid(static_cast<bool>(problem.rotary), "rotary", kReason);
}

}  // namespace

core::KeyRanges read_key_ranges(const CallMemory& memory, const heedful_key_ranges* given, const TensorArgument& q) {
  const Versioned options("key_ranges", given);
  return {read_per_token(memory, "first_key", options->first_key, q.token_shape()),
          read_per_token(memory, "last_key", options->last_key, q.token_shape())};
}

core::BlockMask read_block_mask(const CallMemory& memory, const heedful_block_mask* given, int32_t heads,
                                core::Batching& batching) {
  const Versioned options("block_mask", given);
  if (!is_given(*options)) return {};
  if (options->block_size != 64 && options->block_size != 128) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "block_mask.block_size: got ", options->block_size, "; expected 64 or 128");
  }
  core::BlockMask mask;
  mask.block_size = mask.block_queries = mask.pattern_rows = static_cast<int32_t>(options->block_size);
  const int32_t len_q = read_mask_length("block_mask.len_q", options->len_q, batching.uniform_q(), batching.max_len_q);
  const int32_t len_k = read_mask_length("block_mask.len_k", options->len_k, batching.uniform_k(), batching.max_len_k);
  mask.key_blocks = core::ceil_div(len_k, mask.block_size);

  const TensorArgument indices = memory.input("block_mask.indices", options->indices, {DType::kInt32});
  const TensorArgument counts = memory.input("block_mask.counts", options->counts, {DType::kInt32});
  mask.width = indices.size(-1);
  indices.require_shape({indices.size(-4) == 1 ? 1 : batching.batch, indices.size(-3) == 1 ? 1 : heads,
                         core::ceil_div(len_q, mask.block_size), mask.width},
                        "[batch or 1, heads or 1, rows of squares, width]");
  counts.require_shape(indices.shape().less_last(1), "the shape of block_mask.indices less its last axis");
  mask.indices = block_lists(indices);
  mask.counts = block_lists(counts);
  if (api::is_given(options->pattern_indices) || api::is_given(options->patterns))
    read_patterns(memory, *options, indices, mask);
  return mask;
}

core::KeyLists read_key_lists(const CallMemory& memory, const heedful_key_lists* given, const TensorArgument& q,
                              int32_t kv_heads) {
  const Versioned options("key_lists", given);
  if (!api::is_given(options->indices) && !api::is_given(options->counts) && !api::is_given(options->block_size) &&
      options->slots == 0) {
    return {};
  }
  core::KeyLists lists =
      read_lists(memory, {"key_lists.indices", options->indices}, {"key_lists.counts", options->counts}, q, kv_heads,
                 count_at_least("key_lists.block_size", options->block_size, 1).value_or(1));
  lists.name_slots = options->slots != 0;
  return lists;
}

core::ExtraCache read_extra_cache(const CallMemory& memory, const heedful_extra_cache* given, const LatentPair& queries,
                                  DType first_cache) {
  const Versioned options("extra_cache", given);
  if (!api::is_given(options->kv_latent) && !api::is_given(options->k_rope) && !api::is_given(options->indices) &&
      !api::is_given(options->counts)) {
    return {};
  }
  const LatentPair cache({"extra_cache.kv_latent", options->kv_latent}, {"extra_cache.k_rope", options->k_rope},
                         HeadAxis::kAbsent);
  const auto [k, v] = read_latent_cache(cache, queries, core::is_records(first_cache) ? first_cache : DType::kAbsent);
  if (v.dtype != first_cache) cache.latent.refuse_type(core::name_of(first_cache), ", the type of kv_latent");
  memory.read(cache.latent);
  memory.read(cache.rope);
  core::KeyLists lists = read_lists(memory, {"extra_cache.indices", options->indices},
                                    {"extra_cache.counts", options->counts}, queries.latent, 1, 1);
  lists.name_slots = lists.are_extra = true;
  return {k, v, lists};
}

void check_options_beside_lists(const core::Problem& problem, const core::Sparsity& sparsity) {
  if (!sparsity.has_lists()) return;
  constexpr const char* kHides = "cannot go with key_lists; put -1 in the lists for the keys that it hides";
  constexpr const char* kAdds = "cannot go with key_lists; give the lists as a mask instead";
  // This names every field, so a new option does not compile until it is refused here or known to work with lists.
  const auto& [scale, softcap, alibi_slopes, bias, mask, tree_mask, sink_logits, sums_in_fp16] = problem.scoring;
  forbid(static_cast<bool>(mask), "mask", kHides);
  forbid(static_cast<bool>(tree_mask), "tree_mask", kHides);
  forbid(static_cast<bool>(sparsity.block_mask), "block_mask", kHides);
  forbid(static_cast<bool>(bias), "bias", kAdds);
  forbid(static_cast<bool>(alibi_slopes), "alibi_slopes", kAdds);
  if (sparsity.lists.name_slots) check_options_beside_slots(problem, sparsity.ranges);
  forbid(problem.rotary.keys == core::RotatedKeys::kAll, "rotary.keys",
         R"("all" cannot go with lists of keys; rotate the keys beforehand, and use "none")");
}

}  // namespace heedful::api

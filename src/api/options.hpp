// Readers of each group of options. Each checks its group against what is already known of the call, and throws
// core::Error at the first fault. On success none allocates or builds text.
#pragma once

#include <cstdint>
#include <optional>

#include "api/call_memory.hpp"
#include "api/latent_cache.hpp"
#include "core/sparsity.hpp"

namespace heedful::api {

// ---- heads.cpp ----

// Of [..., heads, dim]: a float type, at least one head, and at least one channel.
void check_head_axes(const TensorArgument& tensor);
// The same, and a dim that the attention kernels serve.
void check_heads(const TensorArgument& tensor);
// Of [batch, len, heads, dim] or [tokens, heads, dim].
void check_token_count(const TensorArgument& tensor);
// Two such tensors that differ at most in their dim: K and V, or a latent and a rope part.
void check_pair(const TensorArgument& first, const TensorArgument& second);
// In type, dim and heads.
void check_keys_fit_queries(const TensorArgument& k, const TensorArgument& q);
// The LSE that goes with an output.
core::HeadTensor read_lse(const TensorArgument& lse, const TensorArgument& out);

// The keys and values to append.
struct NewTokens {
  TensorArgument k;
  TensorArgument v;
};

NewTokens read_new_tokens(const CallMemory& memory, const heedful_append& append, const TensorArgument& k_cache,
                          const TensorArgument& v_cache);
// `format` is that of read_cache_format.
NewTokens read_new_tokens(const CallMemory& memory, const heedful_mla_append& append, const LatentPair& cache,
                          core::DType format);

// ---- batching.cpp ----

// Sets the batch, so it comes first.
void read_query_batching(const CallMemory& memory, const heedful_batching& options, const TensorArgument& q,
                         core::Batching& batching);
// The batch of a call whose new keys define it.
int32_t appended_batch(const heedful_append& append, const TensorArgument& k_new);
void read_append_batching(const CallMemory& memory, const heedful_tensor& cu_seqlens_new, const TensorArgument& k_new,
                          core::Batching& batching);
void read_key_batching(const CallMemory& memory, const heedful_batching& options, const TensorArgument& k,
                       core::Batching& batching);
core::Vector<int32_t> read_per_sequence(const CallMemory& memory, const char* name, const heedful_tensor& tensor,
                                        int32_t batch);
// One for each of `tokens`: [batch, len] or [tokens].
core::Matrix<int32_t> read_per_token(const CallMemory& memory, const char* name, const heedful_tensor& tensor,
                                     const Axes& tokens);
// For a call that names its slots directly.
void forbid_key_batching(const heedful_batching& options, const char* reason);
core::IndexMatrix read_slots(const CallMemory& memory, const heedful_tensor& slots, const TensorArgument& k_new);

// ---- scoring.cpp ----

core::MaskRules read_mask_rules(const heedful_masking& masking);
// Masks and bias also bound the lengths of a ragged batch.
core::Scoring read_scoring(const CallMemory& memory, const heedful_scoring& scoring, const heedful_masking& masking,
                           const core::Shape& shape, core::Batching& batching);

core::FloatMatrix read_sink_logits(const CallMemory& memory, const heedful_tensor& sink_logits, int32_t heads);

// ---- sparsity.cpp ----

// Each of these gives an empty result for options that are all defaults.
core::KeyRanges read_key_ranges(const CallMemory& memory, const heedful_key_ranges* given, const TensorArgument& q);
// Like a mask, it bounds the lengths of a ragged batch.
core::BlockMask read_block_mask(const CallMemory& memory, const heedful_block_mask* given, int32_t heads,
                                core::Batching& batching);
core::KeyLists read_key_lists(const CallMemory& memory, const heedful_key_lists* given, const TensorArgument& q,
                              int32_t kv_heads);
core::ExtraCache read_extra_cache(const CallMemory& memory, const heedful_extra_cache* given, const LatentPair& queries,
                                  core::DType first_cache);
// Refuses the options of an otherwise valid call that have no meaning beside its lists.
void check_options_beside_lists(const core::Problem& problem, const core::Sparsity& sparsity);

// ---- scales.cpp ----

bool is_given(const heedful_factor& factor);
core::Factor read_head_factor(const CallMemory& memory, const char* name, const heedful_factor& factor, int32_t batch,
                              int32_t kv_heads);
core::Scales read_scales(const CallMemory& memory, const heedful_scales& scales, int32_t batch, int32_t kv_heads);
core::Scales read_mla_scales(const CallMemory& memory, const heedful_mla_decode_args& args, int32_t batch);
// An append divides by the scale of its cache.
void check_divisor(const char* name, const core::Factor& factor);

// ---- rotary.cpp ----

bool is_given(const heedful_rotary& rotary);
// Reads the tables and the pairing that rotate `data`.
core::Rotary read_rotary_tables(const CallMemory& memory, const heedful_rotary& options, const TensorArgument& data);
core::Rotary read_attention_rotary(const CallMemory& memory, const heedful_rotary& options, const TensorArgument& q,
                                   const TensorArgument& k, const std::optional<NewTokens>& appended,
                                   const core::Batching& batching);

}  // namespace heedful::api

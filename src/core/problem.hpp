// A validated call, in the form that every back end reads. Shapes and types are known to fit; the contents of index
// tensors are not, and are checked where they are read.
#pragma once

#include <cstdint>
#include <span>

#include "core/tensor.hpp"

namespace heedful::core {

struct Shape {
  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t dim = 0;
  int32_t dim_v = 0;

  // Query heads per KV head.
  HEEDFUL_RULE int32_t gqa_ratio() const { return heads / kv_heads; }
  bool operator==(const Shape&) const = default;
};

// Where sequences lie in the tensors.
struct Batching {
  int32_t batch = 0;
  int32_t q_tokens = 0;    // q's token axis: per batch entry, or the total if varlen
  int32_t k_slots = 0;     // slots of a cache or page-table row (at most kMaxTokens), or the total if varlen
  int32_t k_rows = 0;      // rows of the cache or page table
  int32_t new_tokens = 0;  // the appended keys' token axis; 0 without an append
  int32_t max_len_q = 0;   // the least of max_seqlen_q, q_tokens, and the rows of any mask or bias
  int32_t max_len_k = 0;   // likewise for live keys: appended ones counted, left padding not
  int32_t page_size = 0;   // 0 when not paged
  int32_t pages = 0;
  Vector<int32_t> cu_seqlens_q;
  Vector<int32_t> cu_seqlens_k;
  Vector<int32_t> cu_seqlens_new;
  Vector<int32_t> seqlens_q;
  Vector<int32_t> seqlens_k;
  Vector<int32_t> leftpad_k;
  Vector<int32_t> cache_rows;
  Matrix<int32_t> page_table;

  HEEDFUL_RULE bool is_cache() const { return seqlens_k || leftpad_k || cache_rows || page_table; }
  // Whether the host knows the queries' lengths, the keys', and both.
  HEEDFUL_RULE bool uniform_q() const { return !cu_seqlens_q && !seqlens_q; }
  HEEDFUL_RULE bool uniform_k() const { return !cu_seqlens_k && !cu_seqlens_new && !seqlens_k && !leftpad_k; }
  HEEDFUL_RULE bool uniform() const { return uniform_q() && uniform_k(); }
  bool operator==(const Batching&) const = default;
};

// A window bound that hides no key: no query is further than this from one.
inline constexpr int64_t kUnbounded = int64_t{1} << 32;

// The rules that make a query's visible keys an interval, plus the sink tokens. `causal` is a right bound of 0.
struct MaskRules {
  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
  int32_t sink_tokens = 0;  // 0 unless `left` is bounded
  int32_t chunk = 0;        // 0: none
  bool align_start = false;

  // Whether a query's window can start after key 0.
  HEEDFUL_RULE bool is_local() const { return left != kUnbounded || chunk != 0; }
  bool operator==(const MaskRules&) const = default;
};

struct Scoring {
  float scale = 1.0F;
  float softcap = 0.0F;        // 0: none
  Matrix<float> alibi_slopes;  // [sequence, head]
  ScoreTensor bias;
  ScoreTensor mask;
  ScoreTensor tree_mask;      // its head stride is 0, and its column 0 is key len_k - len_q
  FloatMatrix sink_logits;    // [1, head]
  bool sums_in_fp16 = false;  // permits FP16 accumulators
};

struct Scales {
  Factor q;
  Factor k;
  Factor v;
  Factor out;
};

enum class RotatedKeys : uint8_t { kNone, kNew, kAll };

struct Rotary {
  FloatMatrix cos;  // [position, pair]
  FloatMatrix sin;  // of the same type
  int32_t positions = 0;
  int32_t width = 0;  // 0: no rotary
  bool interleaved = false;
  RotatedKeys keys = RotatedKeys::kNone;
  Matrix<int32_t> positions_q;  // [outer, token], as q is indexed
  Matrix<int32_t> positions_k;  // as the new keys are indexed; for kAll as k is, by [row, slot]

  HEEDFUL_RULE explicit operator bool() const { return width != 0; }
};

// A GPU plan's finding about one sequence: its new `token` goes to a slot that another new token also goes to.
struct SlotClash {
  static constexpr int32_t kNone = -1;

  int32_t other = kNone;   // the sequence of the other token
  int32_t other_slot = 0;  // the slot in that sequence's row of the cache or page table
  int32_t token = 0;
};

struct Scheduling {
  int32_t splits = 0;  // 0: the planner's choice
  Vector<int32_t> splits_per_sequence;
  int32_t sm_margin = 0;
  bool batch_invariant = false;
  bool plans_itself = false;   // A GPU back end sets this where only the planner can tell the work (plan/visits.hpp).
  const void* plan = nullptr;  // filled by Backend::update_plan for the same options
  int64_t plan_shape = 0;      // the KernelChoice::plan_shape of the call that it was made for
  const SlotClash* clashes = nullptr;  // in that plan, one for each sequence; a GPU back end sets this

  // Whether the planner may choose the split-KV count from the whole batch.
  HEEDFUL_RULE bool planner_chooses_splits() const { return splits == 0 && !splits_per_sequence && !batch_invariant; }
  bool operator==(const Scheduling&) const = default;
};

struct Sparsity;

struct Problem {
  Shape shape;
  HeadTensor q;
  HeadTensor k;
  HeadTensor v;
  HeadTensor out;
  HeadTensor lse;    // may be absent
  HeadTensor k_new;  // absent without an append
  HeadTensor v_new;
  // In MLA, q and k are the RoPE channels and v is the latent, so that append and RoPE need no special case. Each score
  // then gains q_latent . v. q_latent has q's type, v has k's scale, and there is one KV head. With no RoPE
  // part `dim` is 0, and q, k and k_new repeat their latents. With records, k and v are both the records.
  HeadTensor q_latent;
  Batching batching;
  MaskRules rules;
  Scoring scoring;
  Scales scales;
  Rotary rotary;
  Scheduling scheduling;
  // This is null unless the call has such options. It points to the host, so that dense kernels need not fetch it all.
  const Sparsity* sparsity = nullptr;
};

// A call of append_kv. In its shape, `heads` equals `kv_heads`; its batching has no query fields.
struct AppendProblem {
  Shape shape;
  HeadTensor k;
  HeadTensor v;
  HeadTensor k_new;
  HeadTensor v_new;
  Batching batching;  // unused with `slots`
  IndexMatrix slots;  // [outer, token] of the new keys; scales then count `outer` as the sequence
  Factor k_scale;
  Factor v_scale;
  Rotary rotary;
  bool is_mla = false;  // MLA's one scale is reported as kv_scale
};

inline AppendProblem append_of(const Problem& problem) {
  return {.shape = problem.shape,
          .k = problem.k,
          .v = problem.v,
          .k_new = problem.k_new,
          .v_new = problem.v_new,
          .batching = problem.batching,
          .slots = {},
          .k_scale = problem.scales.k,
          .v_scale = problem.scales.v,
          .rotary = problem.rotary.keys == RotatedKeys::kNew ? problem.rotary : Rotary{},
          .is_mla = static_cast<bool>(problem.q_latent)};
}

// A call of apply_rotary. Positions are `rotary.positions_q`, else the token index.
struct RotaryProblem {
  int32_t heads = 0;
  int32_t dim = 0;
  HeadTensor x;
  HeadTensor out;
  Rotary rotary;
};

struct AttentionState {
  HeadTensor out;
  HeadTensor lse;
};

// A call of merge_states. The result may alias one of the states.
struct MergeProblem {
  int32_t heads = 0;
  int32_t dim = 0;
  std::span<const AttentionState> states;
  AttentionState result;
};

}  // namespace heedful::core

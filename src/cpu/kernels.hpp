// What is compiled once per instruction set, and the data that it works on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/records.hpp"
#include "core/sparsity.hpp"
#include "cpu/listed_keys.hpp"
#include "cpu/masking.hpp"

namespace heedful::cpu {

using core::overlap;

inline constexpr int kMaxDim = core::kLargestDim;
// Buffers and their rows are padded to whole cache lines, which are whole vectors in every instruction set.
inline constexpr int kLineBytes = 64;
inline constexpr int kLineFloats = kLineBytes / sizeof(float);
inline constexpr int kLineNumbers = kLineBytes / sizeof(uint16_t);  // in BF16
// Enough rows to hide the cost of converting K and V, and few enough for their queries and accumulators to stay in L2.
inline constexpr int kMaxBlockRows = 288;
inline constexpr int kMaxTileKeys = 128;
inline constexpr int kRecordChannels = core::kRecordLatent + core::kRecordBf16Channels;  // at most
// Rows per KV head for the banded kernel. With fewer, memory is the limit, and the few-rows kernel draws more from it.
inline constexpr int kMinBandedRows = 5;
inline constexpr int kMaxBandedRows = 16;
inline constexpr int kMinOneTileRows = 8;  // likewise, on AMX
// For the one-panel kernel. With fewer rows, its idle lanes cost more than it gains on the few-rows kernel.
inline constexpr int kMinOnePanelRows = 14;
inline constexpr int kSubtileChannels = 16;  // that kernel's dims are multiples of this
// Rows that lie a token apart defeat the hardware's prefetchers, so a loop that copies them asks this far ahead.
inline constexpr int kRowsAhead = 8;

HEEDFUL_RULE void prefetch_row(const void* row, int bytes) {
  for (int offset = 0; offset < bytes; offset += kLineBytes) __builtin_prefetch(static_cast<const char*>(row) + offset);
}

// The caller's flag, which may be null.
using Interrupt = const volatile int32_t*;

// Throws core::Error. It is not inline, so that no kernel compiles it for its own instruction set.
[[noreturn]] void fail_as_interrupted();

HEEDFUL_RULE void check_interrupt(Interrupt interrupt) {
  if (interrupt != nullptr && __atomic_load_n(interrupt, __ATOMIC_RELAXED) != 0) fail_as_interrupted();
}

// The type in which kernels get K and V.
HEEDFUL_RULE core::DType read_type(const core::Problem& problem) {
  return core::is_records(problem.v.dtype) ? problem.q.dtype : problem.v.dtype;
}

HEEDFUL_RULE bool has_ranges(const core::Problem& problem) {
  return problem.sparsity != nullptr && problem.sparsity->ranges;
}
HEEDFUL_RULE bool lists_vary_by_head(const core::Problem& problem) {
  return problem.sparsity != nullptr && problem.sparsity->lists.indices.strides[2] != 0;
}

// A sequence, and what the call has found that its tasks need not read.
struct Sequence : core::Sequence {
  int32_t index = 0;                           // in the caller's batch
  int32_t shared_keys = 0;                     // so many of its first keys are left to SharedPrefixes
  core::KeyRange ranged{0, core::kMaxTokens};  // No query's key range goes outside these.
  MaskSummaries masking{};
  const ListedKeys* listed = nullptr;  // It is set in a sequence of ListedQueries.

  // Those of `keys` that its own tasks may need.
  HEEDFUL_RULE core::VisibleKeys own(core::VisibleKeys keys) const {
    keys.window.begin = core::max(keys.window.begin, shared_keys);
    return overlap(keys, ranged);
  }

  // The keys that the rules and the key ranges show to a query.
  HEEDFUL_RULE core::VisibleKeys visible(const core::Problem& problem, int32_t query) const {
    if (has_ranges(problem)) return problem.sparsity->ranges.visible(problem.rules, rows, query, len_q, len_k);
    return core::visible_keys(problem.rules, core::query_position(problem.rules, query, len_q, len_k), len_k);
  }

  // The least range that holds the key ranges of the queries from `first` to `last`.
  HEEDFUL_RULE core::KeyRange enclosing_range(const core::Problem& problem, int32_t first, int32_t last) const {
    if (!has_ranges(problem)) return {0, len_k};
    core::KeyRange all{len_k, 0};
    for (int32_t query = first; query <= last; ++query) {
      const core::KeyRange range = problem.sparsity->ranges.at(core::query_token(rows, query), len_k);
      if (range.size() > 0) all = {core::min(all.begin, range.begin), core::max(all.end, range.end)};
    }
    return {core::min(all.begin, all.end), all.end};
  }
};

// A sequence has len_q x gqa_ratio rows for each KV head: the query heads that share it are adjacent rows.
struct RowPlace {
  int32_t query;
  int32_t head;
};

// The same rows of some adjacent KV heads of one sequence. There are several only if a panel holds all the rows.
struct Block {
  const core::Problem* problem = nullptr;
  const Sequence* sequence = nullptr;
  Interrupt interrupt = nullptr;
  std::byte* decoded_records = nullptr;  // has room for a tile of them, if the cache holds records
  int64_t first_row = 0;
  int32_t first_kv_head = 0;
  int32_t kv_heads = 0;
  int32_t rows = 0;  // per KV head; at most kMaxBlockRows in all

  HEEDFUL_RULE int32_t all_rows() const { return kv_heads * rows; }

  HEEDFUL_RULE RowPlace place(int32_t kv_head, int32_t row) const {
    const int32_t gqa_ratio = problem->shape.gqa_ratio();
    const int64_t index = first_row + row;
    return {static_cast<int32_t>(index / gqa_ratio), (kv_head * gqa_ratio) + static_cast<int32_t>(index % gqa_ratio)};
  }

  // In q, the output or the LSE.
  HEEDFUL_RULE void* row_of(const core::HeadTensor& tensor, RowPlace at) const {
    return tensor.row(sequence->rows.outer, sequence->rows.start + at.query, at.head);
  }

  HEEDFUL_RULE int32_t position(int32_t row) const {
    return core::query_position(problem->rules, place(0, row).query, sequence->len_q, sequence->len_k);
  }

  // It holds the keys that some row from `first` to `last` sees.
  HEEDFUL_RULE core::VisibleKeys reach(int32_t first, int32_t last) const {
    return overlap(
        sequence->own(core::reachable_keys(problem->rules, position(first), position(last), sequence->len_k)),
        sequence->enclosing_range(*problem, place(0, first).query, place(0, last).query));
  }

  // Of the rows from `first` to `last`, in so many KV heads.
  HEEDFUL_RULE Masking masking(int32_t kv_head, int32_t heads, int32_t first, int32_t last) const {
    const int32_t gqa_ratio = problem->shape.gqa_ratio();
    return {summary(kv_head, heads, first, last),
            {core::block_mask_of(*problem), sequence->index, kv_head * gqa_ratio, heads * gqa_ratio,
             place(0, first).query, place(0, last).query}};
  }
  HEEDFUL_RULE Masking masking() const { return masking(first_kv_head, kv_heads, 0, rows - 1); }

  HEEDFUL_RULE MaskSummary summary(int32_t kv_head, int32_t heads, int32_t first, int32_t last) const {
    const MaskSummaries& summaries = sequence->masking;
    if (summaries.rows == nullptr) return MaskSummary::unknown(problem->scoring.mask || problem->scoring.bias);
    MaskSummary all = MaskSummary::empty(sequence->len_k);
    for (int32_t head = kv_head; head < kv_head + heads; ++head) {
      for (int32_t row = first; row <= last; ++row) {
        const RowPlace at = place(head, row);
        all.add(summaries.at(at.head, at.query));
      }
    }
    return all;
  }
};

// The softmaxes of a block's rows over some keys, KV head by KV head. A row is its accumulator, the sum of
// exp(score - row_max) x value, then a cache line that holds the two numbers of a core::SoftmaxState.
template <class Real>
struct RowStates {
  Real* data;
  int64_t padded_dim;

  HEEDFUL_RULE RowStates(Real* storage, int dim_v) : data(storage), padded_dim(core::round_up(dim_v, kLineFloats)) {}
  HEEDFUL_RULE int64_t stride() const { return padded_dim + kLineFloats; }
  HEEDFUL_RULE Real* values(int64_t row) const { return data + (row * stride()); }
  HEEDFUL_RULE RowStates from(int64_t row) const { return {values(row), static_cast<int>(padded_dim)}; }
  HEEDFUL_RULE Real& row_max(int64_t row) const { return values(row)[padded_dim]; }
  HEEDFUL_RULE Real& row_sum(int64_t row) const { return values(row)[padded_dim + 1]; }
};

// One row of channels, rotated, divided and rounded once, in that order.
struct RowTransfer {
  const void* from = nullptr;
  void* to = nullptr;  // may be `from`
  core::DType from_type = core::DType::kAbsent;
  core::DType to_type = core::DType::kAbsent;
  int32_t dim = 0;
  const core::Rotary* rotary = nullptr;  // null: no rotation
  int32_t position = 0;
  float divisor = 1.0F;
};

struct BlockKernel {
  const char* name;
  int32_t panel_rows;         // a block of several queries starts at a multiple of this, in its row of squares
  int32_t row_multiple;       // each KV head's rows take the room of a multiple of this
  int32_t block_rows;         // the most rows of a block, over all its KV heads
  int32_t held_keys;          // the keys that it takes through all those heads before it goes on
  int32_t memory_bound_rows;  // with at most this many rows per KV head, it waits on memory
  size_t scratch_bytes;       // aligned to a cache line, zeroed before its first use, and used by no other kernel
  // Writes the states of the block's rows over those of `keys` that they see.
  void (*attend)(const Block& block, core::KeyRange keys, void* scratch, RowStates<float> states);
};

// `Kernel` is a class of one instruction set, whose members are its scratch memory.
template <class Kernel>
constexpr BlockKernel block_kernel(const char* name) {
  return {name,
          Kernel::kPanelRows,
          Kernel::kRowMultiple,
          Kernel::kBlockRows,
          Kernel::kHeldKeys,
          Kernel::kMemoryBoundRows,
          sizeof(Kernel),
          [](const Block& block, core::KeyRange keys, void* scratch, RowStates<float> states) {
            static_cast<Kernel*>(scratch)->attend(block, keys, states);
          }};
}

// A kernel that takes sequences with from `min_rows` to its panel's rows per KV head, in place of the other two.
struct MiddleKernel {
  const BlockKernel* kernel = nullptr;
  int32_t min_rows = 0;
};

struct Kernels {
  int32_t few_rows;  // a sequence with at most this many rows per KV head goes to `for_few_rows`
  const BlockKernel* for_few_rows;
  const BlockKernel* for_many_rows;
  MiddleKernel for_middle_rows{};

  // The float side of these two has room for `count` rounded up to kLineFloats.
  void (*load_floats)(const void* from, core::DType type, int64_t stride, int count, float* to);
  void (*store_floats)(const float* from, float factor, int count, void* to, core::DType type);
  // total = total x old_weight + partial x new_weight
  void (*merge_row)(double* total, double old_weight, const float* partial, double new_weight, int count);
  void (*transfer_row)(const RowTransfer& transfer);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
extern const BlockKernel kOnePanel;
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
}
// A kBf16ManyRows is only for the types that BF16 holds exactly.
namespace avx512_bf16 {
extern const Kernels kKernels;
extern const BlockKernel kBf16ManyRows;
extern const BlockKernel kBandedRows;
}  // namespace avx512_bf16
namespace amx {
extern const BlockKernel kBf16ManyRows;
extern const BlockKernel kOneTile;
inline constexpr int32_t kFewRows = 8;  // tiles already pay at fewer rows than vectors do
}  // namespace amx

}  // namespace heedful::cpu

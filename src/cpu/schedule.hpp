// Divides a call into tasks for the threads.
//
// Only the way in which a sequence's keys are split affects the bits of its result, and that depends on the sequence
// and its shared keys alone. How rows and heads are grouped, and whether one thread runs a block's splits or several
// do, is then free to follow the batch and the thread count.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/index_data.hpp"
#include "cpu/kernels.hpp"

namespace heedful::cpu {

// A block with so many rows hides the cost of converting K and V.
inline constexpr int32_t kMinBlockRows = 96;

// For each KV head.
inline int64_t row_count(const core::Shape& shape, int32_t len_q) { return int64_t{len_q} * shape.gqa_ratio(); }

double cost_of(const core::Shape& shape, double kv_heads, double rows, double keys);

// A sequence's reachable keys, in splits of equal size. Each has a softmax of its own; they are combined in order.
class KeySplits {
 public:
  KeySplits(const core::Problem& problem, const Sequence& sequence);

  int32_t count() const { return count_; }
  // A split may span the gap between the sink tokens and the window.
  core::KeyRange operator[](int32_t split) const;

 private:
  int32_t nth_key(int32_t n) const;

  core::VisibleKeys reach_;
  int32_t keys_ = 0;
  int32_t split_keys_ = 0;
  int32_t count_ = 0;
};

// The keys that a block's kernel visits.
class VisitedKeys {
 public:
  VisitedKeys(const core::VisibleKeys& reach, const Masking& masking) : reach_(reach), masking_(masking) {}
  explicit VisitedKeys(const Block& block) : VisitedKeys(block.reach(0, block.rows - 1), block.masking()) {}

  int32_t count(core::KeyRange keys) const {
    return masking_.count_shown(overlap(reach_.sinks, keys)) + masking_.count_shown(overlap(reach_.window, keys));
  }

 private:
  core::VisibleKeys reach_;
  Masking masking_;
};

// A block whose splits are tasks of their own. Their partials wait in a shared buffer until all have ended.
struct SpreadBlock {
  Block block;
  int32_t splits = 0;
  size_t first_float = 0;
  size_t partial_floats = 0;
};

struct RowRange {
  int32_t first;
  int32_t count;
};

// A task that combines some of a block's rows. The partials lie in other cores' caches, so one thread would be slow to
// combine a whole block.
struct Combine {
  int32_t spread;  // an index into Schedule::spreads
  RowRange rows;   // counted over all the block's KV heads
};

struct Task {
  static constexpr int32_t kWhole = -1;

  Block block;
  double cost = 0;
  int32_t spread = kWhole;  // an index into Schedule::spreads
  int32_t split = 0;        // if spread: which split of the sequence,
  int32_t partial = 0;      // and which of those that the block sees
};

struct Schedule {
  int32_t threads = 1;
  std::vector<Task> tasks;  // the longest first
  std::vector<SpreadBlock> spreads;
  std::vector<Combine> combines;  // after all tasks
  size_t spread_floats = 0;
};

const BlockKernel& kernel_for(const Kernels& kernels, const core::Shape& shape, int32_t len_q);

Schedule make_schedule(const Kernels& kernels, const core::Problem& problem, Sequences sequences);

}  // namespace heedful::cpu

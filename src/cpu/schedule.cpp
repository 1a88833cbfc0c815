#include "cpu/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "cpu/threads.hpp"

namespace heedful::cpu {
namespace {

// A sequence on its own should give this many tasks, to fill a large machine, counting on blocks of kMinBlockRows,
constexpr int64_t kWantedTasks = 128;
// and on splits of this many keys, the fewest that hide the cost of starting and combining one, which grows with rows.
constexpr int32_t kMinSplitKeys = 512;
constexpr int32_t kMinSplitKeysOfManyRows = 2048;
// Partials are combined in double precision, so this bounds the rounding error of FP32 sums at any length.
constexpr int32_t kMaxSplitKeys = 8192;

// With this many tasks each, threads finish at nearly the same time.
constexpr double kTasksPerThread = 8;
// Past this many floats of waiting partials, blocks are no longer spread.
constexpr size_t kMaxSpreadFloats = size_t{4} << 20;
// A combine task reads about this many floats, which takes a few microseconds.
constexpr size_t kCombineFloats = 8192;
// The limit on a tile of K and V, over all the heads of a block. Two tiles must fit in L2.
constexpr int kMaxTileBytes = 512 << 10;

class Scheduler {
 public:
  Scheduler(const Kernels& kernels, const core::Problem& problem, Sequences sequences)
      : kernels_(kernels), problem_(problem), sequences_(sequences) {}

  Schedule make() && {
    double total = 0;
    for (const Sequence& sequence : sequences_) total += sequence_cost(sequence);
    schedule_.threads = threads_for(total);
    if (schedule_.threads > 1) grain_ = total / (schedule_.threads * kTasksPerThread);
    for (const Sequence& sequence : sequences_) {
      if (sequence.len_q > 0) add_sequence(sequence);
    }
    if (schedule_.threads > 1) std::ranges::stable_sort(schedule_.tasks, std::greater{}, &Task::cost);
    return std::move(schedule_);
  }

 private:
  // The rules change little from one query to the next, so the middle one is typical. Key ranges and a block mask are
  // sampled throughout.
  double typical_keys(const Sequence& sequence) const {
    constexpr int32_t kSampleQueries = 64;
    const int32_t len_q = sequence.len_q;
    if (problem_.sparsity == nullptr) return keys_of(sequence, len_q / 2, 0);
    const int64_t samples = core::ceil_div(len_q, kSampleQueries);
    double keys = 0;
    for (int64_t sample = 0; sample < samples; ++sample) {
      const auto query = static_cast<int32_t>(((2 * sample) + 1) * len_q / (2 * samples));
      keys += keys_of(sequence, query, static_cast<int32_t>(sample % problem_.shape.heads));
    }
    return keys / static_cast<double>(samples);
  }

  int32_t keys_of(const Sequence& sequence, int32_t query, int32_t head) const {
    const core::VisibleKeys keys = sequence.own(sequence.visible(problem_, query));
    const core::BlockMask* const mask = core::block_mask_of(problem_);
    if (mask == nullptr) return keys.sinks.size() + keys.window.size();
    const Masking masking{MaskSummary::unknown(false), {mask, sequence.index, head, 1, query, query}};
    return VisitedKeys(keys, masking).count({0, sequence.len_k});
  }

  double sequence_cost(const Sequence& sequence) const {
    if (sequence.len_q == 0) return 0;
    const auto rows = static_cast<double>(row_count(problem_.shape, sequence.len_q));
    return cost_of(problem_.shape, problem_.shape.kv_heads, rows, typical_keys(sequence));
  }

  // Heads are read together only where a token's are adjacent, and where they are given the same keys.
  int32_t max_heads(const BlockKernel& kernel, int32_t rows) const {
    const core::Shape& shape = problem_.shape;
    if (problem_.k.head_stride != shape.dim || problem_.v.head_stride != shape.dim_v) return 1;
    const core::BlockMask* const mask = core::block_mask_of(problem_);
    if (lists_vary_by_head(problem_) || (mask != nullptr && mask->varies_by_head())) return 1;
    const int bytes =
        (shape.dim * core::element_bytes(problem_.k.dtype)) + (shape.dim_v * core::element_bytes(problem_.v.dtype));
    const int32_t padded_rows = core::round_up(rows, kernel.row_multiple);
    return std::clamp(kMaxTileBytes / kernel.held_keys / std::max(bytes, 1), 1, kernel.block_rows / padded_rows);
  }

  // How many threads one split of a sequence must keep busy, where `fraction` of it makes a task of the right size.
  static double threads_for_split(double fraction) {
    constexpr double kRoundingMargin = 1.001;
    return kRoundingMargin / (fraction * kTasksPerThread);
  }

  // Half of each token is read at little more than two thirds of the speed of the whole. So where memory is the limit,
  // heads are divided only for threads that would otherwise have no task at all.
  double wanted_heads(const BlockKernel& kernel, int32_t rows, double fraction) const {
    const double heads = problem_.shape.kv_heads;
    if (rows > kernel.memory_bound_rows) return fraction * heads;
    return std::ceil(heads / std::max(std::floor(threads_for_split(fraction)), 1.0));
  }

  // The size of the fewest equal pieces of `count` that are at most `upper`, and if possible at most `wanted`.
  static int32_t even_size(int64_t count, double wanted, int32_t lower, int32_t upper) {
    const auto limit = static_cast<int64_t>(std::clamp<double>(wanted, lower, upper));
    return static_cast<int32_t>(core::ceil_div(count, core::ceil_div(count, limit)));
  }

  // This serves a KV head with more than a panel of rows. A block has under kMinBlockRows only for threads that would
  // otherwise idle.
  int32_t rows_per_block(int32_t panel, int32_t len_q, double fraction) const {
    const core::Shape& shape = problem_.shape;
    const int64_t rows = row_count(shape, len_q);
    const int64_t panels = core::ceil_div<int64_t>(rows, panel);
    const double wanted = fraction * shape.kv_heads * static_cast<double>(panels);
    const int32_t usual = panel * even_size(panels, wanted, kMinBlockRows / panel, kMaxBlockRows / panel);

    const int64_t threads = std::max<int64_t>(static_cast<int64_t>(threads_for_split(fraction)) / shape.kv_heads, 1);
    // The keys that a panel's rows see between them affect their bits, but a lone query's rows all see the same.
    const int64_t multiple = len_q == 1 ? kLineFloats : panel;
    return static_cast<int32_t>(std::min<int64_t>(usual, core::round_up(core::ceil_div(rows, threads), multiple)));
  }

  // A block ends with its row of squares. A panel across two would visit the squares of both, and have to mask them.
  int64_t end_of_squares(int64_t row) const {
    const core::BlockMask* const mask = core::block_mask_of(problem_);
    if (mask == nullptr) return std::numeric_limits<int64_t>::max();
    return core::round_up(row + 1, row_count(problem_.shape, mask->block_size));
  }

  void add_sequence(const Sequence& sequence) {
    const core::Shape& shape = problem_.shape;
    const KeySplits splits(problem_, sequence);
    const int64_t rows = row_count(shape, sequence.len_q);
    // The fraction of one split of the sequence that makes a task of the right size.
    const double fraction = grain_ * std::max(splits.count(), 1) / sequence_cost(sequence);

    int32_t block_heads = 1;
    int32_t block_rows = 0;
    const BlockKernel& kernel = kernel_for(kernels_, shape, sequence.len_q);
    if (rows <= kernel.panel_rows) {
      block_rows = static_cast<int32_t>(rows);
      block_heads =
          even_size(shape.kv_heads, wanted_heads(kernel, block_rows, fraction), 1, max_heads(kernel, block_rows));
    } else {
      block_rows = rows_per_block(kernel.panel_rows, sequence.len_q, fraction);
    }

    for (int64_t head = 0; head < shape.kv_heads; head += block_heads) {
      for (int64_t row = 0, end = 0; row < rows; row = end) {
        end = std::min({row + block_rows, end_of_squares(row), rows});
        add_block({.problem = &problem_,
                   .sequence = &sequence,
                   .first_row = row,
                   .first_kv_head = static_cast<int32_t>(head),
                   .kv_heads = static_cast<int32_t>(std::min<int64_t>(block_heads, shape.kv_heads - head)),
                   .rows = static_cast<int32_t>(end - row)},
                  splits);
      }
    }
  }

  void add_block(const Block& block, const KeySplits& splits) {
    const VisitedKeys visited(block);
    const auto cost = [&](core::KeyRange keys) {
      return cost_of(problem_.shape, block.kv_heads, block.rows, visited.count(keys));
    };
    const double whole_cost = cost({0, block.sequence->len_k});

    SpreadBlock spread{.block = block, .first_float = schedule_.spread_floats};
    spread.partial_floats = RowStates<float>(nullptr, problem_.shape.dim_v).stride() * block.all_rows();
    if (whole_cost > grain_) {
      for (int32_t split = 0; split < splits.count(); ++split)
        spread.splits += visited.count(splits[split]) > 0 ? 1 : 0;
    }
    const size_t floats = spread.first_float + (spread.splits * spread.partial_floats);
    if (spread.splits < 2 || floats > kMaxSpreadFloats) {
      schedule_.tasks.push_back({block, whole_cost});
      return;
    }
    const auto spread_index = static_cast<int32_t>(schedule_.spreads.size());
    for (int32_t split = 0, partial = 0; split < splits.count(); ++split) {
      if (visited.count(splits[split]) == 0) continue;
      schedule_.tasks.push_back({block, cost(splits[split]), spread_index, split, partial++});
    }
    schedule_.spreads.push_back(spread);
    schedule_.spread_floats = floats;
    add_combines(spread_index);
  }

  void add_combines(int32_t spread_index) {
    const SpreadBlock& spread = schedule_.spreads[spread_index];
    const int32_t rows = spread.block.all_rows();
    const auto combines = static_cast<int32_t>(core::ceil_div(spread.splits * spread.partial_floats, kCombineFloats));
    const int32_t each = core::ceil_div(rows, combines);
    for (int32_t first = 0; first < rows; first += each) {
      schedule_.combines.push_back({spread_index, {first, std::min(each, rows - first)}});
    }
  }

  const Kernels& kernels_;
  const core::Problem& problem_;
  Sequences sequences_;
  double grain_ = std::numeric_limits<double>::infinity();  // the cost that a task should not exceed
  Schedule schedule_;
};

}  // namespace

// Reading a key costs about as much as a few more rows, and starting and ending a row as much as some more keys.
double cost_of(const core::Shape& shape, double kv_heads, double rows, double keys) {
  return kv_heads * (rows + 4) * (keys + kElementCost) * (shape.dim + shape.dim_v + kElementCost);
}

KeySplits::KeySplits(const core::Problem& problem, const Sequence& sequence)
    : reach_(sequence.own(core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k))),
      keys_(reach_.sinks.size() + reach_.window.size()) {
  if (keys_ == 0) return;
  const core::Scheduling& scheduling = problem.scheduling;
  int64_t splits = scheduling.splits_per_sequence ? scheduling.splits_per_sequence[sequence.index] : scheduling.splits;
  if (splits == 0) {
    int64_t row_blocks = core::ceil_div<int64_t>(row_count(problem.shape, sequence.len_q), kMinBlockRows);
    const int32_t max_splits = keys_ / (row_blocks > 1 ? kMinSplitKeysOfManyRows : kMinSplitKeys);
    // The other queries of its sequence fill the machine too.
    if (sequence.listed != nullptr) row_blocks *= sequence.listed->sequence().len_q;
    splits = std::min<int64_t>(core::ceil_div(kWantedTasks, row_blocks * problem.shape.kv_heads), max_splits);
  }
  splits = std::max<int64_t>(splits, core::ceil_div(keys_, kMaxSplitKeys));
  split_keys_ = core::round_up(static_cast<int32_t>(core::ceil_div<int64_t>(keys_, splits)), kLineFloats);
  count_ = core::ceil_div(keys_, split_keys_);
}

core::KeyRange KeySplits::operator[](int32_t split) const {
  const int32_t first = split * split_keys_;
  return {nth_key(first), nth_key(first + std::min(split_keys_, keys_ - first) - 1) + 1};
}

int32_t KeySplits::nth_key(int32_t n) const {
  const int32_t sinks = reach_.sinks.size();
  return n < sinks ? reach_.sinks.begin + n : reach_.window.begin + (n - sinks);
}

const BlockKernel& kernel_for(const Kernels& kernels, const core::Shape& shape, int32_t len_q) {
  const int64_t rows = row_count(shape, len_q);
  const MiddleKernel& middle = kernels.for_middle_rows;
  if (middle.kernel != nullptr && rows >= middle.min_rows && rows <= middle.kernel->panel_rows) return *middle.kernel;
  return *(rows <= kernels.few_rows ? kernels.for_few_rows : kernels.for_many_rows);
}

Schedule make_schedule(const Kernels& kernels, const core::Problem& problem, Sequences sequences) {
  return Scheduler(kernels, problem, sequences).make();
}

}  // namespace heedful::cpu

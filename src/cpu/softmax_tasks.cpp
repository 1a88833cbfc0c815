#include "cpu/softmax_tasks.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <map>
#include <memory>
#include <new>

#include "core/error.hpp"
#include "core/softmax_state.hpp"
#include "cpu/threads.hpp"

namespace heedful::cpu {
namespace {

// Zeroed memory on a cache line. A large calloc touches no page until it is used.
class Buffer {
 public:
  void* at_least(size_t bytes) {
    if (bytes > bytes_) {
      size_t room = bytes + kLineBytes;
      void* start = std::calloc(room, 1);
      if (start == nullptr) throw std::bad_alloc();
      memory_.reset(start);
      aligned_ = std::align(kLineBytes, bytes, start, room);
      bytes_ = bytes;
    }
    return aligned_;
  }

 private:
  std::unique_ptr<void, decltype(&std::free)> memory_{nullptr, &std::free};
  void* aligned_ = nullptr;
  size_t bytes_ = 0;
};

constexpr size_t kMaxStateNumbers = size_t{kMaxBlockRows} * (kMaxDim + kLineFloats);
constexpr size_t kMaxDecodedBytes = sizeof(float) * kMaxTileKeys * kRecordChannels;

// A thread keeps these between calls: fresh pages would cost a small call more than its arithmetic.
struct ThreadMemory {
  std::map<const BlockKernel*, Buffer> scratch;
  Buffer states;
  Buffer totals;
  Buffer decoded_records;
  Buffer spread_states;  // of the calls that this thread makes
};
thread_local ThreadMemory thread_memory;

// Combines the first `rows` rows of each partial, in the order given.
class Combiner {
 public:
  Combiner(const Kernels& kernels, int rows, int dim)
      : kernels_(kernels),
        rows_(rows),
        dim_(dim),
        totals_(static_cast<double*>(thread_memory.totals.at_least(kMaxStateNumbers * sizeof(double))), dim_) {
    std::fill_n(totals_.data, rows_ * totals_.stride(), 0.0);
    for (int row = 0; row < rows_; ++row) totals_.row_max(row) = -std::numeric_limits<double>::infinity();
  }

  void add(RowStates<float> partial) const {
    for (int row = 0; row < rows_; ++row) {
      const auto before = static_cast<float>(totals_.row_max(row));
      const float largest = std::max(before, partial.row_max(row));
      const double old_weight = core::relative_weight(before, largest);
      const double new_weight = core::relative_weight(partial.row_max(row), largest);
      kernels_.merge_row(totals_.values(row), old_weight, partial.values(row), new_weight, dim_);
      totals_.row_sum(row) = (totals_.row_sum(row) * old_weight) + (partial.row_sum(row) * new_weight);
      totals_.row_max(row) = largest;
    }
  }

  void write(RowStates<float> combined) const {
    std::transform(totals_.data, totals_.values(rows_), combined.data, [](double x) { return static_cast<float>(x); });
  }

 private:
  const Kernels& kernels_;
  int rows_;
  int dim_;
  RowStates<double> totals_;
};

float* spread_memory(const Schedule& schedule) {
  return static_cast<float*>(thread_memory.spread_states.at_least(schedule.spread_floats * sizeof(float)));
}

class TaskRunner {
 public:
  TaskRunner(const Kernels& kernels, const core::Problem& problem, const Schedule& schedule, Interrupt interrupt,
             const FinishRows& finish)
      : kernels_(kernels),
        problem_(problem),
        schedule_(schedule),
        interrupt_(interrupt),
        finish_(finish),
        spread_states_(spread_memory(schedule)) {}

  void run() const {
    run_tasks(std::ssize(schedule_.tasks), schedule_.threads, [this](int64_t index) {
      const Task& task = schedule_.tasks[index];
      if (task.spread == Task::kWhole) {
        run_whole(task.block);
      } else {
        run_split(task);
      }
    });
    run_tasks(std::ssize(schedule_.combines), schedule_.threads,
              [this](int64_t index) { combine(schedule_.combines[index]); });
  }

 private:
  RowStates<float> own_states() const {
    return {static_cast<float*>(thread_memory.states.at_least(kMaxStateNumbers * sizeof(float))), problem_.shape.dim_v};
  }

  void run_kernel(Block block, core::KeyRange keys, RowStates<float> states) const {
    block.interrupt = interrupt_;
    if (core::is_records(problem_.v.dtype))
      block.decoded_records = static_cast<std::byte*>(thread_memory.decoded_records.at_least(kMaxDecodedBytes));
    const BlockKernel& kernel = kernel_for(kernels_, problem_.shape, block.sequence->len_q);
    kernel.attend(block, keys, thread_memory.scratch[&kernel].at_least(kernel.scratch_bytes), states);
  }

  void run_whole(const Block& block) const {
    const KeySplits splits(problem_, *block.sequence);
    const VisitedKeys visited(block);
    const auto next_split = [&](int32_t split) {
      while (split < splits.count() && visited.count(splits[split]) == 0) ++split;
      return split;
    };
    const RowStates<float> states = own_states();
    const int32_t first = next_split(0);
    run_kernel(block, first < splits.count() ? splits[first] : core::KeyRange{}, states);
    // Combining a lone split would change no bit of it.
    if (int32_t split = next_split(first + 1); split < splits.count()) {
      const Combiner combiner(kernels_, block.all_rows(), problem_.shape.dim_v);
      combiner.add(states);
      for (; split < splits.count(); split = next_split(split + 1)) {
        run_kernel(block, splits[split], states);
        combiner.add(states);
      }
      combiner.write(states);
    }
    finish_rows(block, {0, block.all_rows()}, states);
  }

  RowStates<float> spread_states(const SpreadBlock& spread, int32_t partial) const {
    return {spread_states_ + spread.first_float + (partial * spread.partial_floats), problem_.shape.dim_v};
  }

  void run_split(const Task& task) const {
    const Block& block = task.block;
    run_kernel(block, KeySplits(problem_, *block.sequence)[task.split],
               spread_states(schedule_.spreads[task.spread], task.partial));
  }

  void combine(const Combine& task) const {
    const SpreadBlock& spread = schedule_.spreads[task.spread];
    const Combiner combiner(kernels_, task.rows.count, problem_.shape.dim_v);
    for (int32_t partial = 0; partial < spread.splits; ++partial)
      combiner.add(spread_states(spread, partial).from(task.rows.first));
    combiner.write(own_states());
    finish_rows(spread.block, task.rows, own_states());
  }

  // `states` start with the first of `rows`.
  void finish_rows(const Block& block, RowRange rows, RowStates<float> states) const {
    for (int32_t done = 0; done < rows.count;) {
      const auto [head, first] = std::div(rows.first + done, block.rows);
      const int32_t count = std::min(block.rows - first, rows.count - done);
      finish_(block, block.first_kv_head + head, {first, count}, states.from(done));
      done += count;
    }
  }

  const Kernels& kernels_;
  const core::Problem& problem_;
  const Schedule& schedule_;
  Interrupt interrupt_;
  const FinishRows& finish_;
  float* spread_states_;
};

}  // namespace

void fail_as_interrupted() {
  core::fail(HEEDFUL_INTERRUPTED, "interrupt: it was set, so the output and the LSE are unfinished");
}

SoftmaxTasks::SoftmaxTasks(const Kernels& kernels, const core::Problem& problem, Sequences sequences,
                           Interrupt interrupt)
    : kernels_(kernels),
      problem_(problem),
      interrupt_(interrupt),
      schedule_(make_schedule(kernels, problem, sequences)) {
  spread_memory(schedule_);
}

void SoftmaxTasks::run(const FinishRows& finish) const {
  TaskRunner(kernels_, problem_, schedule_, interrupt_, finish).run();
}

}  // namespace heedful::cpu

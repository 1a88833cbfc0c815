// One attention call: check, append, run the tasks, combine their partials and write the rows.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <new>
#include <vector>

#include "core/error.hpp"
#include "core/softmax_state.hpp"
#include "cpu/operations.hpp"
#include "cpu/schedule.hpp"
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

// A thread keeps these between calls: fresh pages would cost a small call more than its arithmetic.
struct ThreadMemory {
  std::map<const BlockKernel*, Buffer> scratch;
  Buffer states;
  Buffer totals;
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

class Attention {
 public:
  Attention(const Kernels& kernels, const core::Problem& problem, Sequences sequences, Interrupt interrupt)
      : kernels_(kernels),
        problem_(problem),
        sequences_(sequences),
        interrupt_(interrupt),
        schedule_(make_schedule(kernels, problem, sequences)),
        spread_states_(
            static_cast<float*>(thread_memory.spread_states.at_least(schedule_.spread_floats * sizeof(float)))) {}

  void run() {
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
    for (const core::Sequence& sequence : sequences_) {
      const core::TokenSpan& rows = sequence.rows;
      write_empty({rows.outer, rows.start + sequence.len_q, rows.count - sequence.len_q});
    }
    write_empty(core::trailing_rows(problem_.batching));
  }

 private:
  RowStates<float> own_states() const {
    return {static_cast<float*>(thread_memory.states.at_least(kMaxStateNumbers * sizeof(float))), problem_.shape.dim_v};
  }

  void run_kernel(Block block, core::KeyRange keys, RowStates<float> states) const {
    block.interrupt = interrupt_;
    const BlockKernel& kernel = kernel_for(kernels_, problem_.shape, block.sequence->len_q);
    kernel.attend(block, keys, thread_memory.scratch[&kernel].at_least(kernel.scratch_bytes), states);
  }

  void run_whole(const Block& block) const {
    const KeySplits splits(problem_, block.sequence_index, *block.sequence);
    const core::VisibleKeys reach = block.reach(0, block.rows - 1);
    const int32_t keys = count_within(reach, {0, block.sequence->len_k});
    const RowStates<float> states = own_states();
    int32_t split = 0;
    while (split < splits.count() && count_within(reach, splits[split]) == 0) ++split;
    const core::KeyRange first = keys > 0 ? splits[split] : core::KeyRange{};
    run_kernel(block, first, states);
    // Combining a lone split would change no bit of it.
    if (count_within(reach, first) < keys) {
      const Combiner combiner(kernels_, block.all_rows(), problem_.shape.dim_v);
      combiner.add(states);
      while (++split < splits.count()) {
        if (count_within(reach, splits[split]) == 0) continue;
        run_kernel(block, splits[split], states);
        combiner.add(states);
      }
      combiner.write(states);
    }
    write_rows(block, {0, block.all_rows()}, states);
  }

  RowStates<float> spread_states(const SpreadBlock& spread, int32_t partial) const {
    return {spread_states_ + spread.first_float + (partial * spread.partial_floats), problem_.shape.dim_v};
  }

  void run_split(const Task& task) const {
    const Block& block = task.block;
    run_kernel(block, KeySplits(problem_, block.sequence_index, *block.sequence)[task.split],
               spread_states(schedule_.spreads[task.spread], task.partial));
  }

  void combine(const Combine& task) const {
    const SpreadBlock& spread = schedule_.spreads[task.spread];
    const Combiner combiner(kernels_, task.rows.count, problem_.shape.dim_v);
    for (int32_t partial = 0; partial < spread.splits; ++partial)
      combiner.add(spread_states(spread, partial).from(task.rows.first));
    combiner.write(own_states());
    write_rows(spread.block, task.rows, own_states());
  }

  float sink_logit(int32_t head) const {
    const core::FloatMatrix& logits = problem_.scoring.sink_logits;
    if (!logits) return -core::kInfinity;
    const int64_t offset = logits.offset(0, head) * core::element_bytes(logits.dtype);
    std::array<float, kLineFloats> logit{};
    kernels_.load_floats(static_cast<const std::byte*>(logits.data) + offset, logits.dtype, 1, 1, logit.data());
    return logit[0];
  }

  void write_lse(int32_t outer, int32_t token, int32_t head, float lse) const {
    if (problem_.lse) std::memcpy(problem_.lse.row(outer, token, head), &lse, sizeof lse);
  }

  // `states` start with the first of `rows`.
  void write_rows(const Block& block, RowRange rows, RowStates<float> states) const {
    for (int32_t done = 0; done < rows.count;) {
      const auto [head, first] = std::div(rows.first + done, block.rows);
      const int32_t count = std::min(block.rows - first, rows.count - done);
      write_head_rows(block, block.first_kv_head + head, {first, count}, states.from(done));
      done += count;
    }
  }

  void write_head_rows(const Block& block, int32_t kv_head, RowRange rows, RowStates<float> states) const {
    const core::TokenSpan& span = block.sequence->rows;
    const float scale =
        problem_.scales.v.at(block.sequence_index, kv_head) * problem_.scales.out.at(block.sequence_index, kv_head);
    for (int32_t index = 0; index < rows.count; ++index) {
      const int32_t row = rows.first + index;
      if (index + kRowsAhead < rows.count) {
        prefetch_row(block.row_of(problem_.out, block.place(kv_head, row + kRowsAhead)), out_row_bytes());
      }
      const auto [query, head] = block.place(kv_head, row);
      const core::RowResult result = core::finish_row({states.row_max(index), states.row_sum(index)}, sink_logit(head));
      void* out = problem_.out.row(span.outer, span.start + query, head);
      if (states.row_sum(index) == 0.0F) {
        clear(out);
      } else {
        kernels_.store_floats(states.values(index), result.factor * scale, problem_.shape.dim_v, out,
                              problem_.out.dtype);
      }
      write_lse(span.outer, span.start + query, head, result.lse);
    }
  }

  int out_row_bytes() const { return problem_.shape.dim_v * core::element_bytes(problem_.out.dtype); }

  void clear(void* out_row) const { std::memset(out_row, 0, out_row_bytes()); }

  void write_empty(core::TokenSpan rows) const {
    for (int32_t token = rows.start; token < rows.start + rows.count; ++token) {
      for (int32_t head = 0; head < problem_.shape.heads; ++head) {
        clear(problem_.out.row(rows.outer, token, head));
        write_lse(rows.outer, token, head, core::finish_row({}, sink_logit(head)).lse);
      }
    }
  }

  const Kernels& kernels_;
  const core::Problem& problem_;
  Sequences sequences_;
  Interrupt interrupt_;
  Schedule schedule_;
  float* spread_states_;
};

}  // namespace

void fail_as_interrupted() {
  core::fail(HEEDFUL_INTERRUPTED, "interrupt: it was set, so the output and the LSE are unfinished");
}

void attend(const Kernels& kernels, const core::Problem& problem, Interrupt interrupt) {
  const std::vector<core::Sequence> sequences = resolve_sequences(problem.batching);
  check_reads(problem, sequences);
  Attention attention(kernels, problem, sequences, interrupt);
  if (problem.k_new) append_to_sequences(kernels, core::append_of(problem), sequences);
  attention.run();
}

}  // namespace heedful::cpu

// One attention call: check, find what need not be read, append, run the tasks and write the rows.
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include "core/softmax_state.hpp"
#include "cpu/listed_queries.hpp"
#include "cpu/mask_scan.hpp"
#include "cpu/operations.hpp"
#include "cpu/shared_prefixes.hpp"
#include "cpu/softmax_tasks.hpp"

namespace heedful::cpu {
namespace {

// Turns softmax states into the output and the LSE.
class Output {
 public:
  Output(const Kernels& kernels, const core::Problem& problem, const SharedPrefixes* shared)
      : kernels_(kernels), problem_(problem), shared_(shared) {}

  void write_rows(const Block& block, int32_t kv_head, RowRange rows, RowStates<float> states) const {
    const core::TokenSpan& span = block.sequence->rows;
    const float scale =
        problem_.scales.v.at(block.sequence->index, kv_head) * problem_.scales.out.at(block.sequence->index, kv_head);
    for (int32_t index = 0; index < rows.count; ++index) {
      const int32_t row = rows.first + index;
      if (index + kRowsAhead < rows.count) {
        prefetch_row(block.row_of(problem_.out, block.place(kv_head, row + kRowsAhead)), out_row_bytes());
      }
      const auto [query, head] = block.place(kv_head, row);
      if (block.sequence->shared_keys > 0) shared_->add_to(states.from(index), block.sequence->index, {query, head});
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

  void write_empty(core::TokenSpan rows) const {
    for (int32_t token = rows.start; token < rows.start + rows.count; ++token) {
      for (int32_t head = 0; head < problem_.shape.heads; ++head) {
        clear(problem_.out.row(rows.outer, token, head));
        write_lse(rows.outer, token, head, core::finish_row({}, sink_logit(head)).lse);
      }
    }
  }

 private:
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

  int out_row_bytes() const { return problem_.shape.dim_v * core::element_bytes(problem_.out.dtype); }

  void clear(void* out_row) const { std::memset(out_row, 0, out_row_bytes()); }

  const Kernels& kernels_;
  const core::Problem& problem_;
  const SharedPrefixes* shared_;
};

}  // namespace

void attend(const Kernels& kernels, const core::Problem& problem, Interrupt interrupt) {
  std::vector<Sequence> sequences = resolve_sequences(problem.batching);
  check_reads(problem, sequences);
  for (Sequence& sequence : sequences) sequence.ranged = sequence.enclosing_range(problem, 0, sequence.len_q - 1);
  const std::vector<MaskSummary> mask_summaries = scan_masks(problem, sequences, interrupt);
  std::optional<SharedPrefixes> shared;
  if (const std::vector<SharedRun> runs = find_shared_runs(kernels, problem, sequences); !runs.empty()) {
    shared.emplace(kernels, problem, runs, sequences, interrupt);
  }
  std::optional<ListedQueries> listed;
  if (core::has_lists(problem)) listed.emplace(problem, sequences, interrupt);
  const SoftmaxTasks tasks(kernels, listed ? listed->problem() : problem, listed ? listed->sequences() : sequences,
                           interrupt);

  if (problem.k_new) append_to_sequences(kernels, core::append_of(problem), sequences);
  if (shared) shared->attend();
  const Output output(kernels, problem, shared ? &*shared : nullptr);
  tasks.run([&](auto&&... rows) { output.write_rows(rows...); });
  for (const Sequence& sequence : sequences) {
    const core::TokenSpan& rows = sequence.rows;
    output.write_empty({rows.outer, rows.start + sequence.len_q, rows.count - sequence.len_q});
  }
  output.write_empty(core::trailing_rows(problem.batching));
}

}  // namespace heedful::cpu

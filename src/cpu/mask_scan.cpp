#include "cpu/mask_scan.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/threads.hpp"

namespace heedful::cpu {
namespace {

// The order is that of precedence, where a mask and a bias differ.
enum class Effect : uint8_t { kNone, kMixed, kHides };

Effect effect_of_element(const std::byte* element, core::DType type) {
  const auto of_float = [element]<class Bits>(Bits minus_infinity) {
    Bits bits = 0;
    std::memcpy(&bits, element, sizeof bits);
    if (bits == minus_infinity) return Effect::kHides;
    return static_cast<Bits>(bits << 1U) == 0 ? Effect::kNone : Effect::kMixed;
  };
  switch (type) {
    case core::DType::kBool: return *element == std::byte{} ? Effect::kHides : Effect::kNone;
    case core::DType::kFloat32: return of_float(uint32_t{0xFF800000});
    case core::DType::kBFloat16: return of_float(uint16_t{0xFF80});
    case core::DType::kFloat16: return of_float(uint16_t{0xFC00});
    default: return Effect::kMixed;
  }
}

// One row of the mask or of the bias.
class ScoreRow {
 public:
  ScoreRow(const core::ScoreTensor& tensor, int32_t sequence, RowPlace place)
      : tensor_(tensor),
        start_(static_cast<const std::byte*>(tensor.row(sequence, place.head, place.query))),
        key_bytes_(tensor.key_stride * core::element_bytes(tensor.dtype)) {}

  Effect effect_on(core::KeyRange keys) const {
    if (!tensor_) return Effect::kNone;
    const std::byte* const first = start_ + (keys.begin * key_bytes_);
    const Effect effect = effect_of_element(first, tensor_.dtype);
    if (effect == Effect::kMixed || key_bytes_ == 0) return effect;
    // Adjacent elements are all equal if they equal themselves moved on by one.
    const bool is_uniform =
        tensor_.key_stride == 1 && std::memcmp(first, first + key_bytes_, (keys.size() - 1) * key_bytes_) == 0;
    return is_uniform ? effect : Effect::kMixed;
  }

 private:
  const core::ScoreTensor& tensor_;
  const std::byte* start_;
  int64_t key_bytes_;
};

struct SpanCount {
  int32_t all = 0;
  int32_t mixed = 0;
};

// The rows in which one sequence's mask or bias differ.
class SequenceScan {
 public:
  SequenceScan(const core::Problem& problem, const Sequence& sequence) : problem_(&problem), sequence_(&sequence) {
    const auto varies = [&](int64_t core::ScoreTensor::* stride) {
      return problem.scoring.mask.*stride != 0 || problem.scoring.bias.*stride != 0;
    };
    heads_ = varies(&core::ScoreTensor::head_stride) ? problem.shape.heads : 1;
    queries_ = varies(&core::ScoreTensor::query_stride) ? sequence.len_q : 1;
  }

  int32_t index() const { return sequence_->index; }
  int64_t rows() const { return int64_t{heads_} * queries_; }
  MaskSummaries over(const MaskSummary* rows) const { return {rows, heads_ > 1 ? queries_ : 0, queries_ > 1 ? 1 : 0}; }

  // A scan reads the tensors once more, which is wasted where nearly every span is mixed, as in a learnt bias.
  bool pays() const {
    constexpr int64_t kSamples = 8;
    constexpr int32_t kLeastShare = 8;  // One span in so many must be hidden or untouched.
    const int64_t samples = std::min(rows(), kSamples);
    SpanCount spans;
    for (int64_t sample = 0; sample < samples; ++sample) summarise(((2 * sample) + 1) * rows() / (2 * samples), spans);
    return spans.all - spans.mixed > spans.all / kLeastShare;
  }

  MaskSummary summarise(int64_t row, SpanCount& spans) const {
    const RowPlace place{static_cast<int32_t>(row % queries_), static_cast<int32_t>(row / queries_)};
    const ScoreRow mask(problem_->scoring.mask, index(), place);
    const ScoreRow bias(problem_->scoring.bias, index(), place);
    MaskSummary summary = MaskSummary::empty(sequence_->len_k);
    const auto note = [&](int32_t span, core::KeyRange keys) {
      const Effect effect = std::max(mask.effect_on(keys), bias.effect_on(keys));
      effect == Effect::kHides ? summary.alter(span) : summary.show(span, effect == Effect::kMixed);
      ++spans.all;
      spans.mixed += effect == Effect::kMixed ? 1 : 0;
    };
    const core::VisibleKeys visible = keys_of(place.query);
    summary.each_span(visible.sinks, note);
    summary.each_span(visible.window, note);
    return summary;
  }

 private:
  // The keys that the rules and the key ranges show to the queries of a row.
  core::VisibleKeys keys_of(int32_t query) const {
    if (queries_ > 1) return sequence_->visible(*problem_, query);
    return overlap(core::sequence_keys(problem_->rules, sequence_->len_q, sequence_->len_k), sequence_->ranged);
  }

  const core::Problem* problem_;
  const Sequence* sequence_;
  int32_t heads_;
  int32_t queries_;
};

}  // namespace

std::vector<MaskSummary> scan_masks(const core::Problem& problem, std::span<Sequence> sequences, Interrupt interrupt) {
  constexpr int64_t kTaskRows = 64;
  if (!problem.scoring.mask && !problem.scoring.bias) return {};
  struct Task {
    SequenceScan scan;
    int64_t first_row;
    int64_t first_summary;  // of the sequence
  };
  std::vector<Task> tasks;
  int64_t count = 0;
  double scores = 0;
  for (const Sequence& sequence : sequences) {
    const SequenceScan scan(problem, sequence);
    if (sequence.len_q == 0 || !scan.pays()) continue;
    for (int64_t row = 0; row < scan.rows(); row += kTaskRows) tasks.push_back({scan, row, count});
    count += scan.rows();
    scores += static_cast<double>(scan.rows()) * sequence.len_k;
  }

  std::vector<MaskSummary> summaries(count);
  for (const Task& task : tasks) sequences[task.scan.index()].masking = task.scan.over(&summaries[task.first_summary]);
  run_tasks(std::ssize(tasks), threads_for(scores * kElementCost), [&](int64_t index) {
    check_interrupt(interrupt);
    const Task& task = tasks[index];
    SpanCount spans;
    for (int64_t row = task.first_row; row < std::min(task.first_row + kTaskRows, task.scan.rows()); ++row) {
      summaries[task.first_summary + row] = task.scan.summarise(row, spans);
    }
  });
  return summaries;
}

}  // namespace heedful::cpu

#include "cuda/sparse/dense_squares.hpp"

#include <numeric>

namespace heedful::sparse {

DenseSquares DenseSquares::take(plan::Allocator& allocator, const core::Problem& problem, int32_t sms) {
  const core::ScoreTensor& tensor = problem.scoring.mask ? problem.scoring.mask : problem.scoring.bias;
  // Under `batch_invariant` the choice of kernels must not depend on the batch's size.
  if (!tensor || core::block_mask_of(problem) != nullptr || problem.scheduling.batch_invariant) return {};
  const core::Batching& batching = problem.batching;
  const auto extent = [](int64_t stride, int32_t size) { return stride != 0 ? size : core::min(size, 1); };
  DenseSquares squares{};
  squares.tensor = tensor;
  squares.sequences = extent(tensor.batch_stride, batching.batch);
  squares.heads = extent(tensor.head_stride, problem.shape.heads);
  squares.len_q = extent(tensor.query_stride, batching.max_len_q);
  squares.len_k = batching.max_len_k;
  squares.height = kSquare;
  // A workspace must not grow with len_q x len_k, so this and the plan that counts its squares take no more than Q and
  // the output do in 16 bits.
  constexpr int64_t kLeastBudget = int64_t{4} << 20U;
  const int64_t q_rows = int64_t{problem.q.outers} * problem.q.tokens * problem.shape.heads;
  core::Problem planned = problem;
  planned.scheduling.plans_itself = true;
  plan::Allocator plan_sizer(nullptr);
  plan::take_plan(plan_sizer, planned, sms, false);
  plan_sizer.take<plan::PaddedSequence>(batching.batch);
  // The sizes from here on are in words.
  const int64_t limit = core::max(q_rows * (problem.shape.dim + problem.shape.dim_v) / 2, kLeastBudget);
  const int64_t budget = core::max<int64_t>(limit - static_cast<int64_t>(plan_sizer.bytes() / sizeof(int32_t)), 0);
  const int64_t count = core::min(squares.count(), budget);
  const int64_t lists = squares.rows() + (2 * count);
  const bool is_mask = tensor.dtype == core::DType::kBool;
  const auto pattern_words = [&](int32_t height) {
    DenseSquares own = squares;
    own.height = height;
    return is_mask ? core::min(own.count(), budget) * own.pattern_rows() * (kSquare / core::BlockMask::kWordKeys) : 0;
  };
  const int64_t patterns = pattern_words(kSquare);
  const int64_t most_words = lists + core::max(patterns, pattern_words(kTallSquare));
  auto* const memory = allocator.take<int32_t>(core::min(most_words, budget));
  squares.verdict = allocator.take<Verdict>(1);
  squares.padded = allocator.take<plan::PaddedSequence>(batching.batch);
  if (lists > budget) return {};
  squares.has_patterns = is_mask && lists + patterns <= budget;
  squares.may_be_tall = most_words <= budget;
  if (memory == nullptr) return squares;
  squares.patterns = reinterpret_cast<uint32_t*>(memory);
  squares.indices = memory + (core::min(most_words, budget) - lists);
  squares.pattern_indices = squares.indices + count;
  squares.counts = squares.pattern_indices + count;
  return squares;
}

core::Problem DenseSquares::apply(const core::Problem& problem, core::Sparsity& sparsity) const {
  const auto lists_of = [&](const int32_t* data, int64_t row_entries) {
    const int64_t head_entries = query_blocks() * row_entries;
    return core::IndexLists{data,
                            {sequences > 1 ? heads * head_entries : 0, heads > 1 ? head_entries : 0,
                             tensor.query_stride != 0 ? row_entries : 0},
                            1};
  };
  const bool marks_bias = tensor.dtype != core::DType::kBool;
  sparsity = problem.sparsity != nullptr ? *problem.sparsity : core::Sparsity{};
  sparsity.block_mask = {
      .indices = lists_of(indices, key_blocks()),
      .pattern_indices = lists_of(has_patterns || marks_bias ? pattern_indices : nullptr, key_blocks()),
      .counts = lists_of(counts, 1),
      .patterns = patterns,
      .block_size = kSquare,
      .block_queries = height,
      .pattern_rows = pattern_rows(),
      .width = key_blocks(),
      .key_blocks = key_blocks(),
      .pattern_count = static_cast<int32_t>(count()),
      .marks_bias = marks_bias};
  core::Problem classified = problem;
  classified.sparsity = &sparsity;
  if (has_patterns) classified.scoring.mask = {};
  return classified;
}

core::Problem DenseSquares::without_tensor(const core::Problem& problem) const {
  core::Problem bare = problem;
  (tensor.dtype == core::DType::kBool ? bare.scoring.mask : bare.scoring.bias) = {};
  return bare;
}

core::Problem DenseSquares::apply_for_route(const core::Problem& problem, core::Sparsity& sparsity) const {
  const core::Problem classified = apply(problem, sparsity);
  if (may_be_tall) sparsity.block_mask.block_queries = std::lcm(kSquare, kTallSquare);
  return classified;
}

DenseSquares DenseSquares::fitted_to(const plan::Route& route) const {
  const plan::ListRoute& prompts = route[plan::kPrompts];
  DenseSquares fitted = *this;
  if (prompts && len_q > kSquare && kSquare % prompts.tiling.item_queries() != 0) fitted.height = kTallSquare;
  return fitted;
}

// The host cannot know what a tensor hides, so this asks that a call lose little if that is nothing.
bool DenseSquares::pays(const plan::Machine& machine, float sparse_time, float dense_time, bool has_prompts,
                        bool expects_bare) const {
  const float launches = expects_bare ? 3.5F : 5.0F;  // Padding is found by one kernel, not two.
  constexpr float kSquareTime = 0.2F;                 // an SM's least
  // A price leaves out the reading of a dense tensor, which slows a prefill kernel far more than a pattern does.
  constexpr float kSteps = 1.1F;
  constexpr float kBiasedPrompts = 1.25F;
  constexpr float kMaskedPrompts = 1.4F;
  if (count() == 0 || count() > core::kMaxTokens) return false;
  const auto bytes = static_cast<float>(int64_t{sequences} * heads) * static_cast<float>(len_q) *
                     static_cast<float>(len_k) * static_cast<float>(core::element_bytes(tensor.dtype));
  const float reading = core::max(bytes / machine.dram_bytes,
                                  static_cast<float>(count()) * kSquareTime / static_cast<float>(machine.sms));
  const float prompts = has_patterns || expects_bare ? kMaskedPrompts : kBiasedPrompts;
  return launches + reading + sparse_time < (has_prompts ? prompts : kSteps) * dense_time;
}

}  // namespace heedful::sparse

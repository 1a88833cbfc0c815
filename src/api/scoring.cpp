// Which keys a query sees, and how a dot product becomes a score.
#include <algorithm>
#include <cmath>
#include <limits>

#include "api/numbers.hpp"
#include "api/options.hpp"

namespace heedful::api {
namespace {

using core::DType;

int64_t read_window_bound(const char* name, const heedful_optional_int& option) {
  // Other libraries spell "no bound" as -1.
  if (option.value < 0) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got ", option.value,
               "; it must be at least 0, or absent (None) for no bound");
  }
  const int32_t bound = count_at_least(name, option, 0).value_or(core::kMaxTokens);
  return bound == core::kMaxTokens ? core::kUnbounded : bound;
}

// Where lengths vary, any size will do along that axis: it becomes their bound.
core::ScoreTensor read_score_tensor(const TensorArgument& tensor, int32_t heads, core::Batching& batching) {
  const int32_t rows = tensor.size(-2);
  const int32_t columns = tensor.size(-1);
  tensor.require_broadcast({batching.batch, heads, batching.uniform_q() ? batching.q_tokens : rows,
                            batching.uniform_k() ? batching.k_slots : columns},
                           "[batch, heads, len_q, len_k]");
  if (rows != 1) batching.max_len_q = std::min(batching.max_len_q, rows);
  if (columns != 1) batching.max_len_k = std::min(batching.max_len_k, columns);
  return tensor.score_tensor();
}

core::ScoreTensor read_tree_mask(const TensorArgument& tree, core::Batching& batching) {
  const int32_t side = batching.uniform_q() ? batching.q_tokens : tree.size(-2);
  const int32_t batch = tree.size(-3) == 1 ? 1 : batching.batch;
  tree.require_shape({batch, side, side}, "[batch or 1, len_q, len_q]");
  batching.max_len_q = std::min(batching.max_len_q, side);
  core::ScoreTensor view = tree.score_tensor();
  std::swap(view.batch_stride, view.head_stride);  // it has no head axis
  return view;
}

core::Matrix<float> read_alibi_slopes(const TensorArgument& slopes, int32_t batch, int32_t heads) {
  if (slopes.shape() != Axes{heads} && slopes.shape() != Axes{1, heads} && slopes.shape() != Axes{batch, heads}) {
    slopes.refuse_shape(Axes{heads}, " or ", Axes{batch, heads}, ": [heads] or [batch, heads]");
  }
  return slopes.matrix<float>();
}

float read_softcap(const heedful_optional_real& option) {
  const std::optional<float> softcap = finite_float("softcap", option);
  if (softcap && *softcap < std::numeric_limits<float>::min()) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "softcap: got ", option.value,
               "; it must be positive as a float32, or absent for no cap");
  }
  return softcap.value_or(0.0F);
}

bool sums_in_fp16(int32_t accumulate) {
  if (accumulate != HEEDFUL_ACCUMULATE_FP32 && accumulate != HEEDFUL_ACCUMULATE_FP16) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "accumulate: got ", accumulate, "; expected a HEEDFUL_ACCUMULATE_ constant");
  }
  return accumulate == HEEDFUL_ACCUMULATE_FP16;
}

}  // namespace

core::MaskRules read_mask_rules(const heedful_masking& masking) {
  if (masking.align != HEEDFUL_ALIGN_END && masking.align != HEEDFUL_ALIGN_START) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "align: got ", masking.align,
               "; expected HEEDFUL_ALIGN_END or HEEDFUL_ALIGN_START");
  }
  const int64_t left = read_window_bound("window_left", masking.window_left);
  const int64_t right = read_window_bound("window_right", masking.window_right);
  const int32_t sink_tokens = count_at_least("sink_tokens", masking.sink_tokens, 0);
  return {.left = left,
          .right = masking.causal != 0 ? 0 : right,
          .sink_tokens = left == core::kUnbounded ? 0 : sink_tokens,
          .chunk = count_at_least("chunk", masking.chunk, 1).value_or(0),
          .align_start = masking.align == HEEDFUL_ALIGN_START};
}

core::FloatMatrix read_sink_logits(const CallMemory& memory, const heedful_tensor& sink_logits, int32_t heads) {
  if (!is_given(sink_logits)) return {};
  const TensorArgument logits = memory.input("sink_logits", sink_logits, kWideFloats);
  logits.require_shape({heads}, "one for each query head");
  return logits.float_matrix();
}

core::Scoring read_scoring(const CallMemory& memory, const heedful_scoring& scoring, const heedful_masking& masking,
                           const core::Shape& shape, core::Batching& batching) {
  core::Scoring result;
  result.sums_in_fp16 = sums_in_fp16(scoring.accumulate);
  result.scale = finite_float("scale", scoring.scale).value_or(static_cast<float>(1.0 / std::sqrt(shape.dim)));
  result.softcap = read_softcap(scoring.softcap);
  if (is_given(scoring.alibi_slopes)) {
    const TensorArgument slopes = memory.input("alibi_slopes", scoring.alibi_slopes, {DType::kFloat32});
    result.alibi_slopes = read_alibi_slopes(slopes, batching.batch, shape.heads);
  }
  result.sink_logits = read_sink_logits(memory, scoring.sink_logits, shape.heads);
  if (is_given(scoring.bias)) {
    result.bias = read_score_tensor(memory.input("bias", scoring.bias, kWideFloats), shape.heads, batching);
  }
  if (is_given(masking.mask)) {
    result.mask = read_score_tensor(memory.input("mask", masking.mask, {DType::kBool}), shape.heads, batching);
  }
  if (is_given(masking.tree_mask)) {
    result.tree_mask = read_tree_mask(memory.input("tree_mask", masking.tree_mask, {DType::kBool}), batching);
  }
  return result;
}

}  // namespace heedful::api

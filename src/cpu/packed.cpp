// Packed tensors, so that code written for them runs anywhere. A CPU gains nothing by them: it unpacks, and sums in
// FP32.
#include <algorithm>
#include <array>
#include <vector>

#include "core/rotary.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace heedful::cpu {
namespace {

using core::DType;
using core::kBlockTokens;

// A block's real values, in packed order.
class PackedBlock {
 public:
  PackedBlock(const Kernels& kernels, core::Operand operand, const core::PackedTensor& tensor, int64_t index)
      : kernels_(kernels),
        operand_(operand),
        tensor_(tensor),
        index_(index),
        values_(size_t{kBlockTokens} * tensor.width) {}

  float& at(int32_t token, int32_t channel) { return values_[core::packed_index(operand_, token, channel)]; }

  // Its first `tokens`; the rest stay zero.
  void load(int32_t tokens) {
    if (tokens <= 0) return;
    std::vector<float> stored(values_.size());
    kernels_.load_floats(tensor_.block(index_), DType::kFloat16, 1, count(), stored.data());
    const float factor = core::power_of_two(tensor_.exponents[index_]);
    for (int32_t token = 0; token < core::min(tokens, kBlockTokens); ++token) {
      for (int32_t channel = 0; channel < tensor_.width; ++channel) {
        at(token, channel) = stored[core::packed_index(operand_, token, channel)] * factor;
      }
    }
  }

  void store() const {
    float largest = 0.0F;
    for (const float value : values_) largest = core::max(largest, core::finite_size(value));
    const int32_t exponent = tensor_.exponents[index_] = core::range_exponent(largest);
    kernels_.store_floats(values_.data(), core::power_of_two(-exponent), count(), tensor_.block(index_),
                          DType::kFloat16);
  }

 private:
  int count() const { return static_cast<int>(values_.size()); }

  const Kernels& kernels_;
  core::Operand operand_;
  const core::PackedTensor& tensor_;
  int64_t index_;
  std::vector<float> values_;
};

// Calls run(outer, head, block) for blocks first .. end - 1.
template <class Run>
void run_blocks(const core::PackedTensor& tensor, int32_t outers, int32_t first, int32_t end, Run run) {
  const int64_t count = int64_t{end - first} * outers * tensor.heads;
  run_tasks(count, threads_for(kElementCost * kBlockTokens * tensor.width * static_cast<double>(count)),
            [&](int64_t task) {
              const int64_t column = task / (end - first);
              run(static_cast<int32_t>(column / tensor.heads), static_cast<int32_t>(column % tensor.heads),
                  first + static_cast<int32_t>(task % (end - first)));
            });
}

void check(const core::PackProblem& problem) {
  for (int32_t outer = 0; outer < problem.source.outers; ++outer) {
    reject(problem.check_length(outer));
    for (int32_t token = 0; problem.rotary && token < problem.length(outer); ++token) {
      reject(core::check_position(problem.rotary, outer, problem.position(outer, token)));
    }
  }
}

void pack_block(const Kernels& kernels, const core::PackProblem& problem, int32_t outer, int32_t head, int32_t index) {
  PackedBlock block(kernels, problem.operand, problem.packed, problem.packed.index(outer, head, index));
  const int32_t first_token = (index * kBlockTokens) - problem.offset;  // of the source
  block.load(-first_token);
  const DType type = problem.source.dtype;
  std::array<float, core::kMaxPackedDim> rotated{};  // in the source's type
  std::array<float, core::kMaxPackedDim> row{};
  for (int32_t token = core::max(first_token, 0); token < problem.length(outer) && token - first_token < kBlockTokens;
       ++token) {
    kernels.transfer_row({.from = problem.source.row(outer, token, head),
                          .to = rotated.data(),
                          .from_type = type,
                          .to_type = type,
                          .dim = problem.dim,
                          .rotary = problem.rotary ? &problem.rotary : nullptr,
                          .position = problem.position(outer, token)});
    kernels.load_floats(rotated.data(), type, 1, problem.dim, row.data());
    for (int32_t channel = 0; channel < problem.dim; ++channel) block.at(token - first_token, channel) = row[channel];
  }
  block.store();
}

// Points `tensor`, which has its shape already, at the FP32 values that this returns.
std::vector<float> unpack(const Kernels& kernels, core::Operand operand, const core::PackedTensor& packed,
                          core::HeadTensor& tensor) {
  tensor.dtype = DType::kFloat32;
  tensor.token_stride = packed.width;
  tensor.head_stride = tensor.token_stride * tensor.tokens;
  tensor.outer_stride = tensor.head_stride * packed.heads;
  std::vector<float> values(tensor.outer_stride * tensor.outers);
  tensor.data = values.data();
  run_blocks(packed, tensor.outers, 0, core::ceil_div(tensor.tokens, kBlockTokens),
             [&](int32_t outer, int32_t head, int32_t index) {
               PackedBlock block(kernels, operand, packed, packed.index(outer, head, index));
               const int32_t tokens = core::min(tensor.tokens - (index * kBlockTokens), kBlockTokens);
               block.load(tokens);
               for (int32_t token = 0; token < tokens; ++token) {
                 auto* const row = static_cast<float*>(tensor.row(outer, (index * kBlockTokens) + token, head));
                 for (int32_t channel = 0; channel < packed.width; ++channel) row[channel] = block.at(token, channel);
               }
             });
  return values;
}

}  // namespace

void pack(const Kernels& kernels, std::span<const core::PackProblem> problems) {
  std::ranges::for_each(problems, check);
  for (const core::PackProblem& problem : problems) {
    run_blocks(problem.packed, problem.source.outers, problem.first_block(), problem.end_block(),
               [&](int32_t outer, int32_t head, int32_t index) { pack_block(kernels, problem, outer, head, index); });
  }
}

void attend_packed(const Kernels& kernels, core::Problem problem, const core::PackedOperands& operands,
                   Interrupt interrupt) {
  const std::array values{unpack(kernels, core::Operand::kQueries, operands.q, problem.q),
                          unpack(kernels, core::Operand::kKeys, operands.k, problem.k),
                          unpack(kernels, core::Operand::kValues, operands.v, problem.v)};
  attend(kernels, problem, interrupt);
}

}  // namespace heedful::cpu

#include "cpu/shared_prefixes.hpp"

#include <algorithm>

#include "core/rotary.hpp"
#include "core/softmax_state.hpp"

namespace heedful::cpu {

SharedPrefixes::SharedPrefixes(const Kernels& kernels, const core::Problem& problem, std::span<const SharedRun> runs,
                               std::span<Sequence> sequences, Interrupt interrupt)
    : problem_(problem),
      first_tokens_(sequences.size()),
      runs_(stack_queries(runs, sequences)),
      shared_(problem_of_runs()),
      partials_(new float[RowStates<float>(nullptr, problem.shape.dim_v).stride() * tokens_ * problem.shape.heads]),
      tasks_(kernels, shared_, runs_, interrupt) {}

// A run reads its first sharer's pages, and treats the keys before its own as left padding.
std::vector<Sequence> SharedPrefixes::stack_queries(std::span<const SharedRun> runs, std::span<Sequence> sequences) {
  std::vector<Sequence> stacked;
  for (const SharedRun& run : runs) {
    const int32_t first_token = tokens_;
    for (const int32_t sharer : run.sharers) {
      first_tokens_[sharer].push_back(tokens_);
      sequences[sharer].shared_keys = run.keys.end;
      for (int32_t query = 0; query < sequences[sharer].len_q; ++query) stack_query(sequences[sharer], query);
    }
    Sequence& sequence = stacked.emplace_back();
    sequence.len_q = tokens_ - first_token;
    sequence.rows = {0, first_token, sequence.len_q};
    sequence.slots = sequences[run.sharers.front()].slots;
    sequence.leftpad = run.keys.begin;
    sequence.len_k = run.keys.size();
  }
  return stacked;
}

void SharedPrefixes::stack_query(const Sequence& sequence, int32_t query) {
  const auto stack = [&](const core::HeadTensor& tensor, int32_t dim, std::vector<std::byte>& rows) {
    for (int32_t head = 0; head < problem_.shape.heads; ++head) {
      const auto* row =
          static_cast<const std::byte*>(tensor.row(sequence.rows.outer, sequence.rows.start + query, head));
      rows.insert(rows.end(), row, row + (ptrdiff_t{dim} * core::element_bytes(tensor.dtype)));
    }
  };
  stack(problem_.q, problem_.shape.dim, queries_);
  if (problem_.q_latent) stack(problem_.q_latent, problem_.shape.dim_v, latent_queries_);
  if (problem_.rotary) positions_.push_back(core::query_rotary_position(problem_.rotary, sequence, query));
  ++tokens_;
}

core::Problem SharedPrefixes::problem_of_runs() {
  const auto stacked = [&](std::vector<std::byte>& rows, int32_t dim, core::DType type) {
    return core::HeadTensor{rows.data(), 0, int64_t{problem_.shape.heads} * dim, dim, 1, tokens_, type};
  };
  core::Problem shared = problem_;
  shared.q = stacked(queries_, problem_.shape.dim, problem_.q.dtype);
  shared.q_latent = stacked(latent_queries_, problem_.shape.dim_v, problem_.q_latent.dtype);
  shared.rotary.positions_q = {positions_.data(), 0, 1};
  shared.rules = {};
  shared.scoring.tree_mask = {};
  return shared;
}

RowStates<float> SharedPrefixes::partial(int32_t token, int32_t head) const {
  return RowStates<float>(partials_.get(), problem_.shape.dim_v).from((int64_t{token} * problem_.shape.heads) + head);
}

void SharedPrefixes::attend() {
  tasks_.run([this](const Block& block, int32_t kv_head, RowRange rows, RowStates<float> states) {
    for (int32_t index = 0; index < rows.count; ++index) {
      const auto [query, head] = block.place(kv_head, rows.first + index);
      std::copy_n(states.values(index), states.stride(), partial(block.sequence->rows.start + query, head).data);
    }
  });
}

void SharedPrefixes::add_to(RowStates<float> own, int32_t sequence, RowPlace place) const {
  core::SoftmaxState state{own.row_max(0), own.row_sum(0)};
  for (const int32_t first_token : first_tokens_[sequence]) {
    const RowStates<float> shared = partial(first_token + place.query, place.head);
    const core::MergeWeights weights = core::merge_into(state, {shared.row_max(0), shared.row_sum(0)});
    std::transform(own.data, own.data + problem_.shape.dim_v, shared.data, own.data,
                   [weights](float acc, float other) { return weights.add(acc, other); });
  }
  own.row_max(0) = state.row_max;
  own.row_sum(0) = state.row_sum;
}

}  // namespace heedful::cpu

#include "cpu/index_data.hpp"

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "core/lookups.hpp"

namespace heedful::cpu {
namespace {

struct PlannedLengths {
  int32_t len_q;
  int32_t len_k;
};

void check_plan(const void* plan, int32_t index, const core::Sequence& sequence) {
  PlannedLengths planned{};
  std::memcpy(&planned, static_cast<const std::byte*>(plan) + (index * sizeof planned), sizeof planned);
  if (planned.len_q != sequence.len_q) reject({core::FaultKind::kStalePlan, index, sequence.len_q, planned.len_q});
  if (planned.len_k != sequence.len_k) reject({core::FaultKind::kStalePlan, index, sequence.len_k, planned.len_k});
}

}  // namespace

void reject(const core::Fault& fault) {
  if (fault) core::fail(HEEDFUL_BAD_INDEX_DATA, core::describe(fault));
}

std::vector<core::Sequence> resolve_sequences(const core::Batching& batching) {
  for (int64_t index = 0; index <= batching.batch; ++index) {
    reject(core::check_offsets(batching, static_cast<int32_t>(index)));
  }
  std::vector<core::Sequence> sequences;
  sequences.reserve(batching.batch);
  for (int32_t index = 0; index < batching.batch; ++index) {
    reject(sequences.emplace_back(core::resolve_sequence(batching, index)).fault);
  }
  return sequences;
}

void check_reads(const core::Problem& problem, Sequences sequences) {
  const core::Scheduling& scheduling = problem.scheduling;
  for (int32_t index = 0; index < problem.batching.batch; ++index) {
    const core::Sequence& sequence = sequences[index];
    if (scheduling.plan != nullptr) check_plan(scheduling.plan, index, sequence);
    if (sequence.len_q > 0 && scheduling.splits_per_sequence && scheduling.splits_per_sequence[index] < 1) {
      reject({core::FaultKind::kSplits, index, scheduling.splits_per_sequence[index], core::kMaxTokens});
    }
    const core::VisibleKeys keys = core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k);
    reject(core::check_lookups(problem, index, sequence, keys, {}));
  }
}

size_t plan_bytes(const core::Batching& batching) { return std::max(batching.batch, 1) * sizeof(PlannedLengths); }

void write_plan(Sequences sequences, void* plan) {
  auto* to = static_cast<std::byte*>(plan);
  for (const core::Sequence& sequence : sequences) {
    const PlannedLengths lengths{sequence.len_q, sequence.len_k};
    std::memcpy(to, &lengths, sizeof lengths);
    to += sizeof lengths;
  }
}

}  // namespace heedful::cpu

#include "cpu/index_data.hpp"

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "core/rotary.hpp"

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

void check_keys(const core::Problem& problem, int32_t index, const core::Sequence& sequence, core::KeyRange keys) {
  const core::Batching& batching = problem.batching;
  const int32_t begin = sequence.leftpad + keys.begin;
  const int32_t end = sequence.leftpad + keys.end;
  if (batching.page_size != 0) {
    for (int64_t slot = begin; slot < end;) {
      const core::CachePlace place = core::locate_slot(batching, sequence.slots, static_cast<int32_t>(slot));
      reject(core::check_page(batching, index, place.outer));
      slot += batching.page_size - place.token;
    }
  }
  if (problem.rotary && problem.rotary.keys == core::RotatedKeys::kAll) {
    for (int32_t slot = begin; slot < end; ++slot) {
      const int32_t position = core::slot_rotary_position(problem.rotary, sequence.slots, slot);
      reject(core::check_position(problem.rotary, index, position));
    }
  }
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

core::VisibleKeys sequence_reach(const core::MaskRules& rules, const core::Sequence& sequence) {
  if (sequence.len_q == 0) return {};
  const int32_t first = core::query_position(rules, 0, sequence.len_q, sequence.len_k);
  return core::reachable_keys(rules, first, first + (sequence.len_q - 1), sequence.len_k);
}

void check_reads(const core::Problem& problem, Sequences sequences) {
  const core::Scheduling& scheduling = problem.scheduling;
  for (int32_t index = 0; index < problem.batching.batch; ++index) {
    const core::Sequence& sequence = sequences[index];
    if (scheduling.plan != nullptr) check_plan(scheduling.plan, index, sequence);
    if (sequence.len_q == 0) continue;
    if (scheduling.splits_per_sequence && scheduling.splits_per_sequence[index] < 1) {
      reject({core::FaultKind::kSplits, index, scheduling.splits_per_sequence[index], core::kMaxTokens});
    }
    const core::VisibleKeys reach = sequence_reach(problem.rules, sequence);
    check_keys(problem, index, sequence, reach.sinks);
    check_keys(problem, index, sequence, reach.window);
    if (!problem.rotary) continue;
    for (int32_t query = 0; query < sequence.len_q; ++query) {
      reject(core::check_position(problem.rotary, index, core::query_rotary_position(problem.rotary, sequence, query)));
    }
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

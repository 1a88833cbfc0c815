#include "cpu/index_data.hpp"

#include <algorithm>
#include <compare>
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
  std::memcpy(&planned, static_cast<const std::byte*>(plan) + sizeof(int64_t) + (index * sizeof planned),
              sizeof planned);
  if (planned.len_q != sequence.len_q) reject({core::FaultKind::kStalePlan, index, sequence.len_q, planned.len_q});
  if (planned.len_k != sequence.len_k) reject({core::FaultKind::kStalePlan, index, sequence.len_k, planned.len_k});
}

}  // namespace

void reject(const core::Fault& fault) {
  if (fault) core::fail(HEEDFUL_BAD_INDEX_DATA, core::describe(fault));
}

std::vector<Sequence> resolve_sequences(const core::Batching& batching) {
  for (int64_t index = 0; index <= batching.batch; ++index) {
    reject(core::check_offsets(batching, static_cast<int32_t>(index)));
  }
  std::vector<Sequence> sequences;
  sequences.reserve(batching.batch);
  for (int32_t index = 0; index < batching.batch; ++index) {
    reject(sequences.emplace_back(Sequence{core::resolve_sequence(batching, index), index}).fault);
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
    const bool is_listed = problem.sparsity != nullptr && problem.sparsity->lists;
    reject(core::check_lookups(problem, index, sequence, is_listed ? core::VisibleKeys{} : keys, {}));
    if (const core::BlockMask* mask = core::block_mask_of(problem))
      reject(check_squares(*mask, index, problem.shape.heads, sequence.len_q));
  }
}

void check_appended_slots(const core::Batching& batching, Sequences sequences) {
  if (!core::may_share_slots(batching)) return;
  // A sequence's new tokens within one page or row.
  struct Run {
    int32_t outer;
    int32_t first;
    int32_t sequence;
    int32_t count;

    auto operator<=>(const Run&) const = default;
  };
  std::vector<Run> runs;
  for (int32_t index = 0; index < batching.batch; ++index) {
    const core::Sequence& sequence = sequences[index];
    for (int32_t token = 0; token < sequence.appended.count; token += runs.back().count) {
      const core::CachePlace place = core::locate_slot(batching, sequence.slots, sequence.used_slots + token);
      reject(core::check_page(batching, index, place.outer));
      const int32_t room = (batching.page_size != 0 ? batching.page_size : batching.k_slots) - place.token;
      runs.push_back({place.outer, place.token, index, std::min(sequence.appended.count - token, room)});
    }
  }
  std::ranges::sort(runs);
  const auto clash = std::ranges::adjacent_find(runs, [](const Run& run, const Run& next) {
    return run.outer == next.outer && next.first - run.first < run.count;
  });
  if (clash == runs.end()) return;
  const auto [other, later] = std::minmax(clash[0].sequence, clash[1].sequence);
  reject(core::shared_slot_fault(later, other, sequences[later].slots.outer == sequences[other].slots.outer));
}

size_t plan_bytes(const core::Batching& batching) {
  return sizeof(int64_t) + (batching.batch * sizeof(PlannedLengths));
}

void write_plan(Sequences sequences, int64_t shared_keys, void* plan) {
  std::memcpy(plan, &shared_keys, sizeof shared_keys);
  auto* to = static_cast<std::byte*>(plan) + sizeof shared_keys;
  for (const core::Sequence& sequence : sequences) {
    const PlannedLengths lengths{sequence.len_q, sequence.len_k};
    std::memcpy(to, &lengths, sizeof lengths);
    to += sizeof lengths;
  }
}

}  // namespace heedful::cpu

// When sequences whose page tables begin with the same pages may read those pages together.
#pragma once

#include <cstdint>

#include "core/visibility.hpp"

namespace heedful::core {

// Whether a key's score is the same for a query of any sequence.
inline bool scores_alike(const Problem& problem) {
  // This names every field, so a new option does not compile until it is known to allow sharing.
  const auto& [scale, softcap, alibi_slopes, bias, mask, tree_mask, sink_logits, sums_in_fp16] = problem.scoring;
  const auto by_sequence = [](const Factor& factor) { return factor.table.row_stride != 0; };
  const bool rotates_by_row = problem.rotary.keys == RotatedKeys::kAll && problem.rotary.positions_k;
  return problem.sparsity == nullptr && !alibi_slopes && !bias && !mask && !rotates_by_row &&
         !by_sequence(problem.scales.q) && !by_sequence(problem.scales.k);
}

// How many keys at the start of a sequence all of its queries see. The last `len_q` are left to a tree mask.
HEEDFUL_RULE int32_t shareable_keys(const MaskRules& rules, int32_t len_q, int32_t len_k) {
  if (len_q == 0 || len_q >= len_k) return 0;
  const KeyRange common =
      common_keys(rules, query_position(rules, 0, len_q, len_k), query_position(rules, len_q - 1, len_q, len_k), len_k);
  return common.begin == 0 ? min(common.end, len_k - len_q) : 0;
}

}  // namespace heedful::core

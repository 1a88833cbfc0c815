// What a call asks for beyond plain attention, which is a scaled dot product inside one sliding window.
#pragma once

#include "core/problem.hpp"

namespace heedful::core {

struct ScoreOptions {
  bool caps;           // A softcap limits the scores.
  bool adds_terms;     // ALiBi or a bias is added to them.
  bool reads_masks;    // A tensor hides some of them.
  bool breaks_window;  // Sink tokens or chunks make the visible keys more than a window that slides.

  // The structured bindings name every field, so a new option does not compile until it is classified here. Plain
  // kernels too honour the fields that go unused below.
  static HEEDFUL_RULE ScoreOptions of(const Problem& problem) {
    const auto& [scale, softcap, alibi_slopes, bias, mask, tree_mask, sink_logits, sums_in_fp16] = problem.scoring;
    const auto& [left, right, sink_tokens, chunk, align_start] = problem.rules;
    return {softcap != 0.0F, alibi_slopes || bias, mask || tree_mask, sink_tokens != 0 || chunk != 0};
  }
};

// Whether a score is more than a scaled dot product.
HEEDFUL_RULE bool changes_scores(const Problem& problem) {
  const ScoreOptions options = ScoreOptions::of(problem);
  return options.caps || options.adds_terms;
}

// A GPU's plain kernels carry no code for any of these options. Its general kernels have it all.
HEEDFUL_RULE bool needs_general_kernel(const Problem& problem) {
  const auto [caps, adds_terms, reads_masks, breaks_window] = ScoreOptions::of(problem);
  return caps || adds_terms || reads_masks || breaks_window;
}

}  // namespace heedful::core

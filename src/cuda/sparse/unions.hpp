// The unions of neighbouring queries' key lists, which a kernel of their own leaves in the workspace. The queries of an
// item can then share each tile and its load.
#pragma once

#include "core/backend.hpp"
#include "core/sparsity.hpp"
#include "plan/memory.hpp"

namespace heedful::sparse {

// A byte has a bit for each query that shares a tile of listed keys.
inline constexpr int kMaxSharers = 8;

// The items that a launch takes, by whether their queries share a union.
enum class Takes : uint8_t { kAll, kShared, kUnshared };

// An entry is its distance from `first_entry`, above a byte of those bits. The entries follow this header.
struct Union {
  int32_t count;  // plan::kNone if the queries do not share
  int32_t first_entry;

  HEEDFUL_RULE uint32_t* entries() { return reinterpret_cast<uint32_t*>(this + 1); }
};

// A union must save a quarter of the loads to pay, so each query brings three quarters of a list's room to its item.
struct Unions {
  int32_t* words;
  int64_t token_words;  // 0 if no queries can share
  int64_t outer_words;
  int64_t head_words;

  static bool are_possible(const core::Problem& problem) {
    constexpr int32_t kMaxLatentHeads = 32;  // Two queries' rows must fit an item of the MLA kernel.
    if (!core::has_lists(problem) || problem.sparsity->extra) return false;
    // A union is in the order of its entries, and which slots a sequence gets depends on the other traffic.
    if (problem.scheduling.batch_invariant && problem.sparsity->lists.name_slots) return false;
    return (!problem.q_latent || problem.shape.heads <= kMaxLatentHeads) &&
           (problem.batching.max_len_q > 1 || problem.scheduling.batch_invariant);
  }

  static Unions take(plan::Allocator& allocator, const core::Problem& problem) {
    if (!are_possible(problem) || problem.batching.max_len_q <= 1) return {};
    const int64_t token_words = 1 + core::ceil_div(int64_t{3} * problem.sparsity->lists.width, int64_t{4});
    const int64_t outer_words = token_words * problem.q.tokens;
    const int64_t head_words = outer_words * problem.q.outers;
    return {allocator.take<int32_t>(head_words * problem.shape.kv_heads), token_words, outer_words, head_words};
  }

  // `token` is that of the first of at least two queries.
  HEEDFUL_RULE Union* at(core::CachePlace token, int32_t kv_head) const {
    return reinterpret_cast<Union*>(words + (kv_head * head_words) + (token.outer * outer_words) +
                                    (token.token * token_words));
  }
};

// Each sequence's queries are taken so many at a time.
void find_unions(const core::Problem& problem, const Unions& unions, int32_t queries, const core::Execution& execution);

}  // namespace heedful::sparse

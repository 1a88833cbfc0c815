// Turns a call's dense mask into a block mask in the workspace, so that the sparse kernels skip what it hides.
//
// A boolean mask is replaced: its partly hidden squares become patterns. A bias stays, and its block mask leaves out
// the squares that are all -inf, and gives the value of those that hold only one. A mask whose patterns would be too
// large stays too.
#pragma once

#include "core/backend.hpp"
#include "core/sparsity.hpp"
#include "plan/cost_model.hpp"
#include "plan/memory.hpp"
#include "plan/route.hpp"

namespace heedful::sparse {

inline constexpr int32_t kSquare = 128;
// An item must lie in one row of squares, so a kernel whose items have 192 rows gets squares that tall.
inline constexpr int32_t kTallSquare = 192;
inline constexpr int32_t kMaxPaddingSquares = 2048;

// Only the device can know that a tensor changes no score, or only pads the keys. A call then takes the *bare* kernel,
// which is the one that it would take without the tensor.
struct Verdict {
  uint64_t mark;  // A square that does change one leaves kMarked here, which stray bytes are all but sure not to be.
  int32_t voids_bare;
  int32_t voids_others;

  static constexpr uint64_t kMarked = core::kGoldenRatio;

  static HEEDFUL_RULE Verdict of(bool runs_bare) { return {0, runs_bare ? 0 : 1, runs_bare ? 1 : 0}; }
};

// The squares of a dense tensor. An axis along which that is broadcast has only one.
struct DenseSquares {
  core::ScoreTensor tensor;  // absent if the call has none that can be classified
  int32_t sequences;
  int32_t heads;
  int32_t len_q;
  int32_t len_k;
  int32_t height;
  bool may_be_tall;
  bool has_patterns;
  int32_t* counts;
  int32_t* indices;
  int32_t* pattern_indices;
  uint32_t* patterns;
  Verdict* verdict;
  plan::PaddedSequence* padded;  // for each of the batch's sequences

  // The sizes never fall as the call's shapes grow.
  static DenseSquares take(plan::Allocator& allocator, const core::Problem& problem, int32_t sms);

  HEEDFUL_RULE explicit operator bool() const { return static_cast<bool>(tensor); }
  HEEDFUL_RULE int32_t query_blocks() const { return core::ceil_div(len_q, height); }
  HEEDFUL_RULE int32_t key_blocks() const { return core::ceil_div(len_k, kSquare); }
  HEEDFUL_RULE int64_t rows() const { return int64_t{sequences} * heads * query_blocks(); }
  HEEDFUL_RULE int64_t count() const { return rows() * key_blocks(); }
  // A decode or a mask of keys alone needs only one of a pattern's rows.
  HEEDFUL_RULE int32_t pattern_rows() const {
    int32_t rows = 1;
    while (rows < core::min(len_q, height)) rows *= 2;
    return rows;
  }

  // Whether the tensor varies only by sequence and key, and is small enough for one CTA to read.
  bool may_be_padding() const { return heads == 1 && len_q == 1 && count() <= kMaxPaddingSquares; }

  // Returns the call with the block mask, which is put in `sparsity`.
  core::Problem apply(const core::Problem& problem, core::Sparsity& sparsity) const;

  // Returns the call with no such tensor.
  core::Problem without_tensor(const core::Problem& problem) const;

  // Does what `apply` does for the router, with squares that the items of either height fit.
  core::Problem apply_for_route(const core::Problem& problem, core::Sparsity& sparsity) const;

  // Returns the squares for the route that it has chosen.
  DenseSquares fitted_to(const plan::Route& route) const;

  // The times are those of the call's routes with and without the block mask. With `expects_bare`, the first is the
  // bare kernel's.
  bool pays(const plan::Machine& machine, float sparse_time, float dense_time, bool has_prompts,
            bool expects_bare) const;
};

void classify(const DenseSquares& squares, int32_t sms, const core::Execution& execution);

// Takes the place of `classify` for a tensor that may be padding, in a call with a bare kernel. It leaves either the
// block mask or `padded`.
void find_padding(const DenseSquares& squares, int32_t batch, const core::Execution& execution);

}  // namespace heedful::sparse

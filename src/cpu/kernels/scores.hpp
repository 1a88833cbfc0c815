// From queries to scores, and from scores to P: what all attention kernels do alike.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/kernels/exponential.hpp"
#include "cpu/kernels/rows.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

inline constexpr float kHidden = -core::kInfinity;

// The scale of a dot product, in two factors. A small scale's power of two goes into the query, which is exact, so that
// no dot product overflows where its score is finite.
struct DotScale {
  float query = 1.0F;
  float product = 1.0F;
};

inline DotScale dot_scale(const Block& block, int32_t kv_head) {
  const core::Problem& problem = *block.problem;
  const double scale = double{problem.scoring.scale} * problem.scales.q.at(block.sequence->index, kv_head) *
                       problem.scales.k.at(block.sequence->index, kv_head);
  const auto power = bits_as<float>(bits_as<int32_t>(static_cast<float>(scale)) & kInfinityBits);
  if (power >= 1.0F) return {1.0F, static_cast<float>(scale)};
  const float query = core::max(power, 0x1p-126F);
  return {query, static_cast<float>(scale / query)};
}

// What a block knows of one of its rows.
struct RowInfo {
  RowPlace place;
  int32_t position;
  core::VisibleKeys visible;
};

HEEDFUL_RULE RowInfo row_info(const Block& block, int32_t kv_head, int32_t row) {
  const RowPlace place = block.place(kv_head, row);
  return {place, block.position(row), block.sequence->visible(*block.problem, place.query)};
}

// Pads with zeros to whole vectors.
[[gnu::noinline]] inline void load_scaled(const void* from, DType type, int dim, float factor, float* to) {
  with_float_type(type, [=](auto tag) {
    read_vectors<tag()>(from, 1, dim, [=](int index, Floats x) { store(to + index, x * factor); });
  });
}

// Writes the row's query, rotated and times `factor`.
[[gnu::noinline]] inline void load_query(const Block& block, RowPlace place, float factor, float* to) {
  const core::Problem& problem = *block.problem;
  const void* stored = block.row_of(problem.q, place);
  alignas(kLineBytes) FloatRow rotated;
  if (problem.rotary) {
    transfer_row({.from = stored,
                  .to = rotated.data(),
                  .from_type = problem.q.dtype,
                  .to_type = problem.q.dtype,
                  .dim = problem.shape.dim,
                  .rotary = &problem.rotary,
                  .position = core::query_rotary_position(problem.rotary, *block.sequence, place.query)});
    stored = rotated.data();
  }
  load_scaled(stored, problem.q.dtype, problem.shape.dim, factor, to);
}

// Likewise MLA's second query, which multiplies V and is never rotated.
inline void load_latent_query(const Block& block, RowPlace place, float factor, float* to) {
  const core::Problem& problem = *block.problem;
  load_scaled(block.row_of(problem.q_latent, place), problem.q_latent.dtype, problem.shape.dim_v, factor, to);
}

inline void apply_softcap(float softcap, float* scores, int count) {
  for (int index = 0; index < count; index += kLanes) {
    store(scores + index, tanh(load(scores + index) / softcap) * softcap);
  }
}

// The keys whose scores need no offset in any of the rows, but for the mask, the bias and the block mask.
inline core::KeyRange plain_keys(const Block& block, std::span<const RowInfo> rows) {
  // This names every field, so a new option does not compile until it is known to leave these keys plain.
  const auto& [scale, softcap, alibi_slopes, bias, mask, tree_mask, sink_logits, sums_in_fp16] = block.problem->scoring;
  if (alibi_slopes) return {};
  const core::Sequence& sequence = *block.sequence;
  core::KeyRange common{0, sequence.len_k};
  for (const RowInfo& row : rows) common = overlap(common, row.visible.window);
  return tree_mask ? overlap(common, {0, core::max(sequence.len_k - sequence.len_q, 0)}) : common;
}

// Hides offsets[i] where `mask` is false at column `column` + i.
inline void hide_masked(const Block& block, const core::ScoreTensor& mask, RowPlace place, int64_t column, int count,
                        float* offsets) {
  const auto* flags = static_cast<const std::byte*>(mask.row(block.sequence->index, place.head, place.query));
  read_vectors<DType::kBool>(flags + (column * mask.key_stride), mask.key_stride, count, [=](int index, Floats flag) {
    store(offsets + index, flag == 0.0F ? splat(kHidden) : load(offsets + index));
  });
}

// Hides offsets[i] where the block mask hides key `keys.begin` + i.
inline void hide_by_squares(const SquareRows& row, core::KeyRange keys, float* offsets) {
  constexpr unsigned kWordKeys = core::BlockMask::kWordKeys;
  std::array<uint32_t, (kMaxTileKeys / kWordKeys) + 2> words{};
  row.write_words(keys, words.data());
  const Words lane_bits = (Words{} + 1U) << bits_as<Words>(count_from(0));
  for (int index = 0; index < keys.size(); index += kLanes) {
    const unsigned bit = (keys.begin % kWordKeys) + index;
    const uint64_t pair = words[bit / kWordKeys] | (uint64_t{words[(bit / kWordKeys) + 1]} << kWordKeys);
    const Words shown = lane_bits & static_cast<uint32_t>(pair >> (bit % kWordKeys));
    store(offsets + index, shown == 0 ? splat(kHidden) : load(offsets + index));
  }
}

// Writes what ALiBi and the bias add to a row's scores, or kHidden where a rule or mask hides the key. The last vector
// is filled up with kHidden, and one more may be overwritten.
[[gnu::noinline]] inline void score_offsets(const Block& block, const RowInfo& row, core::KeyRange keys,
                                            float* offsets) {
  const core::Scoring& scoring = block.problem->scoring;
  const int count = keys.size();
  const bool biased = static_cast<bool>(scoring.bias);
  if (biased) {
    const core::ScoreTensor& bias = scoring.bias;
    const auto* start = static_cast<const std::byte*>(bias.row(block.sequence->index, row.place.head, row.place.query));
    load_floats(start + (keys.begin * bias.key_stride * core::element_bytes(bias.dtype)), bias.dtype, bias.key_stride,
                count, offsets);
  }

  const float slope = scoring.alibi_slopes ? scoring.alibi_slopes.at(block.sequence->index, row.place.head) : 0.0F;
  const auto first_distance = static_cast<float>(int64_t{keys.begin} - row.position);
  const core::KeyRange sinks = overlap(row.visible.sinks, keys);
  const core::KeyRange window = overlap(row.visible.window, keys);
  for (int index = 0; index < count; index += kLanes) {
    const Ints step = count_from(index);
    const auto within = [&](core::KeyRange range) {
      return (step >= range.begin - keys.begin) & (step < range.end - keys.begin);
    };
    const Floats distance = magnitude(__builtin_convertvector(step, Floats) + first_distance);
    const Floats offset = (biased ? load(offsets + index) : Floats{}) - (distance * slope);
    store(offsets + index, (within(sinks) | within(window)) != 0 ? offset : splat(kHidden));
  }

  if (scoring.mask) hide_masked(block, scoring.mask, row.place, keys.begin, count, offsets);
  if (const core::BlockMask* const mask = core::block_mask_of(*block.problem)) {
    hide_by_squares({mask, block.sequence->index, row.place.head, 1, row.place.query, row.place.query}, keys, offsets);
  }
  if (scoring.tree_mask) {
    const int32_t tree_start = block.sequence->len_k - block.sequence->len_q;
    const int32_t first = core::max(keys.begin, tree_start);
    if (first < keys.end) {
      hide_masked(block, scoring.tree_mask, row.place, first - tree_start, keys.end - first,
                  offsets + (first - keys.begin));
    }
  }
}

// A hidden score is hidden whatever it was, infinite included.
template <class Vector>
HEEDFUL_RULE void add_offsets(float* scores, Vector offsets) {
  store(scores, offsets == kHidden ? offsets : load<Vector>(scores) + offsets);
}

// What is subtracted from scores whose maximum is `largest`. Until a key is seen it must not be -inf.
HEEDFUL_RULE Floats softmax_shift(Floats largest) { return largest == kHidden ? Floats{} : largest; }

}  // namespace heedful::cpu::HEEDFUL_ISA

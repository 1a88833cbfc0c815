// The products of ManyRows for decode on AMX, where a KV head's rows fill at most one tile, so that each key is used
// once. K goes to the tiles straight from the cache. V is only paired, and P is transposed instead:
//   acc[row][channel] += probs[row][key] x V[key][channel]
// The cache is BF16, and its dims are whole chunks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels/bf16/panels.hpp"
#include "cpu/kernels/bf16/tiles.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

class OneTileProducts : public Bf16Panels<kLanes> {
 public:
  static constexpr int kTileKeys = kChunk;
  static constexpr int kMemoryBoundRows = kPanelRows;

  // Both stay valid, since a V of whole chunks is never staged.
  void set_keys(HeadRows rows, int /*count*/, Prefetchers& /*next*/) { keys_ = rows; }
  void set_values(HeadRows rows, int /*count*/, Prefetchers& /*next*/) { values_ = rows; }

  template <int Vectors>
  [[gnu::noinline]] void score(const Step& step, Prefetchers& next) {
    const Pairs* const queries = queries_of(step.first_row);
    zero_tile<kFirstScores>();
    zero_tile<kSecondScores>();
    add_scores(keys_, step, key_chunks_, queries, next);
    if (problem_->q_latent)
      add_scores(values_, step, chunks_ - key_chunks_, queries + (key_chunks_ * kChunkPairs<kPanelRows>), next);
    store_tile<kFirstScores>(step.scores, kLineBytes);
    store_tile<kSecondScores>(step.scores + kTileFloats, kLineBytes);
    scale_scores<Vectors>(step);
  }

  // The accumulators are [chunk of channels][half][row], with the halves of Interleaved.
  template <int Vectors>
  [[gnu::noinline]] void accumulate(const Step& step, const PerRow<Vectors>& rescale, Prefetchers& next) {
    store(probs_.data(), load_transposed(reinterpret_cast<const float*>(probs_.data()), kPanelRows));
    rescale_acc(step.acc, rescale[0]);
    // Past the last key P is 0, but the values must still be finite.
    std::array<const std::byte*, kTileKeys> rows;
    for (int key = 0; key < kTileKeys; ++key)
      rows[key] = values_[step.tile_offset + core::min(key, step.keys.size() - 1)];
    // A tile cannot load what is still being stored, so the pairing runs a chunk ahead.
    const int chunks = problem_->shape.dim_v / kChunk;
    pair_values(rows, 0, next);
    load_tile<kProbs>(probs_.data(), kLineBytes);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      if (chunk + 1 < chunks) pair_values(rows, chunk + 1, next);
      float* const acc = step.acc + (chunk * 2 * kTileFloats);
      add_values<0>(acc, &paired_[chunk % 2][0].low);
      add_values<1>(acc + kTileFloats, &paired_[chunk % 2][0].high);
    }
  }

  void write_row(const float* acc, int row, float* to) const {
    for (int channel = 0; channel < problem_->shape.dim_v; channel += kChunk, acc += 2 * kTileFloats) {
      store(to + channel, load(acc + (row * kLanes)));
      store(to + channel + kLanes, load(acc + kTileFloats + (row * kLanes)));
      reorder_two<Order::kAsStored>(DType::kBFloat16, to + channel);
    }
  }

 private:
  static constexpr int kTileFloats = kLanes * kLanes;
  // Tile registers are not renamed, so each product takes two sets of operands in turn.
  static constexpr int kFirstScores = 6;
  static constexpr int kSecondScores = 7;
  static constexpr int kProbs = 4;
  // A call to Prefetchers::fetch asks for so many lines. Both products ask for as many as they read.
  static constexpr int kFetchLines = 2 * Prefetcher::kStreams;

  // Half of a step's keys. A tile takes rows that are evenly spaced, as they are within a page. Others are copied.
  HEEDFUL_RULE LeftOperand half_of(HeadRows cache, const Step& step, int half, int chunks) {
    const int first = step.tile_offset + (half * kLanes);
    const int count = core::min(step.keys.size() - (half * kLanes), kLanes);
    if (count == kLanes) {
      const auto address = [&](int key) { return reinterpret_cast<intptr_t>(cache.rows[first + key]); };
      const int64_t stride = address(1) - address(0);
      int64_t uneven = 0;
      for (int key = 0; key < kLanes; ++key) uneven |= address(key) - address(0) - (key * stride);
      if (uneven == 0) return {reinterpret_cast<const uint16_t*>(cache[first]), stride, kLineBytes};
    }
    for (int key = 0; key < count; ++key) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        copies_[half][(chunk * kLanes) + key] = load(cache[first + key] + (chunk * kLineBytes));
      }
    }
    return {reinterpret_cast<const uint16_t*>(copies_[half].data()), kLineBytes, kLanes * kLineBytes};
  }

  HEEDFUL_RULE void add_scores(HeadRows cache, const Step& step, int chunks, const Pairs* queries, Prefetchers& next) {
    const std::array halves{half_of(cache, step, 0, chunks), half_of(cache, step, 1, chunks)};
    for (int chunk = 0; chunk < chunks; ++chunk, queries += kChunkPairs<kPanelRows>) {
      if (chunk % 2 == 0) {
        add_chunk<0>(halves, chunk, queries);
      } else {
        add_chunk<1>(halves, chunk, queries);
      }
      for (int lines = 0; lines < kTileKeys; lines += kFetchLines) next.fetch();
    }
  }

  template <int Set>
  HEEDFUL_RULE static void add_chunk(const std::array<LeftOperand, 2>& halves, int64_t chunk, const Pairs* queries) {
    constexpr int kQueries = 3 * Set;
    constexpr int kKeys = kQueries + 1;
    const auto rows = [&](int half) {
      return reinterpret_cast<const std::byte*>(halves[half].data) + (chunk * halves[half].chunk_bytes);
    };
    load_tile<kQueries>(queries, kLineBytes);
    load_tile<kKeys>(rows(0), halves[0].row_bytes);
    multiply_tiles<kFirstScores, kKeys, kQueries>();
    load_tile<kKeys + 1>(rows(1), halves[1].row_bytes);
    multiply_tiles<kSecondScores, kKeys + 1, kQueries>();
  }

  // Few rows have a new maximum in a tile.
  HEEDFUL_RULE void rescale_acc(float* acc, Floats factors) const {
    const int64_t floats = int64_t{problem_->shape.dim_v} * kPanelRows;
    for (int row = 0; row < kPanelRows; ++row) {
      const float factor = factors[row];
      if (factor == 1.0F) continue;
      for (int64_t at = row * kLanes; at < floats; at += kTileFloats) store(acc + at, load(acc + at) * factor);
    }
  }

  HEEDFUL_RULE void pair_values(const std::array<const std::byte*, kTileKeys>& rows, int64_t chunk, Prefetchers& next) {
    Interleaved* to = paired_[chunk % 2].data();
#pragma GCC unroll 16
    for (int key = 0; key < kTileKeys; key += 2, ++to) {
      if (key % kFetchLines == 0) next.fetch();
      const auto [low, high] =
          interleave(load(rows[key] + (chunk * kLineBytes)), load(rows[key + 1] + (chunk * kLineBytes)));
      to->low = low;
      to->high = high;
    }
  }

  template <int Set>
  HEEDFUL_RULE static void add_values(float* acc, const Floats* values) {
    constexpr int kAcc = 2 * Set;
    constexpr int kValues = kAcc + 1;
    load_tile<kAcc>(acc, kLineBytes);
    load_tile<kValues>(values, sizeof(Interleaved));
    multiply_tiles<kAcc, kProbs, kValues>();
    store_tile<kAcc>(acc, kLineBytes);
  }

  HeadRows keys_;
  HeadRows values_;
  std::array<std::array<Floats, kMaxDim / kChunk * kLanes>, 2> copies_;  // [half][chunk][key]
  std::array<std::array<Interleaved, kTileKeys / 2>, 2> paired_;         // for two chunks of channels
};

}  // namespace heedful::cpu::HEEDFUL_ISA

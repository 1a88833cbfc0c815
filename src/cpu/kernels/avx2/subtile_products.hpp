// The products of ManyRows for KV heads whose rows make one panel, which is too few to pay for converting a tile
// beforehand. K and V pass through L1 in subtiles of 16 channels. Each is converted under the multiply-adds on the
// one before, so those never wait for the cache.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "cpu/kernels/float_panels.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

class SubtileProducts : public FloatPanels<2 * kLanes> {
 public:
  static constexpr int kMinRows = kMinOnePanelRows;
  static constexpr int kMemoryBoundRows = 0;
  // A tile has enough keys to hide the loads and stores of the accumulators, and few enough for two tiles of whole
  // tokens to stay in L2.
  static constexpr int kTileKeys = 36;
  // Keys and channels are written in multiples of at most this.
  static constexpr int kOverrun = kSubtileChannels;

  void set_keys(HeadRows rows, int /*count*/, Prefetchers& /*next*/) { keys_ = rows; }
  void set_values(HeadRows rows, int /*count*/, Prefetchers& /*next*/) { values_ = rows; }

  template <int Vectors>
  void score(const Step& step, Prefetchers& next) {
    with_float_type(read_type(*problem_), [&](auto type) {
      if (dim_ != 0) add_dots<type()>(Term::kKeys, step, next.keys);
      if (latent_dim_ != 0) add_dots<type()>(Term::kLatents, step, next.values);
    });
  }

  template <int Vectors>
  void accumulate(const Step& step, const PerRow<Vectors>& rescale, Prefetchers& next) {
    with_float_type(read_type(*problem_), [&](auto type) { add_values<type()>(step, rescale, next.values); });
  }

 private:
  static constexpr int kVectors = kPanelRows / kLanes;
  // The height of a register tile, in keys or channels. Its accumulators and operands take all the registers but one.
  static constexpr int kMaxHeight = 6;
  // This many register tiles cover a subtile's channels.
  static constexpr int kPasses = core::ceil_div(kSubtileChannels, kMaxHeight);
  static_assert(kTileKeys % kMaxHeight == 0 && kMaxHeight % kPasses == 0);

  template <int Height>
  using RegisterTile = std::array<Floats, Height * kVectors>;
  using Subtile = std::array<float, kTileKeys * kSubtileChannels>;  // [key][channel]
  using RowList = std::array<const std::byte*, kTileKeys + (2 * kMaxHeight)>;

  // Rows of zeros follow the step's own, to fill the last register tile and to be read ahead.
  HEEDFUL_RULE RowList list_rows(HeadRows rows, const Step& step) const {
    RowList list;
    const int count = step.keys.size();
    for (int key = 0; key < count; ++key) list[key] = rows[step.tile_offset + key];
    for (int key = 0; key < 2 * kMaxHeight; ++key) list[count + key] = zeros_.data();
    return list;
  }

  template <DType Type>
  static constexpr int64_t kSubtileBytes = int64_t{kSubtileChannels} * core::element_bytes(Type);

  // Converts one key of a subtile.
  template <DType Type>
  HEEDFUL_RULE static void convert(const std::byte* from, float* to) {
    store(to, load_as_floats<Type>(from));
    store(to + kLanes, load_as_floats<Type>(from + (kSubtileBytes<Type> / 2)));
  }

  // Prefetches as much of the next tile as a subtile of `Keys` keys is of this one.
  template <DType Type, int Keys>
  HEEDFUL_RULE static void keep_pace(Prefetcher& next) {
    for (int64_t bytes = 0; bytes < Keys * kSubtileBytes<Type>; bytes += Prefetcher::kFetchBytes) next.fetch();
  }

  // tile[i][row] += scalars[i x Across] x rows[row]
  template <int Height, int Across>
  HEEDFUL_RULE static void multiply(const float* scalars, const float* rows, RegisterTile<Height>& tile) {
    const PerRow<kVectors> vectors{load(rows), load(rows + kLanes)};
#pragma GCC unroll 6
    for (int i = 0; i < Height; ++i) {
      const Floats scalar = splat(scalars[i * Across]);
#pragma GCC unroll 2
      for (int vector = 0; vector < kVectors; ++vector) {
        Floats sum = tile[(i * kVectors) + vector];
        // Assembly keeps each FMA in place and in order. With no register to spare, GCC would spill accumulators.
        asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(scalar), "x"(vectors[vector]));
        tile[(i * kVectors) + vector] = sum;
      }
    }
  }

  // A subtile of K holds the keys of one register tile. The last term scales the scores.
  template <DType Type>
  [[gnu::noinline, gnu::flatten]] void add_dots(Term term, const Step& step, Prefetcher& next) {
    const bool latent = term == Term::kLatents;
    const bool adds = latent && dim_ != 0;
    const int dim = latent ? latent_dim_ : dim_;
    const int64_t row_bytes = int64_t{dim} * core::element_bytes(Type);
    const float* const queries = &(latent ? latent_queries_ : queries_)[panel_offset<kPanelRows>(step.first_row, dim)];
    const float scale = latent || latent_dim_ == 0 ? scale_ : 1.0F;
    const RowList list = list_rows(latent ? values_ : keys_, step);
    const std::byte* const* rows = list.data();
    float* subtile = subtiles_[0].data();
    float* next_subtile = subtiles_[1].data();
    for (int key = 0; key < kMaxHeight; ++key) convert<Type>(rows[key], subtile + (key * kSubtileChannels));

    const float* const end = step.scores + (step.keys.size() * kPanelRows);
    for (float* scores = step.scores; scores < end; scores += kMaxHeight * kPanelRows) {
      RegisterTile<kMaxHeight> tile{};
      const float* panel = queries;
      int64_t next_offset = 0;
#pragma GCC unroll 1
      do {
        next_offset += kSubtileBytes<Type>;
        if (next_offset == row_bytes) {
          next_offset = 0;
          rows += kMaxHeight;
        }
        keep_pace<Type, kMaxHeight>(next);
#pragma GCC unroll 16
        for (int channel = 0; channel < kSubtileChannels; ++channel, panel += kPanelRows) {
          if (const int key = channel / 2; channel % 2 == 0 && key < kMaxHeight) {
            convert<Type>(rows[key] + next_offset, next_subtile + (key * kSubtileChannels));
          }
          multiply<kMaxHeight, kSubtileChannels>(subtile + channel, panel, tile);
        }
        std::swap(subtile, next_subtile);
      } while (next_offset != 0);
#pragma GCC unroll 12
      for (int index = 0; index < kMaxHeight * kVectors; ++index) {
        float* const score = scores + (index * kLanes);
        store(score, (adds ? load(score) + tile[index] : tile[index]) * scale);
      }
    }
  }

  // What the passes over a subtile of V share. Each converts its slice of the next subtile's keys.
  struct ValueSubtile {
    const float* values;
    const float* probs;
    float* acc;
    int slice_keys;
    const std::byte* const* next_rows;
    int64_t next_offset;
    float* next_values;
  };

  template <DType Type, int Pass>
  HEEDFUL_RULE static void add_channels(const ValueSubtile& subtile, const PerRow<kVectors>& rescale) {
    constexpr int kFirst = Pass * kSubtileChannels / kPasses;
    constexpr int kHeight = ((Pass + 1) * kSubtileChannels / kPasses) - kFirst;
    // Rows that lie a token apart share a few sets of L1, so it holds only the next few.
    constexpr int kRowsInFlight = 4;
    RegisterTile<kHeight> tile{};
    const float* values = subtile.values + kFirst;
    const float* probs = subtile.probs;
    const std::byte* const* row = subtile.next_rows + (Pass * subtile.slice_keys);
    const std::byte* const* const end = row + subtile.slice_keys;
    float* converted = subtile.next_values + (Pass * subtile.slice_keys * kSubtileChannels);
    do {
      __builtin_prefetch(row[kRowsInFlight] + subtile.next_offset + kSubtileBytes<Type> - 1);
      convert<Type>(*row + subtile.next_offset, converted);
      converted += kSubtileChannels;
#pragma GCC unroll 3
      for (int key = 0; key < kPasses; ++key, values += kSubtileChannels, probs += kPanelRows) {
        multiply<kHeight, 1>(values, probs, tile);
      }
    } while (++row != end);
    const PerRow<kVectors> factors{rescale[0], rescale[1]};  // a copy cannot alias the accumulators
#pragma GCC unroll 12
    for (int index = 0; index < kHeight * kVectors; ++index) {
      float* const sum = subtile.acc + (kFirst * kPanelRows) + (index * kLanes);
      store(sum, (load(sum) * factors[index % kVectors]) + tile[index]);
    }
  }

  // A subtile of V holds all the step's keys.
  template <DType Type>
  [[gnu::noinline, gnu::flatten]] void add_values(const Step& step, const PerRow<kVectors>& rescale, Prefetcher& next) {
    const RowList list = list_rows(values_, step);
    const int slice_keys = core::ceil_div(step.keys.size(), kPasses);
    const int subtiles = problem_->shape.dim_v / kSubtileChannels;
    // The rows of zeros score NaN against an infinite query.
    std::memset(step.scores + (step.keys.size() * kPanelRows), 0, sizeof(float) * (kPasses - 1) * kPanelRows);
    for (int key = 0; key < slice_keys * kPasses; ++key)
      convert<Type>(list[key], &subtiles_[0][key * kSubtileChannels]);
    for (int index = 0; index < subtiles; ++index) {
      const ValueSubtile subtile{.values = subtiles_[index % 2].data(),
                                 .probs = step.scores,
                                 .acc = step.acc + (index * kSubtileChannels * kPanelRows),
                                 .slice_keys = slice_keys,
                                 .next_rows = list.data(),
                                 .next_offset = core::min(index + 1, subtiles - 1) * kSubtileBytes<Type>,
                                 .next_values = subtiles_[(index + 1) % 2].data()};
      [&]<int... Pass>(std::integer_sequence<int, Pass...>) {
        ((keep_pace<Type, kTileKeys / kPasses>(next), add_channels<Type, Pass>(subtile, rescale)), ...);
      }(std::make_integer_sequence<int, kPasses>{});
    }
  }

  HeadRows keys_;
  HeadRows values_;
  alignas(kLineBytes) std::array<Subtile, 2> subtiles_;
  alignas(kLineBytes) std::array<std::byte, sizeof(FloatRow)> zeros_;  // never written
};

}  // namespace heedful::cpu::HEEDFUL_ISA

// What the host and the sparse kernel agree on. Its compile-time shapes are those of the decode kernel.
#pragma once

#include "core/records.hpp"
#include "cuda/decode/config.hpp"
#include "cuda/sparse/call.hpp"

namespace heedful::sparse {

using decode::Config;
using decode::Instance;
using decode::kThreads;
using decode::kWarps;

// The kernels that are built for a family's compute capability and a type. A subtile must not span two squares of a
// block mask, so it has at most 64 keys.
template <int kTarget, core::DType kType>
constexpr auto configs() {
  using enum decode::Kind;
  // clang-format off
  constexpr auto kAll = std::to_array<Config>({
      {kType, false,  64, kGeneral},
      {kType, false, 128, kGeneral}, {kType, false, 128, kGeneral, 2},
      {kType, false, 256, kGeneral}, {kType, false, 256, kGeneral, 1},
      {kType, false, 512, kGeneral},
      {kType, false, 512, kMla},     {kType, false, 512, kMla, 1, 2},
      {kType, true,  128, kGeneral},
      {kType, true,  256, kGeneral},
      {kType, true,  512, kGeneral},
      {kType, true,  512, kMla},
  });
  // clang-format on
  constexpr auto is_wanted = [](const Config& config) { return decode::is_built(config, kTarget); };
  std::array<Config, std::ranges::count_if(kAll, is_wanted)> built{};
  std::ranges::copy_if(kAll, built.begin(), is_wanted);
  return built;
}

inline constexpr int kStateBytes = 640;

// A tail follows the decode kernel's shared memory, and holds an ItemState. With MLA it holds the scales of records,
// and the state lies in the header, since Turing has no room for both.
constexpr int tail_bytes(const Config& config, int stages, bool has_records) {
  if (!config.is_mla()) return kStateBytes;
  return has_records ? stages * config.tile_keys() * kScaleBytes : 0;
}

constexpr size_t shared_bytes(const Config& config, int rows, int stages) {
  return config.shared_bytes(rows, stages) + tail_bytes(config, stages, true);
}

static_assert(std::ranges::all_of(configs<75, core::DType::kFloat16>(), [](const Config& config) {
  return shared_bytes(config, config.warp_rows(), 1) <= size_t{64} * 1024;
}));

std::string name_of(const Config& config);

struct Parameters : decode::Parameters, Call {
  int32_t tail_offset;
};

}  // namespace heedful::sparse

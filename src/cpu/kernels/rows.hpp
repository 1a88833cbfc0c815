// Whole rows of any length and type: converted, rounded, merged and rotated. No byte outside a stored row is touched.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/rotary.hpp"
#include "cpu/kernels.hpp"
#include "cpu/kernels/formats.hpp"

namespace heedful::cpu::HEEDFUL_ISA {

// Calls consume(index, floats) for each vector of a row. The last is padded with zeros.
template <DType Type, class Consume>
HEEDFUL_RULE void read_vectors(const void* row, int64_t stride, int count, Consume consume) {
  constexpr int64_t kBytes = core::element_bytes(Type);
  const auto* from = static_cast<const std::byte*>(row);
  int index = 0;
  if (stride == 1) {
    for (; index + kLanes <= count; index += kLanes) consume(index, load_as_floats<Type>(from + (index * kBytes)));
  }
  for (; index < count; index += kLanes) {
    std::array<std::byte, kLanes * kBytes> gathered{};
    const int lanes = core::min(kLanes, count - index);
#pragma GCC unroll 1
    for (int lane = 0; lane < lanes; ++lane) {
      std::memcpy(&gathered[lane * kBytes], from + ((index + lane) * stride * kBytes), kBytes);
    }
    consume(index, load_as_floats<Type>(gathered.data()));
  }
}

[[gnu::noinline]] inline void load_floats(const void* from, DType type, int64_t stride, int count, float* to) {
  with_float_type(type, [=](auto tag) {
    read_vectors<tag()>(from, stride, count, [=](int index, Floats x) { store(to + index, x); });
  });
}

[[gnu::noinline]] inline void store_floats(const float* from, float factor, int count, void* to, DType type) {
  with_float_type(type, [=](auto tag) {
    constexpr int64_t kBytes = core::element_bytes(tag());
    auto* bytes = static_cast<std::byte*>(to);
    int index = 0;
    for (; index + kLanes <= count; index += kLanes) {
      store_floats_as<tag()>(bytes + (index * kBytes), load(from + index) * factor);
    }
    if (index == count) return;
    std::array<std::byte, kLanes * kBytes> last;
    store_floats_as<tag()>(last.data(), load(from + index) * factor);
    std::memcpy(bytes + (index * kBytes), last.data(), (count - index) * kBytes);
  });
}

// One copy of the code, so that splits give the same bits whichever threads ran them.
[[gnu::noinline]] inline void merge_row(double* total, double old_weight, const float* partial, double new_weight,
                                        int count) {
  for (int index = 0; index < count; ++index)
    total[index] = (total[index] * old_weight) + (partial[index] * new_weight);
}

using FloatRow = std::array<float, kMaxDim>;

inline void rotate_row(const core::Rotary& tables, int32_t position, FloatRow& row) {
  const core::Rotary rotary = tables;  // a copy cannot alias the row, so the loop vectorises
  const int pairs = rotary.width / 2;
  const auto load_angles = [&](const core::FloatMatrix& table, FloatRow& to) {
    const int64_t offset = table.offset(position, 0) * core::element_bytes(table.dtype);
    load_floats(static_cast<const std::byte*>(table.data) + offset, table.dtype, table.column_stride, pairs, to.data());
  };
  alignas(kLineBytes) FloatRow cos;
  alignas(kLineBytes) FloatRow sin;
  load_angles(rotary.cos, cos);
  load_angles(rotary.sin, sin);
#pragma GCC ivdep
  for (int pair = 0; pair < pairs; ++pair) {
    const auto [first, second] = core::paired_channels(rotary, pair);
    const core::Pair<float> rotated = core::rotate<float>({row[first], row[second]}, cos[pair], sin[pair]);
    row[first] = rotated.first;
    row[second] = rotated.second;
  }
}

// One copy of the code, so that a fused rotation and a separate one give the same bits.
[[gnu::noinline]] inline void transfer_row(const RowTransfer& transfer) {
  int changed = transfer.dim;
  if (transfer.from_type == transfer.to_type && transfer.divisor == 1.0F) {
    changed = transfer.rotary != nullptr ? transfer.rotary->width : 0;
    const size_t bytes = core::element_bytes(transfer.to_type);
    std::memmove(static_cast<std::byte*>(transfer.to) + (changed * bytes),
                 static_cast<const std::byte*>(transfer.from) + (changed * bytes), (transfer.dim - changed) * bytes);
  }
  alignas(kLineBytes) FloatRow row;
  load_floats(transfer.from, transfer.from_type, 1, changed, row.data());
  if (transfer.rotary != nullptr) rotate_row(*transfer.rotary, transfer.position, row);
  if (transfer.divisor != 1.0F) {
    for (int index = 0; index < changed; index += kLanes) store(&row[index], load(&row[index]) / transfer.divisor);
  }
  store_floats(row.data(), 1.0F, changed, transfer.to, transfer.to_type);
}

}  // namespace heedful::cpu::HEEDFUL_ISA

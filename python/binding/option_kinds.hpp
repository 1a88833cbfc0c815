// The kinds of option: how a Python value becomes a field of the C ABI.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "binding/call.hpp"

namespace heedful::python {

// `name` tells the PyTorch ops the option's type. `read` takes the reading, the argument, and the fields to fill.
template <class Read>
struct Kind {
  constexpr Kind(const char* kind_name, Read reader) : name(kind_name), read(reader) {}

  const char* name;
  Read read;
};

// The call whose options are being read. `tokens` and `offsets`, which are its cu_seqlens or absent, tell the batch.
struct Reading {
  Call& call;
  const heedful_tensor& tokens;
  const heedful_tensor& offsets;
  bool appends = false;

  int64_t batch() const { return offsets.dtype != 0 ? std::max<int64_t>(offsets.shape[0] - 1, 0) : tokens.shape[0]; }
};

void read_window(const Reading& reading, Argument in, heedful_optional_int& left, heedful_optional_int& right);
void read_cache_rows(const Reading& reading, Argument in, heedful_tensor& field);
void read_cache_format(const Reading& reading, Argument in, int64_t& field);
void read_splits(const Reading& reading, Argument in, heedful_optional_int& all, heedful_tensor& per_sequence);

namespace kind {

inline constexpr Kind kFlag{"flag", [](auto&, Argument in, int32_t& field) { field = to_flag(in) ? 1 : 0; }};
inline constexpr Kind kInt32Field{"integer", [](auto&, Argument in, int32_t& field) { field = to_int32(in); }};
inline constexpr Kind kInt{"integer", [](auto&, Argument in, int64_t& field) { field = to_integer(in); }};
inline constexpr Kind kIntOrNone{"integer", [](auto&, Argument in, auto& field) { field = to_optional_integer(in); }};
inline constexpr Kind kReal{"real", [](auto& to, Argument in, auto& field) { field = to.call.read_real(in); }};
inline constexpr Kind kFactor{"factor", [](auto& to, Argument in, auto& field) { to.call.add_factor(in, field); }};
inline constexpr Kind kIndices{"indices", [](auto& to, Argument in, auto& field) { to.call.add_indices(in, field); }};
inline constexpr Kind kPerSequence{"indices", [](auto& to, Argument in, auto& field) {
                                     if (given(in)) to.call.add_indices(in, field, std::array{to.batch()});
                                   }};
inline constexpr Kind kPerQuery{
    "indices", [](auto& to, Argument in, auto& field) { to.call.add_indices(in, field, shape_of(to.tokens, 2)); }};
inline constexpr Kind kCacheFormat{"word", read_cache_format};
inline constexpr Kind kCacheRows{"indices", read_cache_rows};
inline constexpr Kind kWindow{"window", read_window};
inline constexpr Kind kSplits{"splits", read_splits};

// `types` is the advice that a refusal gives.
constexpr auto tensor_of(const char* types) {
  return Kind{"tensor", [types](auto& to, Argument in, auto& field) { to.call.add(in, Role::kInput, field, types); }};
}

constexpr auto either(Choice first, Choice second) {
  return Kind{"word", [=](auto&, Argument in, int32_t& field) { field = to_choice(in, {first, second}); }};
}

// For an argument that each operation reads in its own way.
constexpr Kind<std::nullptr_t> custom(const char* name) { return {name, nullptr}; }

}  // namespace kind
}  // namespace heedful::python

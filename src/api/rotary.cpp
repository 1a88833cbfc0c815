// The rotary embedding's tables, positions and choice of keys.
#include "api/numbers.hpp"
#include "api/options.hpp"

namespace heedful::api {
namespace {

using core::RotatedKeys;

RotatedKeys choose_keys(int32_t keys, bool appends, const core::Batching& batching) {
  switch (keys) {
    case HEEDFUL_ROTATE_ALL_KEYS: return RotatedKeys::kAll;
    case HEEDFUL_ROTATE_NO_KEYS: return RotatedKeys::kNone;
    case HEEDFUL_ROTATE_NEW_KEYS:
      forbid(!appends, "rotary.keys", R"(got "new", but nothing is appended; use "all" or "none", or give append)");
      return RotatedKeys::kNew;
    case HEEDFUL_ROTATE_DEFAULT:
      if (appends) return RotatedKeys::kNew;
      forbid(batching.is_cache(), "rotary.keys",
             R"(is required for a cache without append: "none" if it holds rotated keys, else "all")");
      return RotatedKeys::kAll;
    default: core::fail(HEEDFUL_INVALID_ARGUMENT, "rotary.keys: got ", keys, "; expected a HEEDFUL_ROTATE_ constant");
  }
}

}  // namespace

bool is_given(const heedful_rotary& rotary) {
  return is_given(rotary.cos) || is_given(rotary.sin) || rotary.interleaved != 0 ||
         rotary.keys != HEEDFUL_ROTATE_DEFAULT || is_given(rotary.positions_q) || is_given(rotary.positions_k);
}

core::Rotary read_rotary_tables(const CallMemory& memory, const heedful_rotary& options, const TensorArgument& data) {
  const TensorArgument cos = memory.input("rotary.cos", options.cos, kWideFloats);
  const TensorArgument sin = memory.input("rotary.sin", options.sin, kWideFloats);
  if (cos.dtype() != core::DType::kFloat32 && cos.dtype() != data.dtype() && !core::is_fp8(data.dtype())) {
    cos.refuse_type("float32, or the type of ", data.name(), " (", core::name_of(data.dtype()), ")");
  }
  if (cos.rank() != 2 || cos.size(-1) == 0 || cos.size(-1) > data.size(-1) / 2) {
    cos.refuse_shape("[positions, width / 2], for a width from 2 up to the dim, ", data.size(-1));
  }
  sin.require_type_of(cos);
  sin.require_shape(cos.shape(), "the shape of rotary.cos");

  core::Rotary rotary;
  rotary.cos = cos.float_matrix();
  rotary.sin = sin.float_matrix();
  rotary.positions = cos.size(-2);
  rotary.width = 2 * cos.size(-1);
  rotary.interleaved = options.interleaved != 0;
  return rotary;
}

core::Rotary read_attention_rotary(const CallMemory& memory, const heedful_rotary& options, const TensorArgument& q,
                                   const TensorArgument& k, const std::optional<NewTokens>& appended,
                                   const core::Batching& batching) {
  core::Rotary rotary = read_rotary_tables(memory, options, q);
  rotary.keys = choose_keys(options.keys, appended.has_value(), batching);
  rotary.positions_q = read_per_token(memory, "rotary.positions_q", options.positions_q, q.token_shape());

  forbid(rotary.keys == RotatedKeys::kNone && is_given(options.positions_k), "rotary.positions_k",
         R"(has no use, since keys is "none"; leave it out)");
  Axes keys = batching.page_table ? Axes{batching.k_rows, batching.k_slots} : k.token_shape();
  if (appended && rotary.keys == RotatedKeys::kNew) keys = appended->k.token_shape();
  rotary.positions_k = read_per_token(memory, "rotary.positions_k", options.positions_k, keys);
  return rotary;
}

}  // namespace heedful::api

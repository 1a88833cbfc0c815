// The factors between stored and real values.
#include "api/numbers.hpp"
#include "api/options.hpp"
#include "core/append.hpp"

namespace heedful::api {
namespace {

template <class CheckShape>
core::Factor read_factor(const CallMemory& memory, const char* name, const heedful_factor& factor,
                         const CheckShape& check_shape) {
  const std::optional<float> number = finite_float(name, factor.number);
  if (!is_given(factor.tensor)) return {.table = {}, .number = number.value_or(1.0F)};
  forbid(number.has_value(), name, "got both a number and a tensor; give one");
  const TensorArgument table = memory.input(name, factor.tensor, {core::DType::kFloat32});
  check_shape(table);
  return {.table = table.matrix<float>(), .number = 1.0F};
}

void require_one_element(const TensorArgument& tensor) {
  for (int axis = -tensor.rank(); axis < 0; ++axis) {
    if (tensor.size(axis) != 1) tensor.refuse_shape("one element");
  }
}

}  // namespace

bool is_given(const heedful_factor& factor) { return is_given(factor.number) || is_given(factor.tensor); }

core::Factor read_head_factor(const CallMemory& memory, const char* name, const heedful_factor& factor, int32_t batch,
                              int32_t kv_heads) {
  return read_factor(memory, name, factor, [&](const TensorArgument& table) {
    table.require_broadcast({batch, kv_heads}, "[batch, kv_heads]");
  });
}

core::Scales read_scales(const CallMemory& memory, const heedful_scales& scales, int32_t batch, int32_t kv_heads) {
  return {.q = read_head_factor(memory, "q_scale", scales.q_scale, batch, kv_heads),
          .k = read_head_factor(memory, "k_scale", scales.k_scale, batch, kv_heads),
          .v = read_head_factor(memory, "v_scale", scales.v_scale, batch, kv_heads),
          .out = read_factor(memory, "out_scale", scales.out_scale, require_one_element)};
}

core::Scales read_mla_scales(const CallMemory& memory, const heedful_mla_decode_args& args, int32_t batch) {
  const core::Factor kv = read_factor(memory, "kv_scale", args.kv_scale, require_one_element);
  return {.q = read_head_factor(memory, "q_scale", args.q_scale, batch, 1),
          .k = kv,
          .v = kv,
          .out = read_factor(memory, "out_scale", args.out_scale, require_one_element)};
}

void check_divisor(const char* name, const core::Factor& factor) {
  if (core::is_divisor(factor.number)) return;
  core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got ", factor.number,
             "; an append divides by it, so it must be neither 0 nor subnormal");
}

}  // namespace heedful::api

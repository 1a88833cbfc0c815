// The C ABI of packing.
#include <array>

#include "api/dispatch.hpp"
#include "api/numbers.hpp"
#include "api/options.hpp"
#include "api/packed_argument.hpp"
#include "api/status.hpp"

namespace heedful::api {
namespace {

using core::Operand;

// Everything that is written has been declared to `memory`.
core::PackProblem read_problem(const CallMemory& memory, Operand operand, const TensorArgument& source,
                               const PackedArgument& packed, const heedful_tensor& seqlens) {
  source.require_rank(4, "[batch, len, heads, dim]");
  check_heads(source);
  check_token_count(source);
  memory.read(source);
  source.require_shape({packed.data().size(-4), source.tokens(), packed.data().size(-3), packed.dim()},
                       "the batch, heads and dim that it is packed to");
  if (int64_t{packed.length()} + source.tokens() > packed.capacity()) {
    source.refuse(HEEDFUL_INVALID_ARGUMENT, "got ", source.tokens(), " tokens to go after ", packed.length(),
                  ", but there is room for ", packed.capacity(), " in all");
  }
  return {.operand = operand,
          .dim = packed.dim(),
          .offset = packed.length(),
          .source = source.head_tensor(),
          .seqlens = read_per_sequence(memory, "seqlens", seqlens, source.outers()),
          .rotary = {},
          .packed = packed.tensor()};
}

core::Rotary read_rotary(const CallMemory& memory, const heedful_rotary* given, Operand operand,
                         const TensorArgument& source) {
  const Versioned options("rotary", given);
  if (!is_given(*options)) return {};
  forbid(options->keys != HEEDFUL_ROTATE_DEFAULT, "rotary.keys", "has no use in packing; leave it unset");
  const bool is_queries = operand == Operand::kQueries;
  forbid(is_queries && is_given(options->positions_k), "rotary.positions_k", "has no use in pack_q; give positions_q");
  forbid(!is_queries && is_given(options->positions_q), "rotary.positions_q",
         "has no use in pack_kv; give positions_k");
  core::Rotary rotary = read_rotary_tables(memory, *options, source);
  rotary.positions_q = is_queries
                           ? read_per_token(memory, "rotary.positions_q", options->positions_q, source.token_shape())
                           : read_per_token(memory, "rotary.positions_k", options->positions_k, source.token_shape());
  return rotary;
}

void write(CallMemory& memory, const PackedArgument& packed) {
  memory.write(packed.data());
  memory.write(packed.exponents());
}

void run(std::span<const core::PackProblem> problems, const CallMemory& memory, const heedful_execution& execution) {
  const Target target = choose_target(execution, memory.device());
  target.backend.pack(problems, backend_execution(execution, target));
}

void pack_q(const heedful_pack_q_args& args, const heedful_execution& execution) {
  const TensorArgument q("q", args.q);
  const PackedArgument packed({"packed", "packed.data", "packed.exponents"}, args.packed);
  CallMemory memory(q, Touches::kEverything);
  write(memory, packed);
  std::array problems{read_problem(memory, Operand::kQueries, q, packed, args.seqlens)};
  problems[0].rotary = read_rotary(memory, args.rotary, Operand::kQueries, q);
  run(problems, memory, execution);
}

void pack_kv(const heedful_pack_kv_args& args, const heedful_execution& execution) {
  const TensorArgument k("k", args.k);
  const TensorArgument v("v", args.v);
  check_pair(k, v);
  const PackedArgument packed_k({"packed_k", "packed_k.data", "packed_k.exponents"}, args.packed_k);
  const PackedArgument packed_v({"packed_v", "packed_v.data", "packed_v.exponents"}, args.packed_v);
  packed_v.require_width_of(packed_k);
  forbid(packed_v.length() != packed_k.length(), "packed_v",
         "its length differs from that of packed_k; make them agree");
  CallMemory memory(k, Touches::kEverything);
  write(memory, packed_k);
  write(memory, packed_v);
  std::array problems{read_problem(memory, Operand::kKeys, k, packed_k, args.seqlens),
                      read_problem(memory, Operand::kValues, v, packed_v, args.seqlens)};
  problems[0].rotary = read_rotary(memory, args.rotary, Operand::kKeys, k);
  run(problems, memory, execution);
}

}  // namespace
}  // namespace heedful::api

heedful_status heedful_pack_q(const heedful_pack_q_args* args, const heedful_execution* execution) {
  return heedful::api::run_operation(heedful::api::pack_q, args, execution);
}

heedful_status heedful_pack_kv(const heedful_pack_kv_args* args, const heedful_execution* execution) {
  return heedful::api::run_operation(heedful::api::pack_kv, args, execution);
}

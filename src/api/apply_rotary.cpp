// The C ABI of the rotary embedding on its own.
#include "api/dispatch.hpp"
#include "api/numbers.hpp"
#include "api/options.hpp"
#include "api/status.hpp"
#include "api/versioned.hpp"

namespace heedful::api {
namespace {

void apply_rotary(const heedful_apply_rotary_args& args, const heedful_execution& execution) {
  const Versioned rotary("rotary", args.rotary);
  constexpr const char* kUsePositions = "has no use in apply_rotary; give `positions`";
  forbid(is_given(rotary->positions_q), "rotary.positions_q", kUsePositions);
  forbid(is_given(rotary->positions_k), "rotary.positions_k", kUsePositions);
  forbid(rotary->keys != HEEDFUL_ROTATE_DEFAULT, "rotary.keys", "has no use in apply_rotary; leave it unset");

  const TensorArgument x("x", args.x);
  const TensorArgument out("out", args.out);
  check_heads(x);
  check_token_count(x);
  out.require_type_of(x);
  out.require_shape(x.shape(), "the shape of x");
  CallMemory memory(x, Touches::kEverything);
  memory.write(out);
  memory.read(x, &out);

  core::RotaryProblem problem{.heads = x.size(-2),
                              .dim = x.size(-1),
                              .x = x.head_tensor(),
                              .out = out.head_tensor(),
                              .rotary = read_rotary_tables(memory, *rotary, x)};
  problem.rotary.positions_q = read_per_token(memory, "positions", args.positions, x.shape().less_last(2));

  const Target target = choose_target(execution, memory.device());
  target.backend.apply_rotary(problem, backend_execution(execution, target));
}

}  // namespace
}  // namespace heedful::api

heedful_status heedful_apply_rotary(const heedful_apply_rotary_args* args, const heedful_execution* execution) {
  return heedful::api::run_operation(heedful::api::apply_rotary, args, execution);
}

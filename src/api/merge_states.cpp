// The C ABI of merging attention states.
#include <array>
#include <cstddef>
#include <memory_resource>
#include <optional>
#include <vector>

#include "api/dispatch.hpp"
#include "api/options.hpp"
#include "api/status.hpp"
#include "api/versioned.hpp"

namespace heedful::api {
namespace {

constexpr size_t kStatesOnStack = 16;  // any more go to the heap

void merge_states(const heedful_merge_states_args& args, const heedful_execution& execution) {
  if (args.count < 1 || args.count > core::kMaxTokens) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "outs: got a count of ", args.count, "; expected 1 to ", core::kMaxTokens);
  }
  required("lses", args.lses);
  const TensorArgument first({"outs", 0}, required("outs", args.outs));
  first.require_type(kWideFloats);
  check_head_axes(first);
  check_token_count(first);

  CallMemory memory(first, Touches::kEverything);
  core::AttentionState result;
  const TensorArgument out("out", args.out);
  out.require_type(kFloats);
  out.require_shape(first.shape(), "the shape of outs[0]");
  result.out = out.head_tensor();
  memory.write(out);
  std::optional<TensorArgument> lse;
  if (is_given(args.lse)) {
    result.lse = read_lse(lse.emplace("lse", args.lse), out);
    memory.write(*lse);
  }

  alignas(core::AttentionState) std::array<std::byte, kStatesOnStack * sizeof(core::AttentionState)> stack;
  std::pmr::monotonic_buffer_resource storage(stack.data(), stack.size());
  std::pmr::vector<core::AttentionState> states(&storage);
  states.reserve(args.count);
  for (int64_t index = 0; index < args.count; ++index) {
    const TensorArgument state_out({"outs", index}, args.outs[index]);
    const TensorArgument state_lse({"lses", index}, args.lses[index]);
    state_out.require_type_of(first);
    state_out.require_shape(first.shape(), "the shape of outs[0]");
    states.push_back({state_out.head_tensor(), read_lse(state_lse, state_out)});
    memory.read(state_out, &out);
    memory.read(state_lse, lse ? &*lse : nullptr);
  }

  const Target target = choose_target(execution, memory.device());
  target.backend.merge_states({.heads = first.size(-2), .dim = first.size(-1), .states = states, .result = result},
                              backend_execution(execution, target));
}

}  // namespace
}  // namespace heedful::api

heedful_status heedful_merge_states(const heedful_merge_states_args* args, const heedful_execution* execution) {
  return heedful::api::run_operation(heedful::api::merge_states, args, execution);
}

// The rotary embedding on its own.
#include "core/rotary.hpp"

#include <cstdint>

#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace heedful::cpu {

void apply_rotary(const Kernels& kernels, const core::RotaryProblem& problem) {
  const core::Rotary& rotary = problem.rotary;
  const core::HeadTensor& x = problem.x;
  const auto position = [&](int32_t outer, int32_t token) {
    return rotary.positions_q ? rotary.positions_q.at(outer, token) : token;
  };
  for (int32_t outer = 0; outer < x.outers; ++outer) {
    for (int32_t token = 0; token < x.tokens; ++token) {
      reject(core::check_position(rotary, outer, position(outer, token)));
    }
  }
  run_tokens(x, kElementCost * problem.heads * problem.dim, [&](int32_t outer, int32_t token) {
    for (int32_t head = 0; head < problem.heads; ++head) {
      kernels.transfer_row({.from = x.row(outer, token, head),
                            .to = problem.out.row(outer, token, head),
                            .from_type = x.dtype,
                            .to_type = problem.out.dtype,
                            .dim = problem.dim,
                            .rotary = &rotary,
                            .position = position(outer, token)});
    }
  });
}

}  // namespace heedful::cpu

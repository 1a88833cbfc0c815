// Where an append's new tokens go.
#pragma once

#include "cuda/common/token_kernel.cuh"

namespace heedful::gpu {

HEEDFUL_DEVICE TokenMove by_slot(const core::AppendProblem& problem, core::CachePlace source, core::Fault& fault) {
  const int32_t slot = problem.slots.at(source.outer, source.token);
  if (slot == -1) return {};
  fault = core::check_slot(problem, source, slot);
  if (fault) return {};
  const int32_t position = problem.rotary ? problem.rotary.positions_k.at(source.outer, source.token) : 0;
  return {true, source.outer, source, {slot / problem.k.tokens, slot % problem.k.tokens}, position};
}

HEEDFUL_DEVICE TokenMove by_length(const core::AppendProblem& problem, core::CachePlace source, core::Fault& fault) {
  const core::Batching& batching = problem.batching;
  const NewToken own = NewToken::of(batching, source);
  fault = own.sequence.fault;
  if (!own.exists()) return {};
  const int32_t position = core::new_key_rotary_position(problem.rotary, own.sequence, own.token);
  tile::prefetch_tables(problem.rotary, position);
  const core::CachePlace destination = own.destination(batching);
  fault = core::check_page(batching, own.index, destination.outer);
  return {true, own.index, source, destination, position};
}

// A token with bad index data is recorded, and goes nowhere.
HEEDFUL_DEVICE TokenMove place_new_token(const core::AppendProblem& problem, core::CachePlace source,
                                         core::Fault* const& errors) {
  core::Fault fault;
  TokenMove move = problem.slots ? by_slot(problem, source, fault) : by_length(problem, source, fault);
  if (move.exists && !fault && problem.rotary)
    fault = core::check_position(problem.rotary, move.sequence, move.position);
  record_fault(errors, fault);
  if (fault) move.exists = false;
  return move;
}

}  // namespace heedful::gpu

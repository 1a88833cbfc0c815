// Runs a problem's tasks and combines their partials, up to each row's softmax state.
#pragma once

#include <cstdint>
#include <functional>

#include "cpu/schedule.hpp"

namespace heedful::cpu {

// Takes the final states of some of a block's rows of one KV head, which it may change. Threads call it at once.
using FinishRows = std::function<void(const Block& block, int32_t kv_head, RowRange rows, RowStates<float> states)>;

class SoftmaxTasks {
 public:
  // This takes the memory that grows with the call, so that a lack of it shows before anything is written.
  SoftmaxTasks(const Kernels& kernels, const core::Problem& problem, Sequences sequences, Interrupt interrupt);

  void run(const FinishRows& finish) const;

 private:
  const Kernels& kernels_;
  const core::Problem& problem_;
  Interrupt interrupt_;
  Schedule schedule_;
};

}  // namespace heedful::cpu

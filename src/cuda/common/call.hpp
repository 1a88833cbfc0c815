// What every attention kernel is given.
#pragma once

#include <cstdint>

#include "core/fault.hpp"
#include "cuda/layout.hpp"
#include "plan/prefixes.hpp"
#include "plan/task_list.hpp"

namespace heedful::gpu {

// The kernel before this one in the stream.
enum class Predecessor : uint8_t {
  kUnknown,
  kAppend,      // Only the reads of the cache need to wait for it.
  kOtherItems,  // It is an attention kernel of the same call, so the two kernels run side by side.
};

struct Call {
  plan::TaskList tasks;
  const plan::Queue* planned_queue;  // null for a uniform batch, which has `queue`
  plan::Queue queue;
  const int32_t* is_void;  // if not null, where an earlier kernel says whether another does this one's work
  SharedCounter* counter;  // for a queue whose items are drawn
  plan::Partials partials;
  const plan::Task* shared_tasks;  // null unless the plan may have some
  const plan::StackedQuery* stacked;
  Predecessor predecessor;
  bool may_stack;
  bool queries_vectorized;
  bool output_in_chunks;  // of a 16-bit type
  core::Fault* errors;
  core::Problem problem;

  HEEDFUL_RULE const core::GqaPacking& packing() const { return tasks.tiling.packing; }
};

}  // namespace heedful::gpu

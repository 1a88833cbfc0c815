// Finds the keys that sequences share, from the pages at the start of their page tables.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/index_data.hpp"

namespace heedful::cpu {

// Keys that lie in the same pages for all its sharers, and that all their queries see and score alike.
struct SharedRun {
  core::KeyRange keys;
  std::vector<int32_t> sharers;
};

// The runs that are worth reading once. A sequence's runs follow each other from its key 0 on, in the order given.
std::vector<SharedRun> find_shared_runs(const Kernels& kernels, const core::Problem& problem, Sequences sequences);

}  // namespace heedful::cpu

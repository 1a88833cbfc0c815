// Attention with key lists or an extra cache, as a second problem that has no rules. Each query becomes a sequence of
// its own, whose keys are its places, so the scheduler and the kernels treat it as they do a decode.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/index_data.hpp"

namespace heedful::cpu {

class ListedQueries {
 public:
  // Checks the lists.
  ListedQueries(const core::Problem& problem, Sequences sequences, Interrupt interrupt);
  ListedQueries(const ListedQueries&) = delete;
  ListedQueries& operator=(const ListedQueries&) = delete;
  ~ListedQueries() = default;

  const core::Problem& problem() const { return listed_; }
  Sequences sequences() const { return queries_; }

 private:
  void add_query(const core::Problem& problem, const Sequence& sequence, int32_t query, size_t index);

  core::Sparsity sparsity_;
  core::Problem listed_;
  std::vector<int32_t> positions_;  // for rotary, as q is indexed
  std::vector<ListedKeys> keys_;
  std::vector<Sequence> queries_;
};

}  // namespace heedful::cpu

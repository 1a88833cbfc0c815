// Attention over the keys that sequences share, which reads them once. Each shared run becomes a sequence of a second
// problem, whose queries are those of all its sharers. Their rows then take up its partials.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cpu/prefix_tree.hpp"
#include "cpu/softmax_tasks.hpp"

namespace heedful::cpu {

class SharedPrefixes {
 public:
  // Sets each sharer's `shared_keys`.
  SharedPrefixes(const Kernels& kernels, const core::Problem& problem, std::span<const SharedRun> runs,
                 std::span<Sequence> sequences, Interrupt interrupt);
  SharedPrefixes(const SharedPrefixes&) = delete;
  SharedPrefixes& operator=(const SharedPrefixes&) = delete;
  ~SharedPrefixes() = default;

  void attend();

  // `own` starts with a row's state over its other keys.
  void add_to(RowStates<float> own, int32_t sequence, RowPlace place) const;

 private:
  std::vector<Sequence> stack_queries(std::span<const SharedRun> runs, std::span<Sequence> sequences);
  void stack_query(const Sequence& sequence, int32_t query);
  core::Problem problem_of_runs();
  RowStates<float> partial(int32_t token, int32_t head) const;

  const core::Problem& problem_;
  std::vector<std::vector<int32_t>> first_tokens_;  // of each sequence in each of its runs
  int32_t tokens_ = 0;
  std::vector<std::byte> queries_;
  std::vector<std::byte> latent_queries_;
  std::vector<int32_t> positions_;
  std::vector<Sequence> runs_;
  core::Problem shared_;
  std::unique_ptr<float[]> partials_;  // NOLINT(modernize-avoid-c-arrays): a vector would be filled twice
  SoftmaxTasks tasks_;
};

}  // namespace heedful::cpu

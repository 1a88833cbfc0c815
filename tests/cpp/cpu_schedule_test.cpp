// How evenly the CPU's tasks fill its threads, which no result can show.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/schedule.hpp"

namespace heedful::cpu {
namespace {

// One sequence over one KV head, as wide as DeepSeek's latents.
struct Call {
  int32_t threads;
  int32_t heads;
  int32_t len_k;
  int32_t len_q = 1;
  int32_t batch = 1;
};

class CpuSchedule : public testing::TestWithParam<int32_t> {
 protected:
  static int32_t panel_rows() { return GetParam(); }

  void TearDown() override { set_thread_count(0); }

  std::vector<Task> tasks_of(const Call& call) {
    const BlockKernel kernel{"many rows", panel_rows(), panel_rows(), kMaxBlockRows, 128, 0, 0, nullptr};
    Kernels kernels{};
    kernels.for_many_rows = &kernel;
    problem_.shape = {.heads = call.heads, .kv_heads = 1, .dim = 64, .dim_v = 512};
    problem_.batching.batch = call.batch;
    Sequence sequence;
    sequence.len_q = call.len_q;
    sequence.len_k = call.len_k;
    sequences_.assign(call.batch, sequence);
    set_thread_count(call.threads);
    return make_schedule(kernels, problem_, sequences_).tasks;
  }

  // Of the time until the last task ends, if each goes to the first thread that is free.
  double busy_fraction(const Call& call) {
    std::vector<double> ends(call.threads);
    for (const Task& task : tasks_of(call)) *std::ranges::min_element(ends) += task.cost;
    return std::reduce(ends.begin(), ends.end()) / call.threads / std::ranges::max(ends);
  }

 private:
  core::Problem problem_;
  std::vector<Sequence> sequences_;
};

TEST_P(CpuSchedule, ALoneQueryWithManyHeadsKeepsEveryThreadBusy) {
  for (const Call call : {Call{2, 128, 2048}, Call{4, 128, 2048}, Call{8, 128, 2048}, Call{8, 128, 4096},
                          Call{16, 128, 4096}, Call{32, 128, 8192}, Call{4, 64, 512}, Call{16, 256, 1024}}) {
    EXPECT_GT(busy_fraction(call), 0.8) << call.threads << " threads, " << call.heads << " heads, " << call.len_k
                                        << " keys";
  }
}

TEST_P(CpuSchedule, SeveralQueriesAreCutDownToPanelsAndNoFurther) {
  const std::vector<Task> tasks = tasks_of({.threads = 64, .heads = 96, .len_k = 2048, .len_q = 3});
  EXPECT_EQ(std::ssize(tasks), 3 * 96 / panel_rows());
  for (const Task& task : tasks) EXPECT_EQ(task.block.first_row % panel_rows(), 0);
}

TEST_P(CpuSchedule, ALargeBatchReadsEachCacheOnce) {
  const std::vector<Task> tasks = tasks_of({.threads = 8, .heads = 128, .len_k = 4096, .batch = 128});
  EXPECT_EQ(std::ssize(tasks), 128);
}

INSTANTIATE_TEST_SUITE_P(PanelRows, CpuSchedule, testing::Values(24, 32, 48));

}  // namespace
}  // namespace heedful::cpu

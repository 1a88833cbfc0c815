#include "cpu/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "core/portable.hpp"
#include "cpu/backend.hpp"

// Not from <omp.h>: tools built on Clang ship none, and cannot parse GCC's.
extern "C" int omp_get_max_threads();

namespace heedful::cpu {
namespace {

// About ten microseconds of one core: less is not worth handing to another.
constexpr double kMinSharedCost = 400e3;

std::atomic<int32_t> chosen_threads{0};

// GNU OpenMP keeps a team for each thread that has led one. The thread that survives a fork would wait for ever for
// its old team, so from then on a deputy leads for it. The deputy and its team last as long as the process.
class Deputy {
 public:
  Deputy() { std::thread(&Deputy::serve, this).detach(); }

  void run(const std::function<void()>& work) {
    std::unique_lock lock(mutex_);
    work_ = &work;
    changed_.notify_one();
    changed_.wait(lock, [this] { return work_ == nullptr; });
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return work_ != nullptr; });
      (*work_)();
      work_ = nullptr;
      changed_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* work_ = nullptr;
};

thread_local bool survived_fork = false;
thread_local Deputy* deputy = nullptr;

[[gnu::constructor]] void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] {
    survived_fork = true;
    deputy = nullptr;  // its thread stayed in the parent
  });
}

}  // namespace

int32_t thread_count() {
  const int32_t chosen = chosen_threads.load(std::memory_order_relaxed);
  return chosen > 0 ? chosen : omp_get_max_threads();
}

void set_thread_count(int32_t threads) { chosen_threads.store(threads, std::memory_order_relaxed); }

int32_t threads_for(double cost) { return cost < 2 * kMinSharedCost ? 1 : thread_count(); }

void run_tasks(int64_t count, int32_t threads, const std::function<void(int64_t)>& run) {
  if (threads == 1 || count <= 1) {
    for (int64_t task = 0; task < count; ++task) run(task);
    return;
  }
  std::atomic<int64_t> next{0};
  std::atomic_flag failed;
  std::exception_ptr failure;
  const auto lead_team = [&] {
#pragma omp parallel num_threads(threads)
    try {
      for (int64_t task = next++; task < count; task = next++) run(task);
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };
  if (survived_fork) {
    if (deputy == nullptr) deputy = new Deputy;
    deputy->run(lead_team);
  } else {
    lead_team();
  }
  if (failure) std::rethrow_exception(failure);
}

void run_tokens(const core::HeadTensor& tensor, double token_cost, const std::function<void(int32_t, int32_t)>& run) {
  const int64_t count = int64_t{tensor.outers} * tensor.tokens;
  const auto step = static_cast<int64_t>(kMinSharedCost / std::max(token_cost, 1.0)) + 1;
  run_tasks(core::ceil_div(count, step), threads_for(static_cast<double>(count) * token_cost), [&](int64_t task) {
    for (int64_t index = task * step; index < std::min((task + 1) * step, count); ++index) {
      run(static_cast<int32_t>(index / tensor.tokens), static_cast<int32_t>(index % tensor.tokens));
    }
  });
}

}  // namespace heedful::cpu

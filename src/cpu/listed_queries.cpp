#include "cpu/listed_queries.hpp"

#include <algorithm>
#include <exception>

#include "core/rotary.hpp"
#include "cpu/threads.hpp"

namespace heedful::cpu {

ListedQueries::ListedQueries(const core::Problem& problem, Sequences sequences, Interrupt interrupt)
    : sparsity_(*problem.sparsity), listed_(problem) {
  sparsity_.ranges = {};
  listed_.sparsity = &sparsity_;
  listed_.rules = {};
  if (problem.rotary) {
    positions_.resize(int64_t{problem.q.outers} * problem.q.tokens);
    listed_.rotary.positions_q = {positions_.data(), problem.q.tokens, 1};
  }

  constexpr int32_t kTaskQueries = 16;
  struct Task {
    const Sequence* sequence;
    int32_t first_query;
    size_t first_index;  // of the sequence's queries among all
    std::exception_ptr error;
  };
  std::vector<Task> tasks;
  size_t count = 0;
  for (const Sequence& sequence : sequences) {
    for (int64_t query = 0; query < sequence.len_q; query += kTaskQueries)
      tasks.push_back({&sequence, static_cast<int32_t>(query), count, nullptr});
    count += sequence.len_q;
  }
  keys_.resize(count);
  queries_.resize(count);

  const double entries = static_cast<double>(count) * (1.0 + sparsity_.lists.width + sparsity_.extra.lists.width);
  run_tasks(std::ssize(tasks), threads_for(entries * kElementCost), [&](int64_t index) {
    Task& task = tasks[index];
    const int32_t queries = std::min(kTaskQueries, task.sequence->len_q - task.first_query);
    // The error is kept, so that the first fault is reported whichever thread finds one sooner.
    try {
      for (int32_t query = task.first_query; query < task.first_query + queries; ++query) {
        check_interrupt(interrupt);
        add_query(problem, *task.sequence, query, task.first_index + query);
      }
    } catch (...) {
      task.error = std::current_exception();
    }
  });
  for (const Task& task : tasks) {
    if (task.error) std::rethrow_exception(task.error);
  }
}

void ListedQueries::add_query(const core::Problem& problem, const Sequence& sequence, int32_t query, size_t index) {
  const core::CachePlace token = core::query_token(sequence.rows, query);
  if (problem.rotary) {
    positions_[(int64_t{token.outer} * problem.q.tokens) + token.token] =
        core::query_rotary_position(problem.rotary, sequence, query);
  }
  keys_[index] = ListedKeys(problem, sequence, query);
  Sequence& own = queries_[index];
  own.index = sequence.index;
  own.rows = {token.outer, token.token, 1};
  own.len_q = 1;
  own.len_k = keys_[index].places();
  own.listed = &keys_[index];
}

}  // namespace heedful::cpu

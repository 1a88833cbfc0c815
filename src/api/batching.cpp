// Where each sequence's queries, keys and appended keys lie.
#include <algorithm>

#include "api/numbers.hpp"
#include "api/options.hpp"

namespace heedful::api {
namespace {

// A tensor is varlen if and only if its cumulative lengths are given.
void check_varlen(const TensorArgument& tokens, const char* offsets_name, const heedful_tensor& offsets) {
  if (is_given(offsets)) {
    if (!tokens.is_varlen())
      tokens.refuse_shape("[tokens, ", tokens.inner_axes(), "], since ", offsets_name, " is given");
  } else if (!tokens.is_batched()) {
    tokens.refuse_shape("[batch, len, ", tokens.inner_axes(), "]; a varlen tensor needs ", offsets_name);
  }
}

int32_t batch_of(const TensorArgument& tokens, const char* offsets_name, const heedful_tensor& offsets) {
  if (!is_given(offsets)) return tokens.outers();
  const TensorArgument argument(offsets_name, offsets);
  if (argument.rank() != 1 || argument.empty()) argument.refuse_shape("[batch + 1]");
  return argument.size(-1) - 1;
}

core::Vector<int32_t> read_offsets(const CallMemory& memory, const char* name, const heedful_tensor& offsets,
                                   const TensorArgument& tokens, int32_t batch) {
  check_varlen(tokens, name, offsets);
  if (!is_given(offsets)) return {};
  const TensorArgument argument = memory.lengths(name, offsets);
  argument.require_shape({int64_t{batch} + 1}, "[batch + 1]");
  return argument.vector<int32_t>();
}

// A kernel need not check a length that the host knows, so that is done here.
int32_t read_max_length(const char* name, const heedful_optional_int& option, int32_t capacity, bool all_full) {
  const int32_t bound = count_at_least(name, option, 0).value_or(capacity);
  if (all_full && bound < capacity) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, name, ": got ", bound, ", but each sequence has ", capacity,
               " tokens; it must be at least that");
  }
  return std::min(bound, capacity);
}

void check_rows(const TensorArgument& tensor, const core::Batching& batching) {
  if (!batching.cache_rows && batching.k_rows != batching.batch) {
    tensor.refuse_shape("a first axis of ", batching.batch, ", the batch; or pick its rows with cache_rows");
  }
}

void read_page_table(const CallMemory& memory, const heedful_tensor& page_table, const TensorArgument& k,
                     core::Batching& batching) {
  if (!k.is_batched() || k.tokens() == 0) {
    k.refuse_shape("[pages, page_size, ", k.inner_axes(),
                   "] with a page_size of at least 1, since page_table is given");
  }
  const TensorArgument table = memory.input("page_table", page_table, {core::DType::kInt32});
  table.require_rank(2, "[rows, pages per row]");
  batching.page_table = table.matrix<int32_t>();
  batching.pages = k.outers();
  batching.page_size = k.tokens();
  batching.k_rows = table.size(-2);
  const int64_t slots = int64_t{table.size(-1)} * batching.page_size;
  if (slots > core::kMaxTokens && !batching.seqlens_k) {
    table.refuse(HEEDFUL_INVALID_ARGUMENT, "got rows of ", slots, " slots; without seqlens_k all are in use, and ",
                 core::kMaxTokens, " (2^31 - 1) is the limit of a sequence");
  }
  batching.k_slots = static_cast<int32_t>(std::min<int64_t>(slots, core::kMaxTokens));
  check_rows(table, batching);
}

}  // namespace

core::Vector<int32_t> read_per_sequence(const CallMemory& memory, const char* name, const heedful_tensor& tensor,
                                        int32_t batch) {
  if (!is_given(tensor)) return {};
  const TensorArgument argument = memory.lengths(name, tensor);
  argument.require_shape({batch}, "one for each sequence");
  return argument.vector<int32_t>();
}

core::Matrix<int32_t> read_per_token(const CallMemory& memory, const char* name, const heedful_tensor& tensor,
                                     const Axes& tokens) {
  if (!is_given(tensor)) return {};
  const TensorArgument argument = memory.input(name, tensor, {core::DType::kInt32});
  const bool shared_by_batch = tokens.rank() == 2 && argument.shape() == Axes{1, tokens[1]};
  if (!shared_by_batch) argument.require_shape(tokens, "one for each token");
  return argument.matrix<int32_t>();
}

void read_query_batching(const CallMemory& memory, const heedful_batching& options, const TensorArgument& q,
                         core::Batching& batching) {
  batching.batch = batch_of(q, "cu_seqlens_q", options.cu_seqlens_q);
  batching.q_tokens = q.tokens();
  batching.cu_seqlens_q = read_offsets(memory, "cu_seqlens_q", options.cu_seqlens_q, q, batching.batch);
  batching.seqlens_q = read_per_sequence(memory, "seqlens_q", options.seqlens_q, batching.batch);
  batching.max_len_q = read_max_length("max_seqlen_q", options.max_seqlen_q, batching.q_tokens, batching.uniform_q());
}

int32_t appended_batch(const heedful_append& append, const TensorArgument& k_new) {
  return batch_of(k_new, "cu_seqlens_new", append.cu_seqlens_new);
}

void read_append_batching(const CallMemory& memory, const heedful_tensor& cu_seqlens_new, const TensorArgument& k_new,
                          core::Batching& batching) {
  batching.new_tokens = k_new.tokens();
  batching.cu_seqlens_new = read_offsets(memory, "cu_seqlens_new", cu_seqlens_new, k_new, batching.batch);
  if (!batching.cu_seqlens_new && k_new.outers() != batching.batch) {
    k_new.refuse_shape("a first axis of ", batching.batch, ", the batch");
  }
}

void read_key_batching(const CallMemory& memory, const heedful_batching& options, const TensorArgument& k,
                       core::Batching& batching) {
  if (is_given(options.cu_seqlens_k)) {
    forbid(is_given(options.page_table), "page_table", "cannot go with cu_seqlens_k; give paged lengths as seqlens_k");
    forbid(is_given(options.cache_rows), "cache_rows", "cannot go with cu_seqlens_k, since varlen keys have no rows");
  }
  batching.seqlens_k = read_per_sequence(memory, "seqlens_k", options.seqlens_k, batching.batch);
  batching.leftpad_k = read_per_sequence(memory, "leftpad_k", options.leftpad_k, batching.batch);
  batching.cache_rows = read_per_sequence(memory, "cache_rows", options.cache_rows, batching.batch);
  if (is_given(options.page_table)) {
    read_page_table(memory, options.page_table, k, batching);
  } else {
    batching.cu_seqlens_k = read_offsets(memory, "cu_seqlens_k", options.cu_seqlens_k, k, batching.batch);
    batching.k_rows = k.outers();
    batching.k_slots = k.tokens();
    if (!batching.cu_seqlens_k) check_rows(k, batching);
  }
  batching.max_len_k = read_max_length("max_seqlen_k", options.max_seqlen_k, batching.k_slots, batching.uniform_k());
}

void forbid_key_batching(const heedful_batching& options, const char* reason) {
  forbid(is_given(options.seqlens_k), "seqlens_k", reason);
  forbid(is_given(options.cu_seqlens_k), "cu_seqlens_k", reason);
  forbid(is_given(options.max_seqlen_k), "max_seqlen_k", reason);
  forbid(is_given(options.leftpad_k), "leftpad_k", reason);
  forbid(is_given(options.cache_rows), "cache_rows", reason);
  forbid(is_given(options.page_table), "page_table", reason);
}

core::IndexMatrix read_slots(const CallMemory& memory, const heedful_tensor& slots, const TensorArgument& k_new) {
  const TensorArgument argument = memory.input("slots", slots, {core::DType::kInt32, core::DType::kInt64});
  argument.require_shape(k_new.token_shape(), "one for each new token");
  return argument.index_matrix();
}

}  // namespace heedful::api

// The C ABI of an append to a cache of records.
#include "api/dispatch.hpp"
#include "api/latent_cache.hpp"
#include "api/numbers.hpp"
#include "api/options.hpp"
#include "api/status.hpp"
#include "core/records.hpp"

namespace heedful::api {
namespace {

void append_records(const heedful_append_records_args& args, const heedful_execution& execution) {
  const core::DType format = read_cache_format(args.cache_format);
  forbid(format == core::DType::kAbsent, "cache_format", "names no records; a plain cache takes append_kv");
  const TensorArgument records("records", args.records, HeadAxis::kAbsent);
  const LatentPair tokens({"latent", args.latent}, {"rope", args.rope}, HeadAxis::kAbsent);
  core::AppendProblem problem;
  problem.k = problem.v = read_records(records, format);
  tokens.check();
  check_token_count(tokens.latent);
  check_fit_records(tokens, format);

  CallMemory memory(records, Touches::kEverything);
  memory.write(records);
  memory.read(tokens.latent);
  memory.read(tokens.rope);
  problem.shape = {.heads = 1, .kv_heads = 1, .dim = tokens.rope_dim(), .dim_v = core::kRecordLatent};
  problem.k_new = tokens.rope.head_tensor();
  problem.v_new = tokens.latent.head_tensor();
  problem.slots = read_slots(memory, args.slots, tokens.latent);
  problem.is_mla = true;

  const Target target = choose_target(execution, memory.device());
  target.backend.append_kv(problem, backend_execution(execution, target));
}

}  // namespace
}  // namespace heedful::api

heedful_status heedful_append_records(const heedful_append_records_args* args, const heedful_execution* execution) {
  return heedful::api::run_operation(heedful::api::append_records, args, execution);
}

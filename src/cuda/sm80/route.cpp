#include "cuda/sm80/route.hpp"

#include "core/error.hpp"
#include "cuda/common/gpu_backend.hpp"
#include "cuda/devices.hpp"

namespace heedful::sm80 {
namespace {

// Up to here, reading the cache once for each 16 rows beats leaving most of a prefill tile empty.
constexpr int32_t kMostDecodedRows = 32;

int32_t resident_blocks(const Instance& instance, int32_t device) {
  constexpr size_t kReservedBytes = 1024;  // by the driver, for each block
  const size_t fitting = gpu::devices().list[device].shared_bytes / (instance.kernel.shared_bytes + kReservedBytes);
  return core::clamp(static_cast<int32_t>(fitting), 1, instance.config.most_blocks());
}

const Instance* find_instance(const core::Problem& problem, Role role, int32_t device) {
  const bool general = gpu::needs_general_scores(problem) || !stores_in_chunks(problem);
  const int32_t dim = core::max(problem.shape.dim, problem.shape.dim_v);
  for (const Instance& instance :
       problem.q.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances()) {
    const Config& config = instance.config;
    if (!config.general && (general || resident_blocks(instance, device) < 2)) continue;
    if (config.role == role && config.fp8_cache == core::is_fp8(problem.v.dtype) && dim <= config.dim) return &instance;
  }
  return nullptr;
}

plan::DecodeKernel describe(const core::Problem& problem, const Config& config) {
  return {.rows = config.rows(),
          .most_heads = config.rows(),
          .tile_keys = config.tile_keys(),
          .tile_bytes = config.tile_keys() * (config.dim + config.key_dim()) * config.element_bytes(),
          .unsplit_tiles = 4,
          .part_channels = problem.shape.dim_v,
          .one_worker_merges = false};
}

}  // namespace

std::string name_of(const Config& config) {
  constexpr std::array kRoles{"prefill", "decode", "mla"};
  return core::concat(kRoles.at(static_cast<size_t>(config.role)), " ", core::name_of(config.type), " dim ", config.dim,
                      " tile ", config.rows(), "x", config.tile_keys(), config.fp8_cache ? " fp8 cache" : "",
                      config.role == Role::kPrefill && config.general ? " general" : "");
}

bool stores_in_chunks(const core::Problem& problem) {
  return problem.out.dtype == problem.q.dtype && problem.shape.dim_v % gpu::kRunChannels == 0 &&
         gpu::has_aligned_rows(problem.out);
}

Route route(const core::Problem& problem, int32_t device) {
  const core::Batching& batching = problem.batching;
  const int32_t multiprocessors = gpu::check_support(problem, device);
  // Blocks spread over all multiprocessors, so only having fewer of them leaves some free.
  const bool has_margin = problem.scheduling.sm_margin != 0;
  const Instance* const decode = find_instance(problem, problem.q_latent ? Role::kLatent : Role::kDecode, device);
  if (decode == nullptr) gpu::refuse_in_sample_build();
  const int32_t few_queries = core::max(kMostDecodedRows / problem.shape.group(), 1);
  const bool may_prefill =
      !problem.q_latent && !gpu::must_split(problem.scheduling) && batching.max_len_q > few_queries;
  const Instance* const prefill = may_prefill ? find_instance(problem, Role::kPrefill, device) : nullptr;

  Route result;
  const int32_t workers = multiprocessors * (has_margin ? 1 : resident_blocks(*decode, device));
  const plan::DecodeLayout layout = plan::lay_out_decode(
      problem, describe(problem, decode->config), {0, prefill != nullptr ? few_queries : core::kMaxTokens}, workers);
  if (prefill == nullptr || !batching.uniform_q()) result.decode = {decode, layout};
  if (prefill != nullptr) {
    const plan::DecodedLengths lengths{result.decode ? few_queries + 1 : 0, core::kMaxTokens};
    const int32_t most_workers = has_margin ? multiprocessors : core::kMaxTokens;
    result.prefill = {prefill,
                      {plan::cut_into_blocks(problem, describe(problem, prefill->config), lengths, most_workers), {}}};
  }
  // The parts have room even if this call has none, since a shorter one may.
  result.parts_offset = gpu::key_copy_bytes(problem);
  result.workspace_bytes =
      gpu::kLineAlignment + result.parts_offset + layout.parts.bytes() + gpu::PartList::bytes(layout.parts.slots);
  return result;
}

}  // namespace heedful::sm80

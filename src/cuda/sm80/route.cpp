#include "cuda/sm80/route.hpp"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "cuda/common/gpu_backend.hpp"
#include "cuda/devices.hpp"

namespace heedful::sm80 {
namespace {

// Up to here, reading the cache once for each 16 rows beats leaving most of a prefill tile empty.
constexpr int32_t kMostDecodedRows = 32;

// The card, or with HEEDFUL_SHARED_KB one whose blocks may have only that much shared memory.
gpu::Device budget_of(int32_t device) {
  constexpr size_t kLeastKilobytes = 64;
  const gpu::Device& card = gpu::devices().list[device];
  gpu::Device budget{.name = {}, .compute_capability = card.compute_capability, .shared_bytes = card.shared_bytes};
  const char* const variable = std::getenv("HEEDFUL_SHARED_KB");
  if (variable == nullptr || *variable == '\0') return budget;
  const std::string_view text = variable;
  size_t kilobytes = 0;
  if (std::from_chars(text.begin(), text.end(), kilobytes).ptr != text.end() || kilobytes < kLeastKilobytes ||
      kilobytes > card.most_block_bytes() / 1024) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "HEEDFUL_SHARED_KB: got \"", text, "\"; expected a number from ",
               kLeastKilobytes, " to this GPU's ", card.most_block_bytes() / 1024);
  }
  budget.shared_bytes = (kilobytes * 1024) + card.reserved_bytes();
  return budget;
}

// While one block starts or ends an item, another must keep the multiprocessor busy, so blocks come before stages.
Fit fit_into(const gpu::Device& budget, const Instance& instance) {
  const auto with_stages = [&](int32_t stages) {
    Fit fit{.instance = &instance, .stages = stages, .blocks = 0};
    fit.blocks = core::min(static_cast<int32_t>(budget.shared_bytes / (fit.shared_bytes() + budget.reserved_bytes())),
                           kMostBlocks);
    return fit;
  };
  Fit fit = with_stages(1);
  while (fit.stages < instance.config.most_stages() && with_stages(fit.stages + 1).blocks == fit.blocks) ++fit.stages;
  return fit;
}

class Selector {
 public:
  Selector(const core::Problem& problem, std::span<const Instance> instances, int32_t device)
      : problem_(problem), instances_(instances), budget_(budget_of(device)) {}

  // Among the narrowest instances that can run the call, the first of those that fit a multiprocessor most often.
  // Two slabs share the loads of K and V, which is worth more to a decode than a second block is.
  std::optional<Fit> find(Role role, int32_t most_slabs) const {
    const bool general = gpu::needs_general_scores(problem_) || !stores_in_chunks(problem_);
    const int32_t dim = core::max(problem_.shape.dim, problem_.shape.dim_v);
    const int32_t keys = problem_.scheduling.batch_invariant ? core::kMaxTokens : problem_.batching.max_len_k;
    std::optional<Fit> best;
    for (const Instance& instance : instances_) {
      const Config& config = instance.config;
      if (config.is_plain_step() && best && best->instance + 1 == &instance) best->plain_step = &instance;
      if (config.role != role || config.is_plain_step() || config.fp8_cache != core::is_fp8(problem_.v.dtype) ||
          config.dim < dim)
        continue;
      if (best && (config.dim > best->instance->config.dim || role != Role::kPrefill)) break;
      const bool has_rival = role != Role::kPrefill || !config.general();  // with fewer slabs
      if ((general && !config.general()) || keys > config.most_keys() || (has_rival && config.slabs > most_slabs))
        continue;
      const Fit fit = fit_into(budget_, instance);
      if (fit.blocks > (best ? best->blocks : 0)) best = fit;
    }
    return best;
  }

 private:
  const core::Problem& problem_;
  std::span<const Instance> instances_;
  gpu::Device budget_;
};

plan::DecodeKernel describe(const core::Problem& problem, const Config& config) {
  return {.rows = config.rows(),
          .most_heads = config.rows(),
          .tile_keys = config.tile_keys(),
          .tile_bytes = config.tile_bytes(),
          .unsplit_tiles = 4,
          .part_channels = problem.shape.dim_v,
          .one_worker_merges = config.role == Role::kDecode};
}

int64_t all_rows(const core::Problem& problem) {
  return int64_t{problem.q.outers} * problem.q.tokens * problem.shape.heads;
}

// The decode role is the slower for a row, but it shares out the keys.
bool prefill_would_idle(const core::Problem& problem, int32_t multiprocessors) {
  constexpr int64_t kLeastKeys = 2048;
  const core::Batching& batching = problem.batching;
  const bool is_long =
      !problem.rules.is_local() && batching.max_len_k >= core::max(kLeastKeys, int64_t{8} * batching.max_len_q);
  return is_long && problem.scheduling.leaves_splits_open() &&
         all_rows(problem) <= int64_t{multiprocessors / 4} * kWarps * kSlabRows;
}

// Too few blocks of 128 rows would leave multiprocessors idle.
int32_t most_prefill_slabs(const core::Problem& problem, int32_t multiprocessors) {
  const bool few = all_rows(problem) < int64_t{multiprocessors} * kMostBlocks * kWarps * 2 * kSlabRows;
  return few && !problem.scheduling.batch_invariant ? 1 : 2;
}

// Of a multiprocessor. One block with two stages fills the bandwidth; a second pays only where it hides the ends of
// items, and would otherwise just double the parts.
int32_t decode_blocks(const core::Problem& problem, const Fit& fit, int32_t multiprocessors) {
  const bool few_items =
      !problem.q_latent && int64_t{problem.batching.batch} * problem.shape.heads <=
                               int64_t{multiprocessors} * core::min(problem.shape.group(), kSlabRows);
  return problem.scheduling.sm_margin != 0 || (few_items && fit.stages > 1) ? 1 : fit.blocks;
}

Choice choose_prefill(const core::Problem& problem, const Fit& fit, plan::DecodedLengths lengths,
                      int32_t multiprocessors) {
  // Blocks spread over all multiprocessors, so only having fewer of them leaves some free.
  const int32_t workers = problem.scheduling.sm_margin != 0 ? multiprocessors : core::kMaxTokens;
  const plan::DecodeCut cut = plan::cut_into_blocks(problem, describe(problem, fit.instance->config), lengths, workers);
  // The order counts the blocks of all sequences, and each sequence's need a group's worth.
  const int64_t group = int64_t{2} * fit.blocks * multiprocessors * problem.batching.batch;
  const bool level = problem.rules.right == core::kUnbounded && problem.batching.uniform();
  return {
      fit, {cut, {}}, {cut.columns_per_kv_head, level ? 1 : static_cast<int32_t>(core::min<int64_t>(group, 1 << 20))}};
}

size_t parts_bytes(const plan::PartSpace& parts, Role role) {
  return role == Role::kLatent ? gpu::PartList::bytes_with(parts) : gpu::bytes_with_counters(parts);
}

}  // namespace

std::string name_of(const Config& config) {
  constexpr std::array kRoles{"prefill", "decode", "mla"};
  return core::concat(kRoles.at(static_cast<size_t>(config.role)), " ", core::name_of(config.type), " dim ", config.dim,
                      " tile ", config.rows(), "x", config.tile_keys(), config.fp8_cache ? " fp8 cache" : "",
                      config.role == Role::kPrefill && config.general() ? " general" : "");
}

bool stores_in_chunks(const core::Problem& problem) {
  return problem.out.dtype == problem.q.dtype && gpu::has_output_in_chunks(problem);
}

Route route(const core::Problem& problem, std::span<const Instance> instances, int32_t device) {
  const core::Batching& batching = problem.batching;
  const int32_t multiprocessors = gpu::check_support(problem, device);
  const Selector selector(problem, instances, device);
  const int32_t few_queries = core::max(kMostDecodedRows / problem.shape.group(), 1);
  std::optional<Fit> prefill;
  if (!problem.q_latent && !gpu::must_split(problem.scheduling) && batching.max_len_q > few_queries &&
      !prefill_would_idle(problem, multiprocessors)) {
    prefill = selector.find(Role::kPrefill, most_prefill_slabs(problem, multiprocessors));
  }

  Route result;
  const Role role = problem.q_latent ? Role::kLatent : Role::kDecode;
  const int64_t rows = int64_t{problem.shape.group()} * (problem.scheduling.batch_invariant ? 1 : batching.max_len_q);
  size_t most_parts_bytes = 0;
  // The parts have room even if this call has none, since a shorter one may, with fewer slabs.
  for (int32_t slabs = 1; slabs <= (rows > kSlabRows ? 2 : 1); ++slabs) {
    const std::optional<Fit> fit = selector.find(role, slabs);
    if (!fit) gpu::refuse_in_sample_build();
    const int32_t workers = multiprocessors * decode_blocks(problem, *fit, multiprocessors);
    const auto make_room_for = [&](int32_t most_queries) {
      const plan::DecodeLayout layout =
          plan::lay_out_decode(problem, describe(problem, fit->instance->config), {0, most_queries}, workers);
      most_parts_bytes = core::max(most_parts_bytes, parts_bytes(layout.parts, role));
      return layout;
    };
    // A shorter prompt may leave prefill idle, and then fills this role's rows.
    if (prefill && problem.scheduling.leaves_splits_open()) make_room_for(kMostDecodedRows);
    const plan::DecodeLayout layout = make_room_for(prefill ? few_queries : core::kMaxTokens);
    if (!prefill || !batching.uniform_q()) result.decode = {*fit, layout, {}};
  }
  if (prefill) {
    const plan::DecodedLengths lengths{result.decode ? few_queries + 1 : 0, core::kMaxTokens};
    result.prefill = choose_prefill(problem, *prefill, lengths, multiprocessors);
  }
  result.parts_offset = gpu::key_copy_bytes(problem);
  result.workspace_bytes = gpu::kLineAlignment + result.parts_offset + most_parts_bytes;
  return result;
}

}  // namespace heedful::sm80

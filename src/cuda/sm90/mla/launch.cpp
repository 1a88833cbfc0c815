#include "cuda/sm90/mla/launch.hpp"

#include <numeric>

#include "core/error.hpp"

namespace heedful::sm90::mla {
namespace {

void check_queries(const char* name, const core::HeadTensor& queries) {
  if (has_row_map(queries)) return;
  core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got strides (", queries.outer_stride, ", ", queries.token_stride, ", ",
             queries.head_stride, "), which span more than the GPU's copy engine reaches; 16 GB always work");
}

const Instance& instance_for(const core::Problem& problem) {
  check_queries("q_latent", problem.q_latent);
  check_queries("q_rope", problem.q);
  for (const Instance& instance :
       problem.v.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances()) {
    const Config& config = instance.config;
    if (problem.shape.dim_v <= config.latent && config.fp8_cache == core::is_fp8(problem.v.dtype)) return instance;
  }
  gpu::refuse_in_sample_build();
}

// A sequence's queries should be one block, so that its cache is read from DRAM once, by all columns at the same time.
int32_t most_packed_queries(const core::Problem& problem) {
  constexpr int32_t kMost = 8;
  return problem.scheduling.batch_invariant ? 1 : core::clamp(problem.batching.max_len_q, 1, kMost);
}

int32_t packed_queries(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  if (!batching.cu_seqlens_q || batching.batch == 0) return most_packed_queries(problem);
  const int64_t mean = (int64_t{batching.q_tokens} + (batching.batch / 2)) / batching.batch;
  return static_cast<int32_t>(core::clamp<int64_t>(mean, 1, most_packed_queries(problem)));
}

// Half a tile at most, so that a pair can share one, and the same without a pair, so that the bits are too.
int32_t box_keys(const core::Batching& batching) { return std::gcd(kTileKeys / 2, batching.page_size); }

plan::DecodeLayout lay_out(const core::Problem& problem, const Config& config, int32_t queries,
                           int32_t multiprocessors) {
  const plan::DecodeKernel kernel{
      .rows = kRows,
      .most_heads = kRows / queries,
      .tile_keys = kTileKeys,
      .tile_bytes = kTileKeys * (config.latent + kRopeChannels) * core::element_bytes(problem.v.dtype),
      .unsplit_tiles = 2,
      .part_channels = config.latent,
      .one_worker_merges = false};
  return plan::lay_out_decode(problem, kernel, {0, core::kMaxTokens}, multiprocessors);
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat("mla ", core::name_of(config.type), " latent ", config.latent,
                      config.fp8_cache ? " fp8 cache" : "");
}

Choice choose(const core::Problem& problem, int32_t multiprocessors) {
  const Instance& instance = instance_for(problem);
  const plan::DecodeLayout layout = lay_out(problem, instance.config, packed_queries(problem), multiprocessors);
  const plan::DecodeCut& cut = layout.cut;
  const bool gathers = instance.config.fp8_cache || !loads_in_boxes(problem, box_keys(problem.batching));
  // From 128 rows, L2 could not feed the blocks one by one.
  const bool pairs = !gathers && cut.columns % 2 == 0 && cut.column_workers == cut.columns && multiprocessors % 2 == 0;
  // A call with other lengths packs its rows otherwise.
  size_t workspace_bytes = 0;
  for (int32_t queries = 1; queries <= most_packed_queries(problem); ++queries) {
    const plan::PartSpace parts = lay_out(problem, instance.config, queries, multiprocessors).parts;
    workspace_bytes = core::max(workspace_bytes, gpu::PartList::bytes_with(parts));
  }
  return {&instance, layout, pairs ? 2 : 1, gathers, workspace_bytes};
}

void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            gpu::Predecessor predecessor, const core::Execution& execution) {
  const core::Shape& shape = problem.shape;
  const BoxShape box{1, box_keys(problem.batching)};
  const BoxShape row_box{choice.layout.cut.packing.heads, choice.layout.cut.packing.queries};
  const Parameters parameters{
      .q_latent_map = make_row_map(problem.q_latent, shape.heads, shape.dim_v, row_box, workspace),
      .q_rope_map = make_row_map(problem.q, shape.heads, shape.dim, row_box, workspace),
      .latent_map = choice.gathers ? RowMap{} : make_row_map(problem.v, 1, shape.dim_v, box, workspace),
      .rope_map = choice.gathers ? RowMap{} : make_row_map(problem.k, 1, shape.dim, box, workspace),
      .cluster = choice.cluster,
      .key_grid = choice.gathers || problem.batching.page_size == 0 ? 1 : box.tokens,
      .gathers = choice.gathers,
      .output_in_chunks = core::is_16_bit(problem.out.dtype) && gpu::has_aligned_rows(problem.out),
      .parts = gpu::PartList::after(choice.layout.parts, workspace),
      .call = gpu::DecodeCall::of(problem, choice.layout.cut, plan, workspace, predecessor, execution),
  };
  gpu::launch(choice.instance->kernel, parameters.call.grid(choice.cluster), execution, parameters);
  gpu::merge_parts(parameters.call, parameters.parts, choice.layout.parts.slots, execution);
}

}  // namespace heedful::sm90::mla

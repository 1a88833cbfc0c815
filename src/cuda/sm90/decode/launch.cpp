#include "cuda/sm90/decode/launch.hpp"

#include "core/error.hpp"
#include "cuda/layout.hpp"

namespace heedful::sm90::decode {
namespace {

// These bound the workspace where the host does not know the number of parts.
constexpr int32_t kMostPartsPerSequence = 32;
constexpr int32_t kMostPartsByLength = 64;

const Instance& instance_for(const core::Problem& problem) {
  const int32_t dim = core::max(problem.shape.dim, problem.shape.dim_v);
  for (const Instance& instance :
       problem.q.dtype == core::DType::kBFloat16 ? bfloat16_instances() : float16_instances()) {
    if (dim <= instance.config.dim && instance.config.fp8_cache == core::is_fp8(problem.k.dtype)) return instance;
  }
  core::fail(HEEDFUL_UNSUPPORTED, "q: got ", core::name_of(problem.q.dtype),
             ", but HEEDFUL_KERNEL_SAMPLE left this build with bfloat16 kernels alone");
}

core::RowPacking pack_heads(int32_t group, int32_t rows) {
  int32_t heads = core::min(group, rows);
  while (group % heads != 0) --heads;
  return core::RowPacking::of(heads, rows);
}

void choose_splitting(const core::Problem& problem, int32_t tile_keys, plan::DecodeCut& cut) {
  const core::Scheduling& scheduling = problem.scheduling;
  const int32_t most_keys = problem.batching.max_len_k;
  const int32_t most_tiles = core::ceil_div(most_keys, tile_keys);
  const auto fix = [&](plan::Splitting splitting, int32_t parts) {
    cut.splitting = splitting;
    cut.most_parts = core::max(core::min(parts, most_tiles), 1);
  };
  if (scheduling.splits_per_sequence) {
    fix(plan::Splitting::kPerSequence, kMostPartsPerSequence);
  } else if (scheduling.splits != 0) {
    fix(plan::Splitting::kFixed, scheduling.splits);
  } else if (scheduling.batch_invariant) {
    fix(plan::Splitting::kByLength, core::min(core::ceil_div(most_keys, plan::kPartKeys), kMostPartsByLength));
  } else if (most_tiles <= kConsumerWarps) {  // one round of the warps is quicker than a merge
    fix(plan::Splitting::kFixed, 1);
  }
}

int64_t most_blocks(const core::Batching& batching, const plan::DecodeCut& cut) {
  const int64_t each = core::max(core::ceil_div(core::min(batching.max_len_q, cut.decoded.most), cut.queries), 1);
  int64_t blocks = each * batching.batch;
  if (batching.cu_seqlens_q) blocks = core::min(blocks, int64_t{batching.q_tokens / cut.queries} + batching.batch) + 1;
  return blocks * cut.columns;
}

}  // namespace

std::string name_of(const Config& config) {
  return core::concat("decode ", core::name_of(config.type), " dim ", config.dim, config.fp8_cache ? " fp8 cache" : "");
}

int32_t most_rows(const core::Problem& problem) { return instance_for(problem).config.most_rows(); }

Choice choose(const core::Problem& problem, plan::DecodedLengths decoded, int32_t multiprocessors) {
  Choice choice{};
  choice.instance = &instance_for(problem);
  const Config& config = choice.instance->config;
  choice.packing = pack_heads(problem.shape.group(), config.most_rows());
  const int32_t most_queries = core::min(problem.batching.max_len_q, core::min(decoded.most, choice.packing.queries));
  choice.slot_rows = core::max(most_queries, 1) * choice.packing.heads;
  const size_t slot_bytes = sizeof(float) * choice.slot_rows * part_row_floats(problem.shape.dim_v);

  plan::DecodeCut& cut = choice.cut;
  cut.columns = problem.shape.heads / choice.packing.heads;
  cut.queries = choice.packing.queries;
  cut.decoded = decoded;
  // Half of the multiprocessors nearly fill the memory's bandwidth, so a few may idle.
  cut.column_workers = core::ceil_div(cut.columns, core::ceil_div(cut.columns, multiprocessors));
  cut.stretches = multiprocessors / cut.column_workers;
  cut.part_tiles = static_cast<float>(slot_bytes) / static_cast<float>(2 * config.tile_keys() * config.row_bytes());
  choose_splitting(problem, config.tile_keys(), cut);

  size_t slots = 0;
  if (cut.splitting == plan::Splitting::kBalanced && cut.stretches > 1) {
    choice.counters = cut.columns * cut.stretches;
    slots = size_t{2} * choice.counters;
  } else if (cut.most_parts > 1) {
    const int64_t blocks = most_blocks(problem.batching, cut);
    if (blocks > core::kMaxTokens / cut.most_parts) {
      core::fail(HEEDFUL_UNSUPPORTED, problem.scheduling.batch_invariant ? "batch_invariant" : "splits", ": ",
                 cut.most_parts, " parts for each of ", blocks, " blocks of queries are too many; give fewer splits");
    }
    choice.counters = static_cast<int32_t>(blocks) * cut.most_parts;
    slots = choice.counters;
  }
  choice.workspace_bytes = (choice.counters * gpu::kCounterBytes) + (slots * slot_bytes);
  return choice;
}

void launch(const core::Problem& problem, const Choice& choice, const plan::PlannedSequence* plan, std::byte* workspace,
            Predecessor predecessor, const core::Execution& execution) {
  const Parameters parameters{
      .packing = choice.packing,
      .cut = choice.cut,
      .columns_per_kv_head = choice.cut.columns / problem.shape.kv_heads,
      .queries_in_runs = gpu::moves_in_runs(problem.q, problem.shape.dim) && gpu::turns_in_runs(problem.rotary),
      .predecessor = predecessor,
      .plan = plan,
      .counters = reinterpret_cast<gpu::SharedCounter*>(workspace),
      .slots = reinterpret_cast<float*>(workspace + (choice.counters * gpu::kCounterBytes)),
      .slot_rows = choice.slot_rows,
      .errors = execution.errors,
      .problem = problem,
  };
  const gpu::Grid grid{.blocks = static_cast<uint32_t>(choice.cut.column_workers),
                       .rows = static_cast<uint32_t>(choice.cut.stretches),
                       .starts_early = problem.scheduling.sm_margin == 0};
  gpu::launch(choice.instance->kernel, grid, execution, parameters);
}

}  // namespace heedful::sm90::decode

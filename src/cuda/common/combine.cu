// Under PDL this kernel starts while attention still runs, or else as soon as an SM has room. Either way little is left
// after the wait: a CTA reads its slice, and then one warp checks the sequence while the others combine.
#include <algorithm>

#include "cuda/common/combine.hpp"
#include "cuda/common/sequence_check.cuh"
#include "cuda/common/warp_plan.cuh"
#include "cuda/runtime.hpp"
#include "cuda/tile/merge.cuh"

namespace heedful::gpu {
namespace {

constexpr int kCombiningWarps = 4;
constexpr int kWarps = kCombiningWarps + 1;
constexpr int kThreads = kWarps * arch::kWarpThreads;
constexpr int kMaxCtasPerSm = 4;
// A lane has so many splits of so many vecs in flight.
constexpr int kLaneSplits = 4;
constexpr int kLaneVecs = 2;
constexpr int kLaneChannels = kLaneVecs * kVecChannels;
static_assert(kLaneChannels == plan::Partials::kChannelMultiple);

using Vec = tile::MergedVec<kLaneChannels>;

struct Parameters {
  int32_t checkers;           // the first so many CTAs, which check a sequence with each warp
  int32_t slots;              // the others take so many slices at a time,
  plan::Divisor ways;         // with so many CTAs for each
  bool wants_more_ways;       // if there are fewer slices than slots
  int32_t one_block_queries;  // a sequence with no more is one block, whichever kernel has it
  const plan::PlannedSequence* sequences;
  const plan::PlanHeader* header;  // null where the slices follow from `tasks`
  const plan::CombineSlice* slices;
  plan::TaskList tasks;
  plan::Partials partials;
  plan::Divisor row_vecs;
  plan::Divisor heads;
  plan::Divisor gqa_ratio;
  core::Fault* errors;
  core::Problem problem;
};

// One warp's share of a block's vecs, which are numbered by query, head and channel.
class BlockCombiner {
 public:
  HEEDFUL_DEVICE BlockCombiner(const Parameters& parameters, const plan::CombineSlice& block)
      : parameters_(parameters),
        problem_(parameters.problem),
        block_(block),
        log_vec_lanes_(log_vec_lanes_for(block.splits)) {}

  // `warps` divide the vecs.
  HEEDFUL_DEVICE void run(core::Slice warps, bool is_bad) const {
    const int32_t vecs = block_.queries * parameters_.heads.value() * parameters_.row_vecs.value();
    const int own_vec = arch::lane() & ((1 << log_vec_lanes_) - 1);
    // A launch finds its code in no cache. So before the wait, a round with no loads or stores fetches it.
    bool rehearses = arch::opaque_zero() == 0;
#pragma unroll 1
    for (int32_t first = warps.index << log_vec_lanes_; first < vecs; rehearses = false) {
      const int32_t vec = min(first + own_vec, vecs - 1);
      const int32_t row = parameters_.row_vecs.quotient(vec);
      const int32_t query = parameters_.heads.quotient(row);
      const int32_t head = parameters_.heads.remainder(row);
      const int channel = parameters_.row_vecs.remainder(vec) * kLaneChannels;
      const tile::OutputRow output = output_row(query, head);
      if (!rehearses) arch::pdl_wait();
      Vec merged = sum_splits(parameters_.partials.row(block_.first_token + query, head), channel,
                              rehearses ? 0 : block_.splits);
      if (is_bad) merged.state.row_sum = core::kNaN;
      output.store(merged, channel, !rehearses && arch::lane() == own_vec && first + own_vec < vecs);
      __syncwarp();
      if (!rehearses) first += warps.count << log_vec_lanes_;
    }
  }

 private:
  // How the lanes divide the splits follows from their number alone, so the bits never depend on the batch.
  static HEEDFUL_DEVICE int log_vec_lanes_for(int32_t splits) {
    constexpr int kLogWarpThreads = 5;
    const int log_split_lanes = 32 - __clz(max(splits - 1, 0) / kLaneSplits);
    return max(kLogWarpThreads - log_split_lanes, 0);
  }

  HEEDFUL_DEVICE tile::OutputRow output_row(int32_t query, int32_t head) const {
    // Empty rows may lie past the last sequence, and so have no scale.
    const float scale = block_.splits == 0
                            ? 1.0F
                            : problem_.scales.v.at(block_.sequence, parameters_.gqa_ratio.quotient(head)) *
                                  problem_.scales.out.at(0, 0);
    return {problem_, {problem_.batching.cu_seqlens_q ? 0 : block_.sequence, block_.first_row + query}, head, scale};
  }

  // `row` is in the first split's partial.
  HEEDFUL_DEVICE Vec sum_splits(const std::byte* row, int channel, int32_t splits) const {
    const plan::Partials& partials = parameters_.partials;
    const int split_lanes = arch::kWarpThreads >> log_vec_lanes_;
    const int64_t split_bytes = block_.queries * partials.token_bytes();
    Vec merged;
#pragma unroll 1
    for (int done = 0; done == 0 || done < splits; done += kLaneSplits * split_lanes) {
      float4 headers[kLaneSplits];
      float4 values[kLaneSplits][kLaneVecs];
#pragma unroll
      for (int load = 0; load < kLaneSplits; ++load) {
        headers[load] = {-core::kInfinity, 0.0F, 0.0F, 0.0F};
        values[load][0] = values[load][1] = {};
        const int split = done + (arch::lane() >> log_vec_lanes_) + (load * split_lanes);
        if (split >= splits) continue;
        const std::byte* const own = row + (split * split_bytes);
        headers[load] = *reinterpret_cast<const float4*>(own + partials.header_offset(channel));
#pragma unroll
        for (int vec = 0; vec < kLaneVecs; ++vec) {
          values[load][vec] = reinterpret_cast<const float4*>(own + partials.channel_offset(channel))[vec];
        }
      }
      float row_max = merged.state.row_max;
#pragma unroll
      for (const float4 header : headers) row_max = fmaxf(row_max, header.x);
      merged.raise_row_max(row_max);
#pragma unroll
      for (int load = 0; load < kLaneSplits; ++load) {
        const auto header = __builtin_bit_cast(plan::PieceHeader, headers[load]);
        float stored[kLaneChannels];
#pragma unroll
        for (int vec = 0; vec < kLaneVecs; ++vec) {
          __builtin_bit_cast(tile::StoredVec<core::DType::kFloat16, kVecChannels>, values[load][vec])
              .read(stored + (vec * kVecChannels));
        }
        float acc[kLaneChannels];
#pragma unroll
        for (int index = 0; index < kLaneChannels; ++index) acc[index] = stored[plan::Partials::place_of(index)];
        merged.add_below(header.state, acc, header.scale);
      }
    }
    __syncwarp();
    if (split_lanes > 1) add_across_lanes(merged);
    return merged;
  }

  HEEDFUL_DEVICE void add_across_lanes(Vec& vec) const {
    float row_max = vec.state.row_max;
#pragma unroll 1
    for (int distance = 1 << log_vec_lanes_; distance < arch::kWarpThreads; distance *= 2) {
      row_max = fmaxf(row_max, __shfl_xor_sync(arch::kAllLanes, row_max, distance));
    }
    vec.raise_row_max(row_max);
#pragma unroll 1
    for (int distance = 1 << log_vec_lanes_; distance < arch::kWarpThreads; distance *= 2) {
      vec.state.row_sum += __shfl_xor_sync(arch::kAllLanes, vec.state.row_sum, distance);
#pragma unroll
      for (float& value : vec.acc) value += __shfl_xor_sync(arch::kAllLanes, value, distance);
    }
  }

  const Parameters& parameters_;
  const core::Problem& problem_;
  const plan::CombineSlice& block_;
  const int log_vec_lanes_;
};

HEEDFUL_DEVICE plan::CombineSlice slice_at(const Parameters& parameters, int32_t index) {
  if (parameters.header != nullptr) return parameters.slices[index];
  const plan::TaskList& tasks = parameters.tasks;
  if (tasks.min_range != 0) return WarpPlan(parameters.problem, tasks, tasks.tiling.tile_keys).slice(index);
  const plan::UniformTasks& uniform = parameters.tasks.uniform;
  return uniform.slice(parameters.problem.batching, parameters.tasks.tiling, uniform.per_sequence.quotient(index),
                       uniform.per_sequence.remainder(index));
}

HEEDFUL_DEVICE int32_t count_slices(const Parameters& parameters) {
  if (parameters.header != nullptr) return parameters.header->slices;
  if (parameters.tasks.min_range != 0) return parameters.tasks.chains + parameters.problem.batching.batch;
  return parameters.problem.batching.batch * parameters.tasks.uniform.per_sequence.value();
}

HEEDFUL_DEVICE CheckedSequence check(const Parameters& parameters, int32_t sequence) {
  return check_sequence(parameters.problem, parameters.sequences, sequence, parameters.one_block_queries,
                        parameters.errors);
}

HEEDFUL_DEVICE void combine_slices(const Parameters& parameters, int32_t cta) {
  const int warp = arch::warp();
  int32_t ways = parameters.ways.value();
  int32_t slots = parameters.slots;
  int32_t index = parameters.ways.quotient(cta);
  // A plan's first slice is read before it is known to exist, which saves a trip to memory.
  plan::CombineSlice block{};
  if (parameters.header != nullptr) block = parameters.slices[index];
  const int32_t slices = count_slices(parameters);
  bool has_block = parameters.header != nullptr;
  if (parameters.wants_more_ways && slices != 0 && slices < slots && slices * (ways + 1) <= slots * ways) {
    ways = slots * ways / slices;
    slots = slices;
    index = cta / ways;
    has_block = false;
  }
  const int32_t way = cta - (index * ways);
#pragma unroll 1
  for (; index < slices; index += slots, has_block = false) {
    if (!has_block) block = slice_at(parameters, index);
    const int32_t own_cta = (block.own * ways) + way;
    const core::Slice warps{(own_cta * kCombiningWarps) + warp, max(block.splits, 1) * ways * kCombiningWarps};
    // The rows are written before the check has ended, and once more if it fails.
#pragma unroll 1
    for (bool is_bad = false;; is_bad = true) {
      bool finds_fault = false;
      if (warp < kCombiningWarps) {
        BlockCombiner(parameters, block).run(warps, is_bad);
      } else if (!is_bad && block.queries != 0) {
        finds_fault = check(parameters, block.sequence).is_bad;
      }
      if (__syncthreads_or(finds_fault) == 0) break;
    }
  }
}

// A combiner of the same rows finds the same fault, and writes NaN too, so their order does not matter.
HEEDFUL_DEVICE void poison_bad_sequences(const Parameters& parameters) {
  const core::Problem& problem = parameters.problem;
  const int64_t sequences = problem.batching.batch + int64_t{parameters.sequences != nullptr};
#pragma unroll 1
  for (int64_t index = (blockIdx.x * kWarps) + arch::warp(); index < sequences; index += parameters.checkers * kWarps) {
    const auto [rows, is_bad] = check(parameters, static_cast<int32_t>(index));
    if (!is_bad) continue;
    arch::pdl_wait();
#pragma unroll 1
    for (int32_t token = rows.start; token < rows.start + rows.count; ++token) {
#pragma unroll 1
      for (int vec = arch::lane(); vec < problem.shape.heads * parameters.row_vecs.value(); vec += arch::kWarpThreads) {
        Vec poison;
        poison.state.row_sum = core::kNaN;
        tile::OutputRow(problem, {rows.outer, token}, parameters.row_vecs.quotient(vec), 1.0F)
            .store(poison, parameters.row_vecs.remainder(vec) * kLaneChannels);
      }
    }
    __syncwarp();
  }
}

__global__ void __launch_bounds__(kThreads, kMaxCtasPerSm)
    combine_kernel(const __grid_constant__ Parameters parameters) {
  arch::pdl_launch_dependents();
  arch::prefetch_parameters<kThreads>(parameters);
  const auto cta = static_cast<int32_t>(blockIdx.x) - parameters.checkers;
  cta < 0 ? poison_bad_sequences(parameters) : combine_slices(parameters, cta);
  // The next kernel waits for this one alone.
  if (blockIdx.x == 0) arch::pdl_wait();
}

const Kernel kKernel{reinterpret_cast<const void*>(combine_kernel), kThreads, 0};

struct Division {
  int32_t slots;
  int32_t ways;
  bool wants_more_ways;
};

// Gives a slot to each task that can run at once, and enough CTAs that each has about one round of loads.
Division divide_slices(const core::Problem& problem, const plan::Route& route, const plan::Partials& partials,
                       bool is_planned, int32_t max_ctas) {
  constexpr int64_t kCtaBytes = 8192;
  constexpr int32_t kFewEmptyRowSlots = 4;
  const int32_t batch = problem.batching.batch;
  int32_t slots = 0;
  int64_t slice_bytes = 0;
  for (const plan::ListRoute& list : route) {
    if (!list || list.splits == 1) continue;
    const int32_t tasks = core::ceil_div(list.clusters, list.tiling.groups.value());
    // Stream-K also splits a task wherever one ends inside a range.
    slots = core::max(slots, list.chains == 0 || !plan::needs_plan(problem)
                                 ? tasks
                                 : tasks + (is_planned ? core::min(tasks, batch) : batch));
    slice_bytes = core::max(slice_bytes, list.tiling.block_queries * partials.token_bytes());
  }
  if (is_planned)
    slots = std::max({slots, kFewEmptyRowSlots, problem.batching.seqlens_q ? max_ctas / kMaxCtasPerSm : 0});
  slots = core::min(slots, max_ctas);
  const int64_t wanted = core::max<int64_t>(core::ceil_div(slice_bytes, kCtaBytes), 1);
  const auto ways = static_cast<int32_t>(core::min<int64_t>(wanted, max_ctas / core::max(slots, 1)));
  return {slots, ways, wanted > ways};
}

}  // namespace

void combine(const core::Problem& problem, const plan::Machine& machine, const plan::Route& route,
             const plan::PlanMemory& plan, const plan::Partials& partials, const core::Execution& execution) {
  const bool is_planned = plan.header != nullptr;
  const bool keeps_margin = problem.scheduling.sm_margin != 0;
  // CTAs spread over all SMs, so only launching fewer of them leaves some SMs free.
  const int32_t max_ctas = core::max(machine.sms * (keeps_margin ? 1 : kMaxCtasPerSm), 2);
  const int32_t checkers = plan::needs_plan(problem) || core::has_lookups(problem)
                               ? core::min((problem.batching.batch / kWarps) + 1, max_ctas / 2)
                               : 0;
  const auto [slots, ways, wants_more_ways] = divide_slices(problem, route, partials, is_planned, max_ctas - checkers);
  if (slots + checkers == 0) return;

  int32_t one_block_queries = core::kMaxTokens;
  for (const plan::ListRoute& list : route) {
    if (list && list.tiling.block_queries < list.max_len_q)
      one_block_queries = core::min(one_block_queries, list.tiling.block_queries);
  }
  const core::Shape& shape = problem.shape;
  const plan::ListRoute& only = route[route[plan::kSteps] ? plan::kSteps : plan::kPrompts];
  launch(kKernel, {.ctas = static_cast<uint32_t>(checkers + (slots * ways)), .uses_pdl = !keeps_margin}, execution,
         Parameters{.checkers = checkers,
                    .slots = slots,
                    .ways = plan::Divisor(ways),
                    .wants_more_ways = wants_more_ways,
                    .one_block_queries = one_block_queries,
                    .sequences = plan.sequences,
                    .header = plan.header,
                    .slices = plan.slices,
                    .tasks = is_planned ? plan::TaskList{} : plan::task_list(problem, only, nullptr),
                    .partials = partials,
                    .row_vecs = plan::Divisor(core::ceil_div(shape.dim_v, kLaneChannels)),
                    .heads = plan::Divisor(shape.heads),
                    .gqa_ratio = plan::Divisor(shape.gqa_ratio()),
                    .errors = execution.errors,
                    .problem = problem});
}

}  // namespace heedful::gpu

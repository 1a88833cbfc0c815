// The combine kernel merges split-KV partials, and checks index data. Under PDL it starts while attention still runs,
// or as soon as an SM has room. It reads its slice and starts the check in that time, so only the merge follows the
// wait.
//
// Its launch prefetches its code, which evicts that of the attention kernel just as memory is saturated. So each call
// gets the shortest instance that serves it.
#include <algorithm>
#include <array>

#include "cuda/common/combine.hpp"
#include "cuda/common/sequence_check.cuh"
#include "cuda/common/warp_plan.cuh"
#include "cuda/instances.hpp"
#include "cuda/tile/merge.cuh"

namespace heedful::gpu {
namespace {

constexpr int kCombiningWarps = 4;
constexpr int kWarps = kCombiningWarps + 1;
constexpr int kThreads = kWarps * arch::kWarpThreads;
constexpr int kMaxCtasPerSm = 4;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 1000
constexpr int kLeastResidentCtas = 3;  // ptxas needs more registers here, and would spill.
#else
constexpr int kLeastResidentCtas = kMaxCtasPerSm;
#endif
// A lane has the loads of so many splits in flight, for 16 channels of one row. Here such a run of channels is a vec.
constexpr int kLaneSplits = 4;
constexpr int kLaneChannels = plan::Partials::kChannelMultiple;

using Vec = tile::MergedVec<kLaneChannels>;

// The parts of the code that a call can do without.
struct Parts {
  bool checks = false;
  bool warp_plan = false;
  bool pages = false;  // This and `appends` are as in check_sequence.
  bool appends = false;

  bool covers(const Parts& other) const {
    return checks >= other.checks && warp_plan >= other.warp_plan && pages >= other.pages && appends >= other.appends;
  }
};

constexpr auto kInstances = std::to_array<Parts>({{},
                                                  {.checks = true},
                                                  {.checks = true, .warp_plan = true},
                                                  {.checks = true, .pages = true},
                                                  {true, true, true, true}});

struct Parameters {
  int32_t checkers;           // the first so many CTAs, which check a sequence with each warp
  int32_t slices_at_once;     // the slices that the other CTAs take at a time
  plan::Divisor slice_ctas;   // the CTAs that share one slice
  bool wants_more_ctas;       // with fewer slices than expected, the spare CTAs then share them
  bool may_reorder;           // The order of a sum may depend on the batch.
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
class SliceCombiner {
 public:
  // `warps` divide the vecs.
  HEEDFUL_DEVICE SliceCombiner(const Parameters& parameters, const plan::CombineSlice& slice, core::Slice warps)
      : parameters_(parameters),
        problem_(parameters.problem),
        slice_(slice),
        warps_(warps),
        vecs_(slice.queries * parameters.heads.value() * parameters.row_vecs.value()),
        log_vec_lanes_(choose_log_vec_lanes()) {}

  HEEDFUL_DEVICE void run(bool is_bad) const {
    const plan::Partials& partials = parameters_.partials;
    const int own_vec = arch::lane() & ((1 << log_vec_lanes_) - 1);
    const int own_split = arch::lane() >> log_vec_lanes_;
    const int64_t split_bytes = slice_.queries * partials.token_bytes();
    const std::byte* const own_partial = partials.row(slice_.first_token, 0) + (own_split * split_bytes);
#pragma unroll 1
    for (int32_t first = warps_.index << log_vec_lanes_; first < vecs_; first += warps_.count << log_vec_lanes_) {
      const int32_t vec = min(first + own_vec, vecs_ - 1);
      const int32_t row = parameters_.row_vecs.quotient(vec);
      const int channel = parameters_.row_vecs.remainder(vec) * kLaneChannels;
      const tile::OutputRow output = output_row(parameters_.heads.quotient(row), parameters_.heads.remainder(row));
      const std::byte* const own = own_partial + (int64_t{row} * partials.row_bytes);
      Source source{own + partials.header_offset(channel), own + partials.channel_offset(channel),
                    split_bytes * split_lanes()};
      arch::pdl_wait();
      Vec merged;
#pragma unroll 1
      for (int32_t left = slice_.splits; left > 0; left -= kLaneSplits * split_lanes())
        add_splits(merged, source, left - own_split);
      __syncwarp();
      if (split_lanes() > 1) add_across_lanes(merged);
      if (is_bad) merged.state.row_sum = core::kNaN;
      output.store(merged, channel, own_split == 0 && first + own_vec < vecs_);
      __syncwarp();
    }
  }

 private:
  // Where a lane's next split of a vec lies.
  struct Source {
    const std::byte* header;
    const std::byte* channels;
    int64_t step;
  };

  // Lanes that share a vec shorten the wait for its loads, but take twice the instructions. So they do that only where
  // warps would be idle. Unless the planner chooses the splits, the order of the sum depends only on their number.
  HEEDFUL_DEVICE int choose_log_vec_lanes() const {
    constexpr int kLogWarpThreads = 5;
    const int log_split_lanes = 32 - __clz(max(slice_.splits - 1, 0) / kLaneSplits);
    int log_lanes = max(kLogWarpThreads - log_split_lanes, 0);
    if (!parameters_.may_reorder) return log_lanes;
#pragma unroll 1
    while (log_lanes < kLogWarpThreads && (warps_.count << log_lanes) < vecs_) ++log_lanes;
    return log_lanes;
  }

  HEEDFUL_DEVICE int split_lanes() const { return arch::kWarpThreads >> log_vec_lanes_; }

  HEEDFUL_DEVICE tile::OutputRow output_row(int32_t query, int32_t head) const {
    const core::Scales& scales = problem_.scales;
    float scale = scales.v.number * scales.out.number;
    // Empty rows may lie past the last sequence, and so have no scale.
    if ((scales.v.table || scales.out.table) && slice_.splits != 0)
      scale = scales.v.at(slice_.sequence, parameters_.gqa_ratio.quotient(head)) * scales.out.at(0, 0);
    return {problem_, {problem_.batching.cu_seqlens_q ? 0 : slice_.sequence, slice_.first_row + query}, head, scale};
  }

  // Adds this lane's next kLaneSplits. The slice has `left` splits from the first of those on.
  HEEDFUL_DEVICE void add_splits(Vec& merged, Source& source, int32_t left) const {
    using Stored = tile::StoredVec<core::DType::kFloat16, kLaneChannels>;
    const auto exists = [&](int load) { return load * split_lanes() < left; };
    float4 headers[kLaneSplits];
    Stored values[kLaneSplits];
#pragma unroll
    for (int load = 0; load < kLaneSplits; ++load, source.header += source.step, source.channels += source.step) {
      headers[load] = {-core::kInfinity, 0.0F, 0.0F, 0.0F};
      values[load] = {};
      if (!exists(load)) continue;
      headers[load] = *reinterpret_cast<const float4*>(source.header);
      values[load] = *reinterpret_cast<const Stored*>(source.channels);
    }
    float row_max = merged.state.row_max;
#pragma unroll
    for (const float4 header : headers) row_max = fmaxf(row_max, header.x);
    merged.raise_row_max(row_max);
#pragma unroll
    for (int load = 0; load < kLaneSplits; ++load) {
      if (load == kLaneSplits / 2 && !__any_sync(arch::kAllLanes, exists(load))) break;
      const auto header = __builtin_bit_cast(plan::PieceHeader, headers[load]);
      float stored[kLaneChannels];
      values[load].read(stored);
      float acc[kLaneChannels];
#pragma unroll
      for (int index = 0; index < kLaneChannels; ++index) acc[index] = stored[plan::Partials::place_of(index)];
      merged.add_below(header.state, acc, header.scale);
    }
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
  const plan::CombineSlice& slice_;
  const core::Slice warps_;
  const int32_t vecs_;
  const int log_vec_lanes_;
};

template <Parts kParts>
HEEDFUL_DEVICE plan::CombineSlice slice_at(const Parameters& parameters, int32_t index) {
  if (parameters.header != nullptr) return parameters.slices[index];
  const plan::TaskList& tasks = parameters.tasks;
  if (kParts.warp_plan && tasks.min_range != 0)
    return WarpPlan(parameters.problem, tasks, tasks.tiling.tile_keys).slice(index);
  const plan::UniformTasks& uniform = parameters.tasks.uniform;
  return uniform.slice(parameters.problem.batching, parameters.tasks.tiling, uniform.per_sequence.quotient(index),
                       uniform.per_sequence.remainder(index));
}

HEEDFUL_DEVICE int32_t count_slices(const Parameters& parameters) {
  if (parameters.header != nullptr) return parameters.header->slices;
  if (parameters.tasks.min_range != 0) return parameters.tasks.chains + parameters.problem.batching.batch;
  return parameters.problem.batching.batch * parameters.tasks.uniform.per_sequence.value();
}

// A CTA's slices are `first`, `first + step` and so on. For a checker they are its warp's sequences, with no rows yet.
struct Share {
  uint32_t first;
  uint32_t step;
  uint32_t end;
  int32_t slice_ctas = 1;
  int32_t own_cta = 0;  // among those
  bool has_first = false;
};

HEEDFUL_DEVICE Share checker_share(const Parameters& parameters) {
  return {(blockIdx.x * kWarps) + arch::warp(), static_cast<uint32_t>(parameters.checkers * kWarps),
          parameters.problem.batching.batch + (parameters.sequences != nullptr ? 1U : 0U)};
}

// A plan's first slice is read before it is known to exist, which saves a trip to memory.
HEEDFUL_DEVICE Share combiner_share(const Parameters& parameters, int32_t cta, plan::CombineSlice& first) {
  int32_t slice_ctas = parameters.slice_ctas.value();
  int32_t slices_at_once = parameters.slices_at_once;
  int32_t index = parameters.slice_ctas.quotient(cta);
  bool has_first = parameters.header != nullptr;
  if (has_first) first = parameters.slices[index];
  const int32_t slices = count_slices(parameters);
  const bool has_sharers = has_first && parameters.header->has_sharers != 0;
  if ((parameters.wants_more_ctas || has_sharers) && slices != 0 && slices < slices_at_once &&
      slices * (slice_ctas + 1) <= slices_at_once * slice_ctas) {
    slice_ctas = slices_at_once * slice_ctas / slices;
    slices_at_once = slices;
    index = cta / slice_ctas;
    has_first = false;
  }
  return {static_cast<uint32_t>(index),  static_cast<uint32_t>(slices_at_once),
          static_cast<uint32_t>(slices), slice_ctas,
          cta - (index * slice_ctas),    has_first};
}

// Combines a slice, checks its sequence, and writes the rows once more if that fails. A checker's warp goes the same
// way alone, so that the code stands once. It and a combiner of the same rows both write NaN, in either order.
template <Parts kParts>
HEEDFUL_DEVICE void finish_slice(const Parameters& parameters, plan::CombineSlice slice, core::Slice warps,
                                 bool is_checker) {
  const int warp = arch::warp();
  int32_t bad_rows = 0;  // that a checker has yet to poison
#pragma unroll 1
  for (bool is_bad = false;; is_bad = true) {
    if (is_checker ? is_bad : warp < kCombiningWarps) SliceCombiner(parameters, slice, warps).run(is_bad);
    if constexpr (!kParts.checks) return;
    CheckedSequence checked{};
    // This keeps the check's code after the merge's, since code near a kernel's start is fetched sooner.
    if (!is_bad && (is_checker || (arch::uniform(warp) == kCombiningWarps && slice.queries != 0))) {
      checked = check_sequence<kParts.pages, kParts.appends>(parameters.problem, parameters.sequences, slice.sequence,
                                                             parameters.one_block_queries, parameters.errors);
    }
    if (!is_checker) {
      if (__syncthreads_or(checked.is_bad) == 0) return;
      continue;
    }
    slice.first_row = checked.is_bad ? checked.rows.start : slice.first_row + 1;
    slice.queries = 1;
    bad_rows = checked.is_bad ? checked.rows.count : bad_rows - 1;
    if (bad_rows <= 0) return;
  }
}

template <size_t kIndex>
inline constexpr Parts kPartsAt = kInstances[kIndex];

// nvcc cannot launch a kernel whose template argument is a struct.
template <size_t kIndex>
__global__ void __launch_bounds__(kThreads, kLeastResidentCtas)
    combine_kernel(const __grid_constant__ Parameters parameters) {
  constexpr Parts kParts = kPartsAt<kIndex>;
  arch::pdl_launch_dependents();
  const auto cta = static_cast<int32_t>(blockIdx.x) - parameters.checkers;
  const bool is_checker = kParts.checks && cta < 0;
  plan::CombineSlice slice{};
  Share share = is_checker ? checker_share(parameters) : combiner_share(parameters, cta, slice);
#pragma unroll 1
  for (; share.first < share.end; share.first += share.step, share.has_first = false) {
    const auto index = static_cast<int32_t>(share.first);
    core::Slice warps;
    if (is_checker) {
      slice.sequence = index;
    } else {
      if (!share.has_first) slice = slice_at<kParts>(parameters, index);
      const int32_t own_cta = (slice.own * share.slice_ctas) + share.own_cta;
      warps = {(own_cta * kCombiningWarps) + arch::warp(), slice.slices * share.slice_ctas * kCombiningWarps};
    }
    finish_slice<kParts>(parameters, slice, warps, is_checker);
  }
  // The next kernel waits only for this one, so one CTA must wait for attention even if it has no work.
  if (blockIdx.x == 0) arch::pdl_wait();
}

const Kernel& kernel_with(const Parts& needed) {
  static const auto kernels =
      list_instances<Kernel, true, kInstances.size()>([]<size_t kIndex>(std::index_sequence<kIndex>) {
        return Kernel{reinterpret_cast<const void*>(combine_kernel<kIndex>), kThreads, 0};
      });
  const auto* const parts = std::ranges::find_if(kInstances, [&](const Parts& own) { return own.covers(needed); });
  return kernels.at(parts - kInstances.begin());
}

struct Division {
  int32_t slices_at_once;
  int32_t slice_ctas;
  bool wants_more_ctas;
};

// Expects a slice from each task that can run at once, and gives it enough CTAs that each has about one round of loads.
Division divide_slices(const core::Problem& problem, const plan::Route& route, const plan::Partials& partials,
                       bool is_planned, int32_t max_ctas) {
  constexpr int64_t kCtaBytes = 8192;
  constexpr int32_t kFewEmptyRowSlices = 4;
  const int32_t batch = problem.batching.batch;
  int32_t slices_at_once = 0;
  int64_t slice_bytes = 0;
  for (const plan::ListRoute& list : route) {
    if (!list || list.splits == 1) continue;
    const int32_t tasks = core::ceil_div(list.clusters, list.tiling.groups.value());
    // Stream-K adds a task wherever a block ends inside a chain's range, and every sharer of a prefix has a slice.
    const int32_t more = is_planned && list.stack_queries == 0 ? core::min(tasks, batch) : batch;
    slices_at_once = core::max(slices_at_once, list.chains == 0 || !plan::needs_plan(problem) ? tasks : tasks + more);
    slice_bytes = core::max(slice_bytes, list.tiling.block_queries * partials.token_bytes());
  }
  if (is_planned)
    slices_at_once =
        std::max({slices_at_once, kFewEmptyRowSlices, problem.batching.seqlens_q ? max_ctas / kMaxCtasPerSm : 0});
  const int64_t wanted = core::max<int64_t>(core::ceil_div(slice_bytes, kCtaBytes), 1);
  slices_at_once = core::min(slices_at_once, max_ctas);
  const auto slice_ctas = static_cast<int32_t>(core::min<int64_t>(wanted, max_ctas / core::max(slices_at_once, 1)));
  return {slices_at_once, slice_ctas, wanted > slice_ctas};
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
  const auto [slices_at_once, slice_ctas, wants_more_ctas] =
      divide_slices(problem, route, partials, is_planned, max_ctas - checkers);
  if (slices_at_once + checkers == 0) return;

  int32_t one_block_queries = core::kMaxTokens;
  for (const plan::ListRoute& list : route) {
    if (list && list.tiling.block_queries < list.max_len_q)
      one_block_queries = core::min(one_block_queries, list.tiling.block_queries);
  }
  const core::Shape& shape = problem.shape;
  const plan::ListRoute& only = route[route[plan::kSteps] ? plan::kSteps : plan::kPrompts];
  const plan::TaskList tasks = is_planned ? plan::TaskList{} : plan::task_list(problem, only, nullptr);
  const Parts needed{.checks = checkers != 0,
                     .warp_plan = tasks.min_range != 0,
                     .pages = problem.batching.page_size != 0 && problem.batching.max_len_q > one_block_queries,
                     .appends = problem.k_new || problem.rotary};
  launch(kernel_with(needed),
         {.ctas = static_cast<uint32_t>(checkers + (slices_at_once * slice_ctas)), .uses_pdl = !keeps_margin},
         execution,
         Parameters{.checkers = checkers,
                    .slices_at_once = slices_at_once,
                    .slice_ctas = plan::Divisor(slice_ctas),
                    .wants_more_ctas = wants_more_ctas,
                    .may_reorder = problem.scheduling.planner_chooses_splits(),
                    .one_block_queries = one_block_queries,
                    .sequences = plan.sequences,
                    .header = plan.header,
                    .slices = plan.slices,
                    .tasks = tasks,
                    .partials = partials,
                    .row_vecs = plan::Divisor(core::ceil_div(shape.dim_v, kLaneChannels)),
                    .heads = plan::Divisor(shape.heads),
                    .gqa_ratio = plan::Divisor(shape.gqa_ratio()),
                    .errors = execution.errors,
                    .problem = problem});
}

}  // namespace heedful::gpu

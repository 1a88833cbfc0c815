#include "cuda/packed/launch.hpp"

#include "core/error.hpp"
#include "core/score_options.hpp"
#include "core/softmax_state.hpp"
#include "cuda/common/operations.hpp"
#include "cuda/common/support.hpp"
#include "cuda/layout.hpp"
#include "plan/memory.hpp"

namespace heedful::packed {
namespace {

size_t choose_config(const core::Problem& problem, int32_t width) {
  core::Problem unmasked = problem;
  if (problem.scoring.mask.query_stride == 0) unmasked.scoring.mask = {};
  const bool general = core::needs_general_kernel(unmasked) || !core::can_be_softmax_scale(problem.scoring.scale) ||
                       !problem.scales.q.is_one() || !problem.scales.k.is_one();
  return config_index(width, general);
}

// Kernels count blocks in 32 bits.
int32_t checked_blocks(const char* name, int64_t blocks, int64_t head_groups) {
  if (blocks <= core::kMaxTokens / core::max<int64_t>(head_groups, 1)) return static_cast<int32_t>(blocks);
  core::fail(HEEDFUL_UNSUPPORTED, name, ": got ", head_groups, " heads in all with ", blocks,
             " blocks of tokens each, too many for one call with FP16 sums; give fewer");
}

int32_t query_blocks(const core::Problem& problem) {
  const core::Batching& batching = problem.batching;
  return checked_blocks("q", BlockMap{batching.cu_seqlens_q}.blocks(batching.batch, batching.q_tokens),
                        int64_t{problem.q.outers} * problem.shape.heads);
}

// A CTA alone on an SM is hardly quicker than one of two, so the items of a last wave that is at most half full are
// halved. All SMs first have room for a CTA at about the same time; if few halves are left after that, they are halved
// again.
Pieces divide_last_wave(const core::Scheduling& scheduling, int32_t items, int32_t sms) {
  const int32_t left = items % (kResidentCtas * sms);
  const bool may_divide = !scheduling.batch_invariant && scheduling.splits == 0 && scheduling.sm_margin == 0;
  if (!may_divide || 2 * left > kResidentCtas * sms) return {items};
  const int32_t late = 2 * left % sms;
  const int32_t halved_again = 2 * late <= sms ? late : 0;
  return {items - left, (2 * left) - halved_again, 2 * halved_again};
}

// The packed Q, K and V, one after another in a workspace.
struct Workspace {
  core::PackedOperands operands;
  size_t bytes = 0;

  Workspace(const core::Problem& problem, void* memory) {
    const core::Batching& batching = problem.batching;
    const core::Shape& shape = problem.shape;
    const int32_t width = core::packed_width(core::max(shape.dim, shape.dim_v));
    plan::Allocator allocator(memory);
    const auto place = [&](int64_t outers, int32_t heads, int32_t blocks) {
      const int64_t count = outers * heads * blocks;
      return core::PackedTensor{allocator.take<uint16_t>(count * core::kBlockTokens * width),
                                allocator.take<int32_t>(count), heads, blocks, width};
    };
    const int64_t key_outers = batching.cu_seqlens_k ? 1 : batching.batch;
    const int32_t max_keys = batching.cu_seqlens_k ? batching.k_slots : batching.max_len_k;
    const int32_t key_blocks = checked_blocks("k", BlockMap{batching.cu_seqlens_k}.blocks(batching.batch, max_keys),
                                              key_outers * shape.kv_heads);
    operands.q = place(problem.q.outers, shape.heads, query_blocks(problem));
    operands.k = place(key_outers, shape.kv_heads, key_blocks);
    operands.v = place(key_outers, shape.kv_heads, key_blocks);
    bytes = allocator.bytes();
  }
};

}  // namespace

Route route(const core::Problem& problem) {
  if (const int32_t dim = core::max(problem.shape.dim, problem.shape.dim_v); dim > core::kMaxPackedDim) {
    core::fail(HEEDFUL_UNSUPPORTED, "accumulate: got fp16 with a head dim of ", dim, "; it takes up to ",
               core::kMaxPackedDim, ", so use fp32");
  }
  if (problem.scheduling.splits > 1 || problem.scheduling.splits_per_sequence) {
    core::fail(HEEDFUL_UNSUPPORTED,
               "splits: the kernel of FP16 sums never splits; give 1 or none, or accumulate in fp32");
  }
  const Workspace workspace(problem, nullptr);
  return {kernel_name(choose_config(problem, workspace.operands.q.width)), workspace.bytes};
}

void pack_and_attend(const core::Problem& problem, const plan::PlannedSequence* plan,
                     const core::Execution& execution) {
  if (problem.k_new) gpu::append_kv(core::append_of(problem), execution);
  const Workspace workspace(problem, execution.workspace);
  Launch launch = prepare(problem, workspace.operands, execution);
  if (launch.ctas == 0) return;
  launch.parameters.plan = plan;
  pack_call(problem, workspace.operands, execution);
  run(launch, execution);
}

Launch prepare(const core::Problem& problem, const core::PackedOperands& operands, const core::Execution& execution) {
  const int32_t sms = gpu::usable_sms(problem.scheduling, gpu::devices().list[execution.device]);
  const int32_t blocks = query_blocks(problem);
  const int32_t items = blocks == 0 ? 0 : problem.q.outers * problem.shape.heads * blocks;
  const bool blocks_cost_the_same = problem.rules.right == core::kUnbounded;
  const Pieces pieces = blocks_cost_the_same ? divide_last_wave(problem.scheduling, items, sms) : Pieces{items};
  // With two items for each CTA in a section, longest-first order lets the CTAs finish together.
  const int32_t section_heads =
      core::ceil_div(blocks_cost_the_same ? 1 : 2 * kResidentCtas * sms, core::max(blocks, 1));
  return {.config = choose_config(problem, operands.q.width),
          // CTAs spread over all SMs, so only launching fewer of them leaves some SMs free.
          .ctas = problem.scheduling.sm_margin != 0 ? core::min(items, sms) : pieces.count(),
          .parameters = {.operands = operands,
                         .query_blocks = blocks,
                         .items = items,
                         .pieces = pieces,
                         .order = plan::ItemOrder(items / core::max(blocks, 1), blocks,
                                                  core::round_up(section_heads, problem.shape.gqa_ratio())),
                         .output_in_chunks = gpu::has_output_in_chunks(problem),
                         .plan = nullptr,
                         .errors = execution.errors,
                         .problem = problem}};
}

void attend(const core::Problem& problem, const core::PackedOperands& operands, const core::Execution& execution) {
  if (const Launch launch = prepare(problem, operands, execution); launch.ctas != 0) run(launch, execution);
}

}  // namespace heedful::packed

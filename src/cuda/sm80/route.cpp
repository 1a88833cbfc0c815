#include "cuda/sm80/route.hpp"

#include "cuda/common/gpu_backend.hpp"

namespace heedful::sm80 {
namespace {

// Up to here a sequence is a step, whose keys are always shared out.
constexpr int32_t kMostDecodedRows = 32;
constexpr int32_t kThinRows = kWarps * kSlabRows;  // of a prefill block with one slab

// The prefill role writes a part straight from its registers, padding included.
plan::DecodeKernel describe(const core::Problem& problem, const Config& config) {
  return {.rows = config.rows(),
          .most_heads = config.rows(),
          .tile_keys = config.tile_keys(),
          .tile_bytes = config.tile_bytes(),
          .unsplit_tiles = 4,
          .part_channels = config.role == Role::kPrefill ? config.dim : problem.shape.dim_v,
          .limits_parts = !lists_parts(config.role)};
}

int64_t all_rows(const core::Problem& problem) {
  return int64_t{problem.q.outers} * problem.q.tokens * problem.shape.heads;
}

// Whether this call, or one with fewer queries, may have the keys of its prompts cut.
bool may_cut_prompts(const core::Problem& problem) {
  constexpr int32_t kLeastKeys = 2048;
  return problem.scheduling.leaves_splits_open() && problem.batching.max_len_k >= kLeastKeys;
}

// That is where whole blocks would leave half of the GPU idle for long.
bool cuts_prompts(const core::Problem& problem, int32_t multiprocessors) {
  const core::Batching& batching = problem.batching;
  const bool is_long = !problem.rules.is_local() && batching.max_len_k >= int64_t{4} * batching.max_len_q;
  const bool would_idle = all_rows(problem) <= int64_t{multiprocessors} * kThinRows;
  return may_cut_prompts(problem) && is_long && would_idle;
}

// Two slabs share each load from shared memory. But too few such blocks would leave multiprocessors idle, and their
// parts take longer to merge.
int32_t most_prompt_slabs(const core::Problem& problem, int32_t multiprocessors) {
  constexpr int32_t kLeastCutKeys = 4096;
  if (problem.scheduling.batch_invariant) return 2;
  if (int64_t{problem.shape.group()} * problem.batching.max_len_q <= kThinRows) return 1;
  if (cuts_prompts(problem, multiprocessors) && problem.batching.max_len_k >= kLeastCutKeys) return 2;
  return all_rows(problem) < int64_t{multiprocessors} * kMostBlocks * 2 * kThinRows ? 1 : 2;
}

// Of a multiprocessor. One block with two stages fills the bandwidth; a second pays only where it hides the ends of
// items, and would otherwise just double the parts.
int32_t decode_blocks(const core::Problem& problem, const Fit& fit, int32_t multiprocessors) {
  const bool few_items =
      !problem.q_latent && int64_t{problem.batching.batch} * problem.shape.heads <=
                               int64_t{multiprocessors} * core::min(problem.shape.group(), kSlabRows);
  return problem.scheduling.sm_margin != 0 || (few_items && fit.stages > 1) ? 1 : fit.blocks;
}

Choice keep_keys_whole(const core::Problem& problem, const Fit& fit, plan::DecodedLengths lengths,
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

Choice cut_keys(const core::Problem& problem, const Fit& fit, plan::DecodedLengths lengths, int32_t multiprocessors) {
  const int32_t workers = multiprocessors * decode_blocks(problem, fit, multiprocessors);
  const plan::DecodeLayout layout =
      plan::lay_out_decode(problem, describe(problem, fit.instance->config), lengths, workers);
  Choice choice{fit, layout, {layout.cut.columns_per_kv_head, 1}};
  const Instance* const plain = fit.plain_step;
  if (plain != nullptr && gpu::is_plain_step(problem, layout.cut, plain->config.step_types())) choice.instance = plain;
  return choice;
}

// Whether the kernel of a call's steps may depend on how many queries they have.
bool may_weigh_queries(const core::Problem& problem) {
  return problem.batching.uniform_q() && problem.scheduling.leaves_splits_open();
}

// What a key costs a step, in reads of it from L2. In that time the prefill role takes 32 rows. A second block of
// queries reads it from DRAM again.
int32_t key_cost(const core::Problem& problem, const Choice& choice) {
  constexpr int64_t kCachedKeys = 1 << 16;
  const plan::DecodeCut& cut = choice.layout.cut;
  const core::Batching& batching = problem.batching;
  const bool outgrows_l2 =
      int64_t{batching.batch} * problem.shape.kv_heads >= kCachedKeys / core::max(batching.max_len_k, 1);
  const bool reads_again = outgrows_l2 && may_weigh_queries(problem) &&
                           core::min(batching.max_len_q, cut.decoded.most) > cut.packing.queries;
  const int32_t each = choice.role() == Role::kPrefill ? choice.instance->config.rows() / kMostDecodedRows : 1;
  return cut.columns_per_kv_head * each * (reads_again ? 4 : 1);
}

// Cuts keys into parts. They get room even if this call has none, since a shorter one may, in another instance.
class Cutter {
 public:
  Cutter(const core::Problem& problem, const Selector& selector, int32_t multiprocessors)
      : problem_(problem), selector_(selector), multiprocessors_(multiprocessors) {}

  size_t parts_bytes() const { return parts_bytes_; }

  void make_room_for_prefill(int32_t most_queries) {
    for (const Instance& instance : selector_.narrowest(Role::kPrefill)) {
      if (const Fit fit = selector_.fit(instance); fit.blocks > 0) make_room(fit, most_queries);
    }
  }

  // The sequences with up to `most_queries`.
  Choice choose_steps(int32_t most_queries) {
    const int32_t group = problem_.shape.group();
    const int64_t rows = int64_t{group} * (problem_.scheduling.batch_invariant ? 1 : problem_.batching.max_len_q);
    const auto with_slabs = [&](int32_t slabs) {
      const std::optional<Fit> fit = selector_.find(problem_.q_latent ? Role::kLatent : Role::kDecode, slabs);
      if (!fit) gpu::refuse_in_sample_build();
      return make_room(*fit, most_queries);
    };
    const Choice few_rows = with_slabs(1);
    if (rows <= kSlabRows) return few_rows;
    const Choice usual = with_slabs(2);
    const bool may_be_costly =
        usual.layout.cut.columns_per_kv_head > kThinRows / kMostDecodedRows || may_weigh_queries(problem_);
    if (problem_.q_latent || !may_be_costly) return usual;
    make_room_for_prefill(most_queries);
    const std::optional<Fit> prefill = selector_.find(Role::kPrefill, group <= kThinRows ? 1 : 2);
    if (!prefill) return usual;
    const Choice wide = make_room(*prefill, most_queries);
    return key_cost(problem_, wide) < key_cost(problem_, usual) ? wide : usual;
  }

 private:
  Choice make_room(const Fit& fit, int32_t most_queries) {
    const Choice choice = cut_keys(problem_, fit, {0, most_queries}, multiprocessors_);
    const plan::PartSpace& parts = choice.layout.parts;
    parts_bytes_ = core::max(
        parts_bytes_, lists_parts(fit.role()) ? gpu::PartList::bytes_with(parts) : gpu::bytes_with_counters(parts));
    return choice;
  }

  const core::Problem& problem_;
  const Selector& selector_;
  int32_t multiprocessors_;
  size_t parts_bytes_ = 0;
};

}  // namespace

Route route(const core::Problem& problem, std::span<const Instance> instances, int32_t device) {
  const core::Batching& batching = problem.batching;
  const int32_t multiprocessors = gpu::check_support(problem, device);
  const Selector selector(problem, instances, device);
  Cutter cutter(problem, selector, multiprocessors);
  const int32_t few_queries = core::max(kMostDecodedRows / problem.shape.group(), 1);
  std::optional<Fit> prefill;
  if (!problem.q_latent && !gpu::must_split(problem.scheduling) && batching.max_len_q > few_queries) {
    prefill = selector.find(Role::kPrefill, most_prompt_slabs(problem, multiprocessors));
    if (may_cut_prompts(problem)) cutter.make_room_for_prefill(core::kMaxTokens);
  }

  Route result;
  const Choice steps = cutter.choose_steps(prefill ? few_queries : core::kMaxTokens);
  if (!prefill || !batching.uniform_q()) result.steps = steps;
  if (prefill) {
    const plan::DecodedLengths lengths{result.steps ? few_queries + 1 : 0, core::kMaxTokens};
    const auto share_out = cuts_prompts(problem, multiprocessors) ? cut_keys : keep_keys_whole;
    result.prompts = share_out(problem, *prefill, lengths, multiprocessors);
  }
  result.parts_offset = gpu::key_copy_bytes(problem);
  result.workspace_bytes = gpu::kLineAlignment + result.parts_offset + cutter.parts_bytes();
  return result;
}

}  // namespace heedful::sm80

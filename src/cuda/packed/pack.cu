// The two kernels that make packed tensors: one for pack_q and pack_kv, and one for the tensors of an attention call.
// blockIdx.y picks the tensor, and each CTA packs one block of one head.
#include "cuda/common/record_fault.cuh"
#include "cuda/packed/launch.hpp"
#include "cuda/packed/pack_block.cuh"
#include "cuda/runtime.hpp"

namespace heedful::packed {
namespace {

using Kind = TokenSource::Kind;

constexpr int kPackingCtas = 3;  // per SM

// Heads vary fastest, since the heads of a token are usually neighbours in memory.
struct BlockPlace {
  int32_t outer;
  int32_t head;
  int32_t block;

  static HEEDFUL_DEVICE BlockPlace of(uint32_t index, uint32_t heads, uint32_t blocks) {
    return {static_cast<int32_t>(index / heads / blocks), static_cast<int32_t>(index % heads),
            static_cast<int32_t>(index / heads % blocks)};
  }
};

struct TensorJob {
  core::PackProblem problem;
  bool vectorized;
  uint32_t blocks;
};

struct TensorParameters {
  TensorJob jobs[2];
  core::Fault* errors;
};

__global__ void __launch_bounds__(kPackThreads, kPackingCtas)
    pack_tensors_kernel(const __grid_constant__ TensorParameters parameters) {
  const TensorJob& job = parameters.jobs[blockIdx.y];
  const core::PackProblem& problem = job.problem;
  if (blockIdx.x >= job.blocks) return;
  arch::pdl_wait();
  BlockPlace place = BlockPlace::of(blockIdx.x, problem.packed.heads, problem.end_block() - problem.first_block());
  place.block += problem.first_block();
  const int32_t first_token = (place.block * core::kBlockTokens) - problem.offset;  // of the source
  const BlockToPack block{
      problem.operand,     problem.source, place.head,
      problem.dim,         problem.rotary, static_cast<bool>(problem.rotary),
      job.vectorized,      problem.packed, problem.packed.index(place.outer, place.head, place.block),
      max(-first_token, 0)};
  BlockPacker::run(block, [&](int32_t row) -> TokenSource {
    const int32_t token = first_token + row;
    core::Fault fault = problem.check_length(place.outer);
    if (token < 0 || token >= (fault ? problem.source.tokens : problem.length(place.outer))) return {};
    const int32_t position = problem.position(place.outer, token);
    if (!fault && problem.rotary) fault = core::check_position(problem.rotary, place.outer, position);
    gpu::record_fault(parameters.errors, fault);
    return {fault ? Kind::kNaN : Kind::kRow, {place.outer, token}, position};
  });
}

struct CallJob {
  core::Operand operand;
  core::HeadTensor source;
  int32_t dim;
  bool rotates;
  bool vectorized;
  BlockMap map;
  core::PackedTensor packed;
  uint32_t blocks;
};

struct CallParameters {
  CallJob jobs[3];
  core::Problem problem;
};

HEEDFUL_DEVICE TokenSource locate_query(const core::Problem& problem, const core::Sequence& sequence, int32_t query) {
  if (query >= sequence.len_q) return {};
  return {Kind::kRow,
          {sequence.rows.outer, sequence.rows.start + query},
          problem.rotary ? core::query_rotary_position(problem.rotary, sequence, query) : 0};
}

HEEDFUL_DEVICE TokenSource locate_key(const core::Problem& problem, const core::Sequence& sequence, int32_t key,
                                      bool rotates) {
  if (!core::sequence_keys(problem.rules, sequence.len_q, sequence.len_k).contains(key)) return {};
  const int32_t slot = sequence.leftpad + key;
  const core::CachePlace place = core::locate_slot(problem.batching, sequence.slots, slot);
  if (core::check_page(problem.batching, 0, place.outer)) return {};
  return {Kind::kRow, place, rotates ? core::slot_rotary_position(problem.rotary, sequence.slots, slot) : 0};
}

// The attention kernel that follows reports any bad index data.
__global__ void __launch_bounds__(kPackThreads, kPackingCtas)
    pack_call_kernel(const __grid_constant__ CallParameters parameters) {
  const CallJob& job = parameters.jobs[blockIdx.y];
  const core::Problem& problem = parameters.problem;
  const core::Batching& batching = problem.batching;
  if (blockIdx.x >= job.blocks) return;
  arch::pdl_wait();
  if (gpu::has_bad_offsets(batching, nullptr)) return;
  const BlockPlace place = BlockPlace::of(blockIdx.x, job.packed.heads, job.packed.blocks);
  const int32_t index = job.map.sequence_of(batching.batch, place.outer, place.block);
  if (index == batching.batch) return;
  const core::Sequence sequence = core::resolve_sequence(batching, index);
  const bool is_queries = job.operand == core::Operand::kQueries;
  const int32_t own_block = place.block - job.map.first_block(index);
  if (own_block >= core::ceil_div(is_queries ? sequence.len_q : sequence.len_k, core::kBlockTokens)) return;
  const BlockToPack block{job.operand,
                          job.source,
                          place.head,
                          job.dim,
                          problem.rotary,
                          job.rotates,
                          job.vectorized,
                          job.packed,
                          job.packed.index(place.outer, place.head, place.block),
                          0};
  BlockPacker::run(block, [&](int32_t row) {
    const int32_t token = (own_block * core::kBlockTokens) + row;
    return is_queries ? locate_query(problem, sequence, token) : locate_key(problem, sequence, token, job.rotates);
  });
}

const gpu::Kernel kPackTensors{reinterpret_cast<const void*>(pack_tensors_kernel), kPackThreads, 0};
const gpu::Kernel kPackCall{reinterpret_cast<const void*>(pack_call_kernel), kPackThreads, 0};

}  // namespace

void pack(std::span<const core::PackProblem> problems, const core::Execution& execution) {
  TensorParameters parameters{.errors = execution.errors};
  gpu::Grid grid{.ctas = 0, .rows = 0};
  for (const core::PackProblem& problem : problems) {
    const auto blocks = static_cast<uint32_t>(int64_t{problem.end_block() - problem.first_block()} *
                                              problem.source.outers * problem.packed.heads);
    parameters.jobs[grid.rows++] = {
        problem, gpu::can_vectorize(problem.source, problem.dim) && gpu::can_vectorize_rotary(problem.rotary), blocks};
    grid.ctas = core::max(grid.ctas, blocks);
  }
  if (grid.ctas != 0) gpu::launch(kPackTensors, grid, execution, parameters);
}

void pack_call(const core::Problem& problem, const core::PackedOperands& operands, const core::Execution& execution) {
  const core::Batching& batching = problem.batching;
  gpu::Grid grid{.ctas = 0, .rows = 3};
  const auto job = [&](core::Operand operand, const core::HeadTensor& source, int32_t dim, bool rotates,
                       const core::PackedTensor& packed) {
    const BlockMap map{operand == core::Operand::kQueries ? batching.cu_seqlens_q : batching.cu_seqlens_k};
    const bool vectorized = gpu::can_vectorize(source, dim) && (!rotates || gpu::can_vectorize_rotary(problem.rotary));
    const auto blocks = static_cast<uint32_t>(packed.index(map.offsets ? 1 : batching.batch, 0, 0));
    grid.ctas = core::max(grid.ctas, blocks);
    return CallJob{operand, source, dim, rotates, vectorized, map, packed, blocks};
  };
  const CallParameters parameters{
      {job(core::Operand::kQueries, problem.q, problem.shape.dim, static_cast<bool>(problem.rotary), operands.q),
       job(core::Operand::kKeys, problem.k, problem.shape.dim, problem.rotary.keys == core::RotatedKeys::kAll,
           operands.k),
       job(core::Operand::kValues, problem.v, problem.shape.dim_v, false, operands.v)},
      problem};
  gpu::launch(kPackCall, grid, execution, parameters);
}

}  // namespace heedful::packed

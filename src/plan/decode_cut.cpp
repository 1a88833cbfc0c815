#include "plan/decode_cut.hpp"

#include <bit>

#include "core/error.hpp"

namespace heedful::plan {
namespace {

// These bound the workspace where the host does not know the number of parts.
constexpr int32_t kMostPartsPerSequence = 32;
constexpr int32_t kMostPartsByLength = 64;

// A worker could read this much in the time that it takes to start and end an item, apart from its rows.
constexpr int32_t kStartingBytes = 40 * 1024;

core::RowPacking pack_heads(int32_t group, const DecodeKernel& kernel) {
  int32_t heads = core::min(group, kernel.most_heads);
  while (group % heads != 0) --heads;
  return core::RowPacking::of(heads << kernel.log_kv_heads, kernel.rows);
}

void choose_splitting(const core::Problem& problem, const DecodeKernel& kernel, DecodeCut& cut) {
  const core::Scheduling& scheduling = problem.scheduling;
  const int32_t most_keys = problem.batching.max_len_k;
  const int32_t most_tiles = core::ceil_div(most_keys, kernel.tile_keys);
  const auto fix = [&](Splitting splitting, int32_t parts) {
    cut.splitting = splitting;
    cut.most_parts = core::max(core::min(parts, most_tiles), 1);
  };
  if (scheduling.splits_per_sequence) {
    fix(Splitting::kPerSequence, kMostPartsPerSequence);
  } else if (scheduling.splits != 0) {
    fix(Splitting::kFixed, scheduling.splits);
  } else if (scheduling.batch_invariant) {
    fix(Splitting::kByLength, core::min(core::ceil_div(most_keys, kPartKeys), kMostPartsByLength));
  } else if (most_tiles <= kernel.unsplit_tiles >> kernel.log_kv_heads) {
    fix(Splitting::kFixed, 1);
  }
}

// Of one column.
int64_t most_blocks(const core::Batching& batching, const DecodeCut& cut) {
  const int32_t queries = cut.packing.queries;
  const int64_t each = core::max(core::ceil_div(core::min(batching.max_len_q, cut.decoded.most), queries), 1);
  int64_t blocks = each * batching.batch;
  if (batching.cu_seqlens_q) blocks = core::min(blocks, int64_t{batching.q_tokens / queries} + batching.batch) + 1;
  return blocks;
}

// Kernels count a column's quanta in 32 bits, with room to round up.
int32_t fit_quanta(const core::Problem& problem, const DecodeCut& cut, int32_t tile_keys) {
  constexpr int64_t kMostQuanta = int64_t{1} << 30U;
  const int64_t blocks = most_blocks(problem.batching, cut) + 1;
  const int64_t each = kMostQuanta / blocks;
  if (each < core::max(cut.starting_quanta + cut.even_parts, cut.most_parts)) {
    core::fail(HEEDFUL_UNSUPPORTED, "q: got ", blocks, " blocks of queries, too many for one call; give fewer");
  }
  const int32_t most_tiles = core::ceil_div(problem.batching.max_len_k, tile_keys);
  int32_t shift = 0;
  while ((most_tiles >> shift) + cut.starting_quanta + cut.even_parts > each) ++shift;
  return shift;
}

// That spares every worker the sum over the batch.
void measure_on_host(const core::Problem& problem, DecodeCut& cut, int32_t tile_keys) {
  const core::Batching& batching = problem.batching;
  if (!batching.uniform() || batching.batch == 0 || batching.cache_rows || problem.scheduling.splits_per_sequence)
    return;
  const core::Sequence sequence = core::resolve_sequence(batching, 0);
  cut.known_quanta = measure_work(problem, cut, tile_keys, 0, sequence, sequence.len_q).total();
  cut.known_length = stretch_length(cut, cut.known_quanta * batching.batch, cut.known_quanta, true);
}

PartSpace reserve_parts(const core::Problem& problem, const DecodeCut& cut, size_t slot_bytes) {
  if (cut.splitting == Splitting::kBalanced && cut.stretches > 1) {
    return {cut.columns * cut.stretches, 2 * cut.columns * cut.stretches, slot_bytes};
  }
  if (cut.most_parts == 1) return {};
  const int64_t blocks = most_blocks(problem.batching, cut) * cut.columns;
  if (blocks > core::kMaxTokens / cut.most_parts) {
    core::fail(HEEDFUL_UNSUPPORTED, problem.scheduling.batch_invariant ? "batch_invariant" : "splits", ": ",
               cut.most_parts, " parts for each of ", blocks, " blocks of queries are too many; give fewer splits");
  }
  const int32_t slots = static_cast<int32_t>(blocks) * cut.most_parts;
  return {slots, slots, slot_bytes};
}

// Of those that a balanced cut could have.
int32_t useful_stretches(const core::Batching& batching, const DecodeCut& cut, int32_t tile_keys) {
  const int64_t blocks = core::clamp<int64_t>(most_blocks(batching, cut), 1, cut.stretches);
  int64_t stretches = cut.stretches;
  // A worker with nothing to do would still keep the next kernel from starting early.
  if (cut.limits_parts) {
    const int32_t quanta = core::ceil_div(batching.max_len_k, tile_keys) + cut.starting_quanta;
    stretches = core::min(stretches, blocks * core::ceil_div(quanta, core::max(least_stretch_length(cut, quanta), 1)));
  }
  // Where all blocks of a sequence are cut alike, they read each tile at about the same time, and so once from DRAM.
  if (batching.uniform_q() && blocks > batching.batch && 2 * blocks <= stretches) stretches -= stretches % blocks;
  return static_cast<int32_t>(stretches);
}

DecodeCut cut_into_columns(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                           int32_t workers) {
  DecodeCut cut;
  cut.packing = pack_heads(problem.shape.group(), kernel);
  cut.columns = problem.shape.heads / cut.packing.heads;
  cut.columns_per_kv_head = core::ceil_div(cut.columns, problem.shape.kv_heads);
  cut.log_kv_heads = kernel.log_kv_heads;
  cut.decoded = decoded;
  // Fewer than all multiprocessors fill the memory's bandwidth, so a few may idle.
  cut.column_workers = core::ceil_div(cut.columns, core::ceil_div(cut.columns, workers));
  cut.stretches = workers / cut.column_workers;
  return cut;
}

}  // namespace

DecodeCut cut_into_blocks(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                          int32_t most_workers) {
  constexpr int64_t kMostGridRows = 65535;
  constexpr int64_t kMostLengthReads = 1 << 22;  // each worker reads the whole batch's lengths
  DecodeCut cut = cut_into_columns(problem, kernel, decoded, most_workers);
  const int64_t affordable = core::max<int64_t>(kMostLengthReads / core::max(problem.batching.batch, 1), 256);
  const int64_t stretches = core::min(most_blocks(problem.batching, cut), core::min(affordable, kMostGridRows));
  cut.stretches = static_cast<int32_t>(core::clamp<int64_t>(stretches, 1, cut.stretches));
  cut.splitting = Splitting::kFixed;
  cut.quantum_shift = fit_quanta(problem, cut, kernel.tile_keys);
  measure_on_host(problem, cut, kernel.tile_keys);
  return cut;
}

DecodeLayout lay_out_decode(const core::Problem& problem, const DecodeKernel& kernel, DecodedLengths decoded,
                            int32_t workers) {
  DecodeCut cut = cut_into_columns(problem, kernel, decoded, workers);
  const int32_t most_queries = core::min(problem.batching.max_len_q, core::min(decoded.most, cut.packing.queries));
  cut.slot_rows = core::max(most_queries, 1) * cut.packing.heads;
  cut.row_floats = part_row_floats(kernel.part_channels / (kernel.narrow_parts ? 2 : 1));
  const size_t slot_bytes = sizeof(float) * cut.slot_rows * cut.row_floats;
  const int32_t tile_bytes = kernel.tile_bytes << kernel.log_kv_heads;
  cut.part_tiles =
      kernel.part_tiles != 0.0F ? kernel.part_tiles : static_cast<float>(slot_bytes) / static_cast<float>(tile_bytes);
  cut.starting_quanta = core::ceil_div(kStartingBytes + static_cast<int32_t>(slot_bytes / 2), tile_bytes);
  cut.limits_parts = kernel.limits_parts;
  choose_splitting(problem, kernel, cut);
  const PartSpace parts = reserve_parts(problem, cut, slot_bytes);  // for all stretches, which another call may use
  if (cut.splitting == Splitting::kBalanced) cut.stretches = useful_stretches(problem.batching, cut, kernel.tile_keys);
  const int32_t batch = problem.batching.batch;
  if (batch > 1) cut.even_parts = static_cast<int32_t>(std::bit_floor<uint32_t>(core::max(cut.stretches / batch, 1)));
  cut.quantum_shift = fit_quanta(problem, cut, kernel.tile_keys);
  measure_on_host(problem, cut, kernel.tile_keys);
  return {cut, parts};
}

}  // namespace heedful::plan

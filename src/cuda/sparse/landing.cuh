// The buffers in which a Hopper MLA kernel's records land. Gather warps fill them, and other warps convert them.
//
// A record comes by one bulk copy, since cp.async is slow on rows that straddle lines, and delays every other use of
// shared memory.
#pragma once

#include "cuda/arch/tma.cuh"
#include "cuda/sparse/found_keys.cuh"
#include "cuda/sparse/landed_record.cuh"

namespace heedful::sparse {

// A converting warp has one round of each tile.
inline constexpr int kRoundRecords = 8;

template <int kTileKeys, int kStages, int kGatherers>
class Landing {
 public:
  using State = PipelineState<kStages>;
  static constexpr int kRounds = kTileKeys / kRoundRecords;

  HEEDFUL_DEVICE void init(core::DType type) {
    for (auto& stage : barriers_) {
      for (StageBarriers& round : stage)
        round.init(core::RecordFormat::of(type).has_scales_apart() ? 1 + kRoundRecords : 1, 1);
    }
  }

  // A gather warp calls this for each tile. Its lanes hold the places of its `rows`. If those are all nowhere, `cache`
  // may be absent, and so cannot tell the `type`.
  HEEDFUL_DEVICE void load(State state, int gatherer, core::TileRange rows, core::DType type,
                           const core::HeadTensor& cache, core::CachePlace place, arch::Reuse reuse) {
    const auto format = core::RecordFormat::of(type);
    const auto source = RecordSource::at(cache, place);
    const uint32_t existing = __ballot_sync(arch::kAllLanes, place.outer != kNowhere);
    sources_[gatherer][arch::lane()] = source.fp8;
    __syncwarp();
#pragma unroll 1
    for (int first_lane = 0; first_lane < rows.count; first_lane += kRoundRecords) {
      const int first_row = rows.first + first_lane;
      const Round round{records_[state.index()] + first_row, barriers_[state.index()][first_row / kRoundRecords],
                        (existing >> first_lane) & kWholeRound, format.slot_bytes};
      round.load(sources_[gatherer] + first_lane, state.phase(), reuse);
      // Such scales are too few bytes for a bulk copy.
      if (const auto record = static_cast<uint32_t>(arch::lane() - first_lane);
          format.has_scales_apart() && record < kRoundRecords) {
        arch::cp_async_half_chunk(round.records[record].address() + format.slot_bytes, source.scales_address(),
                                  place.outer != kNowhere);
        round.barriers.full.arrive_after_cp_async();
      }
      __syncwarp();
    }
  }

  // A warp calls this for its round of each tile. `latents` and `ropes` are the first panels of a free stage.
  template <core::DType kType, int kAhead>
  HEEDFUL_DEVICE void convert(State state, int round, core::DType type, uint8_t* latents, uint8_t* ropes) {
    using Panel = arch::SwizzledTile<kTileKeys, arch::kPanelRowBytes>;
    // The two records that half a warp reads lie four apart, and so in different banks.
    const int own = arch::lane() / kRecordLanes;
    const int first_row = (round * kRoundRecords) + (own % 2 * 4) + (own / 2 * 2);
    const auto convert_as = [&]<core::DType kFormat>() {
#pragma unroll 1
      for (int pass = 0; pass < kRoundRecords / kWarpRecords; ++pass) {
        const uint32_t offset = Panel::offset(first_row + pass, record_lane());
        records_[state.index()][first_row + pass].template convert<kType, kFormat, kAhead>([&](int panel, uint4 chunk) {
          uint8_t* const first = panel == LandedRecord::kRopePanel ? ropes : latents + (panel * Panel::kPanelBytes);
          *reinterpret_cast<uint4*>(first + offset) = chunk;
        });
      }
    };
    StageBarriers& barriers = barriers_[state.index()][round];
    barriers.full.wait(state.phase());
    if (arch::comes_first(type == core::DType::kDeepSeekV32)) {
      convert_as.template operator()<core::DType::kDeepSeekV32>();
    } else {
      convert_as.template operator()<core::DType::kDeepSeekV4>();
    }
    __syncwarp();
    if (arch::elect_one()) barriers.empty.arrive();
  }

 private:
  static constexpr uint32_t kWholeRound = (1U << kRoundRecords) - 1;

  struct Round {
    LandedRecord* records;
    StageBarriers& barriers;
    uint32_t existing;  // a bit for each record
    int32_t bytes;

    HEEDFUL_DEVICE void load(const std::byte* const* sources, uint32_t phase, arch::Reuse reuse) const {
      const auto copy = [&](int record, const std::byte* source) {
        arch::bulk_load(records[record].address(), source, bytes, barriers.full, reuse);
      };
      struct alignas(16) Sources {
        const std::byte* of[kRoundRecords];
      } const all = *reinterpret_cast<const Sources*>(sources);
      barriers.empty.wait(phase ^ 1U);
      // A branch for each record would take longer than its copy.
      if (arch::comes_first(existing == kWholeRound)) {
        if (!arch::elect_one()) return;
        barriers.full.arrive_expecting(kRoundRecords * bytes);
#pragma unroll
        for (int record = 0; record < kRoundRecords; ++record) copy(record, all.of[record]);
        return;
      }
#pragma unroll 1
      for (int record = arch::lane() / kRecordLanes; record < kRoundRecords; record += kWarpRecords) {
        if ((existing & (1U << record)) == 0) records[record].clear(bytes);
      }
      arch::fence_async_proxy();
      __syncwarp();
      if (!arch::elect_one()) return;
      barriers.full.arrive_expecting(__popc(existing) * bytes);
#pragma unroll 1
      for (uint32_t left = existing; left != 0; left &= left - 1) copy(__ffs(left) - 1, sources[__ffs(left) - 1]);
    }
  };

  LandedRecord records_[kStages][kTileKeys];
  alignas(16) const std::byte* sources_[kGatherers][arch::kWarpThreads];
  StageBarriers barriers_[kStages][kRounds];
};

}  // namespace heedful::sparse

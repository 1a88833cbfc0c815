// The split-KV combine of large partials, inside the launch that wrote them. The last few CTAs of a split group to
// finish are its *combiners*: they wait for the rest, and then each combines a slice of the output. The other CTAs
// exit, and so make room for the next kernel.
//
// The CTAs may not all be resident, say while another stream holds some SMs. So a combiner waits only so long, and if
// one has given up, the last CTA to arrive combines everything. Combiners that still wait then write the same bits.
#pragma once

#include "cuda/arch/barrier.cuh"
#include "cuda/common/partials.cuh"
#include "cuda/common/shared_counter.cuh"

namespace heedful::gpu {

// Each split joins and later arrives, and each combiner then leaves. The count's low half holds the arrivals, and its
// high half the departures.
//
// A whole warp calls every function but `join`. After a loop in one lane alone, each shuffle of the combine would take
// the slow path for divergent warps.
class SplitGroupCounter {
 public:
  HEEDFUL_DEVICE SplitGroupCounter(SharedCounter& counter, int32_t splits, int32_t combiners)
      : counter_(counter), splits_(splits), combiners_(combiners) {}

  HEEDFUL_DEVICE void join(uint64_t start_time) const {
    counter_.open_unless([&](uint64_t count) { return awaits_a_split(count); }, start_time);
  }

  // Returns this CTA's slice of the combine, with a negative index if it is not a combiner.
  HEEDFUL_DEVICE core::Slice arrive(core::Fault* errors) const {
    const uint64_t own = arch::lane() == 0 ? counter_.add(1) : 0;
    if (__any_sync(arch::kAllLanes, !awaits_a_split(own))) {
      if (arch::lane() == 0) counter_.close_with_fault(errors);
      __syncwarp();
      return {-1, combiners_};
    }
    const int32_t earlier = arch::uniform(arrivals(own));
    if (earlier == splits_ - 1 && arch::uniform(departures(own)) != 0) return {};
    return {earlier + combiners_ - splits_, combiners_};
  }

  HEEDFUL_DEVICE bool all_have_arrived() const {
    return __all_sync(arch::kAllLanes, arrivals(counter_.read()) == splits_);
  }

  HEEDFUL_DEVICE void leave() const {
    if (arch::lane() == 0) close_if_last(counter_.add_unordered(kDeparture));
    __syncwarp();
  }

  // Stops waiting and leaves. Returns whether some splits had still not arrived.
  HEEDFUL_DEVICE bool give_up() const {
    const uint64_t before = arch::lane() == 0 ? close_if_last(counter_.add(kDeparture)) : 0;
    return arch::uniform(arrivals(before)) != splits_;
  }

 private:
  static constexpr uint64_t kDeparture = uint64_t{1} << 32U;

  static HEEDFUL_DEVICE uint32_t arrivals(uint64_t count) { return static_cast<uint32_t>(count); }
  static HEEDFUL_DEVICE uint32_t departures(uint64_t count) { return static_cast<uint32_t>(count / kDeparture); }

  HEEDFUL_DEVICE bool awaits_a_split(uint64_t count) const {
    return arrivals(count) < splits_ && departures(count) <= arrivals(count) && departures(count) < combiners_;
  }

  HEEDFUL_DEVICE uint64_t close_if_last(uint64_t before) const {
    if (departures(before) == combiners_ - 1) counter_.close();
    return before;
  }

  SharedCounter& counter_;
  int32_t splits_;
  int32_t combiners_;
};

// A CTA's record of its partials, in shared memory. It has one head group and one stream-K range, so two at most.
template <int kChannels, bool kFp16>
class OwnPartials {
 public:
  // One thread calls `init` and `add`.
  HEEDFUL_DEVICE void init() {
    count_ = 0;
    for (arch::Barrier& decided : decided_) decided.init(1);
  }
  HEEDFUL_DEVICE void add(SharedCounter* counters, const DecodeCall& call, const ListedPartial& listed,
                          uint64_t start_time) {
    // With fewer spans (see Combiner) per combiner, too many CTAs wait. With more, the combine takes longer.
    constexpr int kCombinerSpans = 4;
    const int32_t spans = count_live_rows(listed.work, call.schedule.packing) *
                          max_row_spans<kChannels, kFp16>(listed.split_group.splits);
    combiners_[count_] = core::clamp(spans / kCombinerSpans, 1, listed.split_group.splits);
    partials_[count_] = listed;
    counter_of(counters, count_++).join(start_time);
  }

  // kWarps warps from `first_warp` on call this, once they have written the partials and synchronised.
  template <int kWarps>
  HEEDFUL_DEVICE void combine(SharedCounter* counters, const DecodeCall& call, int first_warp = 0) {
    const int count = arch::uniform(count_);
    const int warp = arch::warp() - first_warp;
    const int own = kWarps - 1 - warp;  // the last warps are the likeliest to have no span
    if (own < count) arrive_and_wait(counter_of(counters, own), own, call.errors);
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      decided_[index].wait(0);
      if (arch::uniform(slices_[index].index) < 0) continue;
      combine_slice<kFp16>(call, partials_[index], slice_of_warp(slices_[index], {warp, kWarps}));
    }
  }

 private:
  HEEDFUL_DEVICE SplitGroupCounter counter_of(SharedCounter* counters, int index) const {
    return {counters[partials_[index].split_group.counter], partials_[index].split_group.splits, combiners_[index]};
  }

  HEEDFUL_DEVICE void arrive_and_wait(const SplitGroupCounter& counter, int index, core::Fault* errors) {
    constexpr int kPolls = 128;  // about 60 us: longer than CTAs that started together finish apart
    core::Slice slice = counter.arrive(errors);
    const bool combines = slice.index >= 0;
    bool waits = combines && slice.index != slice.count - 1;  // the last to arrive need not wait
#pragma unroll 1
    for (int poll = 0; poll < kPolls && waits; ++poll) waits = !counter.all_have_arrived();
    if (waits && counter.give_up()) slice.index = -1;
    if (arch::lane() == 0) {
      slices_[index] = slice;
      decided_[index].arrive();
    }
    __syncwarp();
    if (combines && !waits) counter.leave();
  }

  int32_t count_;
  int32_t combiners_[2];
  core::Slice slices_[2];
  arch::Barrier decided_[2];
  ListedPartial partials_[2];
};

}  // namespace heedful::gpu

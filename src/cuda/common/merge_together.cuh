// Merges large parts in the launch that wrote them. The last few workers to arrive at a meeting are its mergers: they
// wait for the rest, and then each takes a share. The others end, and so make room for the next kernel.
//
// The workers may not all be running, say while another stream holds some multiprocessors. So a merger waits only so
// long, and if one has given up, the last to arrive merges everything. Those still waiting then write the same bits.
#pragma once

#include "cuda/common/parts.cuh"
#include "cuda/common/shared_counter.cuh"

namespace heedful::gpu {

// Each part joins and arrives, and a merger then leaves. The count's halves are the arrivals and the departures.
class MeetingCounter {
 public:
  HEEDFUL_DEVICE MeetingCounter(SharedCounter& counter, int32_t parts, int32_t mergers)
      : counter_(counter), parts_(parts), mergers_(mergers) {}

  HEEDFUL_DEVICE void join() const {
    counter_.zero_unless([&](uint64_t count) {
      return arrivals(count) <= parts_ && departures(count) <= arrivals(count) && departures(count) < mergers_;
    });
  }

  // Returns this worker's share of the merge, with a negative index if it is no merger.
  HEEDFUL_DEVICE core::Share arrive() const {
    const uint64_t before = counter_.add(1);
    if (arrivals(before) == parts_ - 1 && departures(before) != 0) return {};
    return {static_cast<int32_t>(arrivals(before) + mergers_ - parts_), static_cast<int32_t>(mergers_)};
  }

  HEEDFUL_DEVICE bool all_have_arrived() const { return arrivals(counter_.read()) == parts_; }

  // Returns whether all had arrived.
  HEEDFUL_DEVICE bool leave() const {
    const uint64_t before = counter_.add(uint64_t{1} << 32U);
    if (departures(before) == mergers_ - 1) counter_.zero();
    return arrivals(before) == parts_;
  }

 private:
  static HEEDFUL_DEVICE uint32_t arrivals(uint64_t count) { return static_cast<uint32_t>(count); }
  static HEEDFUL_DEVICE uint32_t departures(uint64_t count) { return static_cast<uint32_t>(count >> 32U); }

  SharedCounter& counter_;
  uint32_t parts_;
  uint32_t mergers_;
};

// A worker's parts, in shared memory. It has one column and a balanced stretch, so two at most.
class OwnParts {
 public:
  // These two are for one thread.
  HEEDFUL_DEVICE void init() { count_ = 0; }
  HEEDFUL_DEVICE void add(SharedCounter* counters, const DecodeCall& call, const ListedPart& part, int merger_spans) {
    const int32_t spans = count_live_rows(part.work, call.cut.packing) * most_row_spans(part.meeting.parts);
    mergers_[count_] = core::clamp(spans / merger_spans, 1, part.meeting.parts);
    parts_[count_] = part;
    counter_of(counters, count_++).join();
  }

  // For the whole block, once it has written them and met.
  template <int kWarps>
  HEEDFUL_DEVICE void merge(SharedCounter* counters, const DecodeCall& call) {
    const int count = arch::uniform(count_);
    if (count == 0) return;
    const int warp = arch::warp();
    const int own = kWarps - 1 - warp;  // the last warps are the likeliest to have no span
    const bool counts = own < count && arch::lane() == 0;
    core::Share duty;
    const bool has_to_leave = counts && wait_for_others(counter_of(counters, own), duty);
    __syncwarp();
    if (counts) duties_[own] = duty;
    __syncthreads();
    if (has_to_leave) counter_of(counters, own).leave();
    __syncwarp();
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      if (duties_[index].index < 0) continue;
      merge_share<true>(call, parts_[index], share_of_warp(duties_[index], {warp, kWarps}));
    }
  }

 private:
  HEEDFUL_DEVICE MeetingCounter counter_of(SharedCounter* counters, int index) const {
    return {counters[parts_[index].meeting.counter], parts_[index].meeting.parts, mergers_[index]};
  }

  // Returns whether it has still to leave.
  static HEEDFUL_DEVICE bool wait_for_others(const MeetingCounter& counter, core::Share& duty) {
    constexpr int kPolls = 128;  // about 60 us, which is more than workers that started together end apart
    duty = counter.arrive();
    if (duty.index < 0) return false;
    if (duty.index == duty.count - 1) return true;  // the last to arrive
#pragma unroll 1
    for (int poll = 0; poll < kPolls; ++poll) {
      if (counter.all_have_arrived()) return true;
    }
    if (!counter.leave()) duty.index = -1;
    return false;
  }

  int32_t count_;
  int32_t mergers_[2];
  core::Share duties_[2];
  ListedPart parts_[2];
};

}  // namespace heedful::gpu

// Merges large parts in the launch that wrote them: the workers of a meeting wait for each other, and then each takes a
// share. They may not all be running, say while another stream holds some multiprocessors. So a worker waits only so
// long, and if one has given up, the last to arrive merges everything. Those still waiting then write the same bits.
#pragma once

#include "cuda/common/parts.cuh"
#include "cuda/common/shared_counter.cuh"

namespace heedful::gpu {

// Each part joins, arrives and leaves, in that order. The count's halves are the arrivals and the departures.
class MeetingCounter {
 public:
  HEEDFUL_DEVICE MeetingCounter(SharedCounter* counters, const plan::Meeting& meeting)
      : counter_(counters[meeting.counter]), parts_(meeting.parts) {}

  HEEDFUL_DEVICE void join() const {
    counter_.zero_unless([&](uint64_t count) {
      return arrivals(count) <= parts_ && departures(count) <= arrivals(count) && departures(count) < parts_;
    });
  }

  // Returns whether this is the last part, and another has given up.
  HEEDFUL_DEVICE bool arrive() const {
    const uint64_t before = counter_.add(1);
    return arrivals(before) == parts_ - 1 && departures(before) != 0;
  }

  HEEDFUL_DEVICE bool all_have_arrived() const { return arrivals(counter_.read()) == parts_; }

  // Returns whether all had arrived.
  HEEDFUL_DEVICE bool leave() const {
    const uint64_t before = counter_.add(uint64_t{1} << 32U);
    if (departures(before) == parts_ - 1) counter_.zero();
    return arrivals(before) == parts_;
  }

 private:
  static HEEDFUL_DEVICE uint32_t arrivals(uint64_t count) { return static_cast<uint32_t>(count); }
  static HEEDFUL_DEVICE uint32_t departures(uint64_t count) { return static_cast<uint32_t>(count >> 32U); }

  SharedCounter& counter_;
  uint32_t parts_;
};

// A worker's parts, in shared memory. It has one column and a balanced stretch, so two at most.
class OwnParts {
 public:
  // These two are for one thread.
  HEEDFUL_DEVICE void init() { count_ = 0; }
  HEEDFUL_DEVICE void add(SharedCounter* counters, const plan::Meeting& meeting, const core::WorkItem& work) {
    parts_[count_++] = {meeting, work};
    MeetingCounter(counters, meeting).join();
  }

  // For the whole block, once it has written them and met.
  template <int kWarps>
  HEEDFUL_DEVICE void merge(SharedCounter* counters, const DecodeCall& call) {
    const int count = arch::uniform(count_);
    if (count == 0) return;
    const core::Share warps{arch::warp(), kWarps};
    const int own = kWarps - 1 - warps.index;  // the last warps are the likeliest to have no span
    const bool counts = own < count && arch::lane() == 0;
    const bool has_left = counts && wait_for_others(MeetingCounter(counters, parts_[own].meeting), duties_[own]);
    __syncwarp();
    __syncthreads();
    if (counts && !has_left) MeetingCounter(counters, parts_[own].meeting).leave();
    __syncwarp();
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const ListedPart& part = parts_[index];
      if (duties_[index] == Duty::kNone) continue;
      merge_share<true>(call, part, duties_[index] == Duty::kAll ? warps : share_of_part(part.meeting, warps));
    }
  }

 private:
  enum class Duty : uint8_t { kNone, kShare, kAll };

  // Returns whether it has left too.
  static HEEDFUL_DEVICE bool wait_for_others(const MeetingCounter& counter, Duty& duty) {
    constexpr int kPolls = 128;  // about 60 us, which is more than workers that started together end apart
    duty = counter.arrive() ? Duty::kAll : Duty::kShare;
#pragma unroll 1
    for (int poll = 0; poll < kPolls; ++poll) {
      if (counter.all_have_arrived()) return false;
    }
    if (!counter.leave()) duty = Duty::kNone;
    return true;
  }

  int32_t count_;
  Duty duties_[2];
  ListedPart parts_[2];
};

}  // namespace heedful::gpu

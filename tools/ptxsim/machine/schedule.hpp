// The seeded order in which warps run and their asynchronous work completes.
#pragma once

#include <cstdint>
#include <queue>
#include <vector>

namespace ptxsim {

struct Cluster;

class Actor {
 public:
  Actor() = default;
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  virtual ~Actor() = default;

  // Takes one turn, and adds itself to the schedule again if it wants another.
  virtual void act() = 0;
  virtual Cluster& cluster() const = 0;

 private:
  friend class Schedule;

  bool is_scheduled_ = false;
  uint32_t turns_at_this_pace_ = 0;
  uint64_t pace_ = 0;
};

// Each actor keeps a pace for a while, and paces differ by orders of magnitude. So some actor is always far behind,
// and the others run as far ahead of it as their waits let them: that is where a missing wait shows.
class Schedule {
 public:
  void seed(uint64_t seed) { state_ = seed; }

  // SplitMix64, so that a seed means the same with every standard library.
  uint32_t random_below(uint64_t bound) {
    uint64_t mixed = state_ += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ (mixed >> 30U)) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ (mixed >> 27U)) * 0x94D049BB133111EB;
    return static_cast<uint32_t>((mixed >> 32U) * bound >> 32U);
  }

  void add(Actor& actor, uint32_t min_pace_bits = 0) {
    constexpr uint32_t kPaceBits = 20;
    constexpr uint32_t kMaxTurnsAtOnePace = 32;
    if (actor.is_scheduled_) return;
    if (actor.turns_at_this_pace_-- == 0) {
      actor.turns_at_this_pace_ = random_below(kMaxTurnsAtOnePace);
      actor.pace_ = uint64_t{1} << (min_pace_bits + random_below(kPaceBits));
    }
    actor.is_scheduled_ = true;
    turns_.push({now_ + actor.pace_ + random_below(actor.pace_), ++tickets_, &actor});
  }

  // Null if no actor wants a turn.
  Actor* next() {
    if (turns_.empty()) return nullptr;
    const Turn turn = turns_.top();
    turns_.pop();
    now_ = turn.time;
    turn.actor->is_scheduled_ = false;
    return turn.actor;
  }

  void clear() { turns_ = {}; }

  // Counts turns since a barrier, a warp or any asynchronous work last finished.
  uint64_t idle_turns = 0;

 private:
  struct Turn {
    uint64_t time;
    uint64_t ticket;
    Actor* actor;

    bool operator<(const Turn& other) const { return time != other.time ? time > other.time : ticket > other.ticket; }
  };

  std::priority_queue<Turn> turns_;
  uint64_t now_ = 0;
  uint64_t tickets_ = 0;
  uint64_t state_ = 0;
};

}  // namespace ptxsim

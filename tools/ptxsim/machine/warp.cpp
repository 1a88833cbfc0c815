#include "ptxsim/machine/warp.hpp"

#include <algorithm>
#include <utility>

#include "ptxsim/machine/cta.hpp"

namespace ptxsim {

Warp::Warp(Cta& own_cta, uint32_t own_index, LaneMask lanes)
    : cta(own_cta),
      index(own_index),
      registers(cta.cluster.grid.kernel->slots, products),
      register_allowance(cta.cluster.grid.registers_per_thread()),
      local_memory(size_t{kLanes} * cta.cluster.grid.kernel->local_bytes, kPoison),
      kernel_(*cta.cluster.grid.kernel),
      paths_{{.lanes = lanes}},
      live_(lanes) {
  for (const Preset& preset : kernel_.presets)
    registers.write(preset.place, lanes_of([&](int lane) { return preset.value(*this, lane) + preset.offset; }), lanes);
  cluster().grid.schedule.add(*this);
}

Cluster& Warp::cluster() const { return cta.cluster; }

uint64_t Warp::read_uniform(Operand operand) const {
  const Lanes<uint64_t> values = read<uint64_t>(operand);
  if (!is_uniform(values, active_)) fail("divergence: the lanes disagree on an operand that must be the same in all");
  return values[first_lane(active_)];
}

void Warp::act() {
  constexpr uint32_t kTurnBits = 10;
  Schedule& schedule = cluster().grid.schedule;
  const uint64_t end_of_turn = executed_ + 1 + schedule.random_below(1U << schedule.random_below(kTurnBits));
  is_acting_ = true;
  while (true) {
    auto path = std::find_if(paths_.begin(), paths_.end(), [](const Path& each) { return !each.waits_for; });
    if (path == paths_.end()) break;
    if (executed_ >= end_of_turn) {
      schedule.add(*this);
      break;
    }
    running_ = std::move(*path);
    path = paths_.erase(path);
    try {
      run_path(path == paths_.end() ? UINT32_MAX : path->instruction, end_of_turn);
    } catch (const Fault& fault) {
      fail(fault.what(), "\n  in ", describe(running_.instruction));
    }
    add_path(std::move(running_));
  }
  is_acting_ = false;
}

void Warp::run_path(uint32_t reconvergence_point, uint64_t end_of_turn) {
  is_interrupted_ = false;
  do {
    const Instruction& current = kernel_.instructions[running_.instruction];
    active_ = running_.lanes;
    if (current.guard) active_ &= registers.read_predicate(*current.guard) ^ (current.guard_is_negated ? kAllLanes : 0);
    if (active_ != 0) current.action(*this);
    ++executed_;
    if (!running_.waits_for) ++running_.instruction;
  } while (!is_interrupted_ && running_.instruction != reconvergence_point && executed_ < end_of_turn);
}

void Warp::add_path(Path path) {
  if (path.lanes == 0) return;
  const auto place = std::find_if(paths_.begin(), paths_.end(),
                                  [&](const Path& other) { return other.instruction >= path.instruction; });
  if (place != paths_.end() && place->instruction == path.instruction) {
    *place = {path.instruction, place->lanes | path.lanes};
  } else {
    paths_.insert(place, std::move(path));
  }
}

void Warp::jump(uint32_t target) {
  add_path({target, active_});
  running_.lanes &= ~active_;
  is_interrupted_ = true;
}

void Warp::exit() {
  live_ &= ~active_;
  running_.lanes &= ~active_;
  is_interrupted_ = true;
  wake();
  if (live_ == 0) cta.note_exit();
}

void Warp::wait(std::function<std::string()> for_what) {
  running_.waits_for = std::move(for_what);
  is_interrupted_ = true;
}

void Warp::wake() {
  Schedule& schedule = cluster().grid.schedule;
  schedule.idle_turns = 0;
  for (Path& path : paths_) {
    if (std::exchange(path.waits_for, nullptr) && !is_acting_) schedule.add(*this);
  }
}

bool Warp::converge(LaneMask lanes) {
  const LaneMask missing = lanes & live_ & ~running_.lanes;
  if (missing != 0) wait([missing] { return concat("lanes ", Hex{missing}, " to come here"); });
  return missing == 0;
}

bool Warp::converge_aligned() {
  if (!converge(kAllLanes)) return false;
  if (active_ != live_) fail("divergence: only lanes ", Hex{active_}, " execute an instruction of the whole warp");
  return true;
}

bool Warp::is_spinning() {
  constexpr uint64_t kLongestSpin = 8;
  const bool is_same_poll = std::exchange(failed_poll_, running_.instruction) == running_.instruction;
  return executed_ - std::exchange(executed_at_failed_poll_, executed_) <= kLongestSpin && is_same_poll;
}

std::string Warp::describe(uint32_t instruction) const {
  return concat(cta.name(), " warp ", index, ": ", kernel_.describe(instruction));
}

std::string Warp::describe_paths() const {
  std::string text;
  for (const Path& path : paths_) {
    text += concat("\n  ", describe(path.instruction));
    if (paths_.size() > 1) text += concat(", lanes ", Hex{path.lanes});
    if (path.waits_for) text += concat("\n      waits for ", path.waits_for());
  }
  return text;
}

}  // namespace ptxsim

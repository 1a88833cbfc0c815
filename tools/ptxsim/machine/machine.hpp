// The simulated GPUs, with one stream of launches between them.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "ptxsim/machine/cta.hpp"

namespace ptxsim {

struct Device {
  int capability;
  int sms;
  size_t shared_bytes;  // of an SM
};

class Machine {
 public:
  static Machine& instance();

  void enqueue(std::shared_ptr<const Kernel> kernel, Launch launch) {
    grids_.push_back({std::move(kernel), std::move(launch), schedule, global, ++launches_});
  }
  // Runs every grid. A fault ends them all.
  void run();

  std::vector<Device> devices;
  Schedule schedule;
  GlobalMemory global;

 private:
  void run_to_end();
  void start_what_may();
  std::string describe_warps() const;

  std::list<Grid> grids_;
  uint32_t launches_ = 0;
};

}  // namespace ptxsim

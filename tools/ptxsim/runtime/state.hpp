// What the stand-ins for the CUDA runtime and driver share.
#pragma once

#include <driver_types.h>

#include <string>

#include "ptxsim/machine/machine.hpp"

namespace ptxsim {

struct RuntimeState {
  static RuntimeState& instance() {
    static RuntimeState state;
    return state;
  }

  const Device& device() const {
    const std::vector<Device>& devices = Machine::instance().devices;
    if (static_cast<size_t>(current_device) >= devices.size()) fail("no GPU ", current_device, " has been added");
    return devices[current_device];
  }

  int current_device = 0;
  cudaError_t last_error = cudaSuccess;
  std::string report;  // of the last fault, which cudaGetErrorString gives
};

template <class Body>
cudaError_t guarded(Body body) {
  try {
    body();
    return cudaSuccess;
  } catch (const Fault& fault) {
    RuntimeState::instance().report = fault.what();
    return RuntimeState::instance().last_error = cudaErrorLaunchFailure;
  }
}

}  // namespace ptxsim

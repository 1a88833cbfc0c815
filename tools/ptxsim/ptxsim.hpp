// What a test sees of the simulator, besides the CUDA runtime that it stands in for. See docs/simulator.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

extern "C" {
#pragma GCC visibility push(default)

// Returns the new GPU's index. `capability` is 90 for 9.0, and `shared_bytes` is that of an SM.
int ptxsim_add_device(int capability, int sms, size_t shared_bytes);
// Decides the order of warps and of asynchronous work from now on.
void ptxsim_seed(uint64_t seed);
// Global memory is the host's, as far as it is mapped.
void ptxsim_map(const void* start, size_t bytes);
void ptxsim_unmap(const void* start, size_t bytes);
// Runs all that has been launched. Returns null, or the report of a fault, which ends those launches and no others.
const char* ptxsim_synchronize();
// From now on, a launch runs what `edit` makes of its kernel's PTX. Null ends that. For planting faults.
void ptxsim_edit(const char* (*edit)(const char* ptx));
// A line for each kernel that is linked in, and each of its targets: the launches so far, the target, and its name.
const char* ptxsim_census();

#pragma GCC visibility pop
}

namespace ptxsim {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void synchronize() {
  if (const char* report = ptxsim_synchronize()) throw Fault(report);
}

class Mapping {
 public:
  template <class Element>
  explicit Mapping(const std::vector<Element>& array) : start_(array.data()), bytes_(array.size() * sizeof(Element)) {
    ptxsim_map(start_, bytes_);
  }
  ~Mapping() { ptxsim_unmap(start_, bytes_); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

 private:
  const void* start_;
  size_t bytes_;
};

}  // namespace ptxsim

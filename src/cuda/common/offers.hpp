// The kernels that a GPU family offers for one call. plan/route.hpp chooses among them.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "cuda/common/call.hpp"
#include "cuda/devices.hpp"
#include "cuda/instances.hpp"
#include "cuda/sparse/unions.hpp"
#include "plan/route.hpp"

namespace heedful::gpu {

struct Launch;

struct Offer {
  void (*launch)(const Launch&);
  const void* instance;  // an Instance of the kernel's own Config
  std::string_view name;
  bool gathers = false;         // It loads K and V row by row, where it could have used TMA.
  bool takes_unshared = false;  // It can take another kernel's items whose queries share no union.
  int32_t stages = 0;           // where the launch sets them
  int32_t stack_rows = 0;       // likewise
  int32_t warpgroups = 0;       // likewise
};

struct Launch {
  const Offer& offer;
  const plan::ListRoute& list;
  const Call& call;
  const core::Problem& given;  // With key lists, that of `call` is only a stand-in (plan/listed_keys.hpp).
  const sparse::Unions& unions;
  Grid grid;
  std::byte* scratch;  // in the workspace: GpuBackend::scratch_bytes, and never less than a line
  const core::Execution& execution;
  sparse::Takes takes = sparse::Takes::kAll;

  template <class Config>
  const Instance<Config>& instance() const {
    return *static_cast<const Instance<Config>*>(offer.instance);
  }
};

class Offers {
 public:
  void add(const plan::KernelShape& shape, const Offer& offer) {
    shapes_.at(count_) = shape;
    offers_.at(count_++) = offer;
  }

  std::span<const plan::KernelShape> shapes() const { return {shapes_.data(), count_}; }
  const Offer& operator[](const plan::ListRoute& list) const { return offers_.at(list.kernel); }

  // A kernel whose items hold several queries' lists gives a whole item's time to each query that shares no union. Only
  // the device knows which those are, so a long call also launches a kernel with fewer rows, which this returns.
  const Offer* for_unshared(const plan::ListRoute& list) const {
    constexpr float kLeastTime = 200;  // A launch that finds nothing to do costs up to 10.
    if (!list || list.splits > 1 || list.tiling.item_queries() == 1 || list.time < kLeastTime) return nullptr;
    for (size_t index = 0; index < count_; ++index) {
      if (offers_.at(index).takes_unshared && shapes_.at(index).heads == list.tiling.packing.heads)
        return &offers_.at(index);
    }
    return nullptr;
  }

  // Whether neighbouring groups of this kernel form clusters. They must then all run at once.
  bool pairs_groups(const plan::ListRoute& list) const {
    const int32_t groups = list.tiling.groups.value();
    return shapes_.at(list.kernel).pairs_groups && groups % 2 == 0 && list.group_clusters == groups;
  }

 private:
  static constexpr size_t kCapacity = 24;

  std::array<plan::KernelShape, kCapacity> shapes_{};
  std::array<Offer, kCapacity> offers_{};
  size_t count_ = 0;
};

// A GPU, as one call may use it.
struct Target {
  const Device& device;
  plan::Machine machine;
};

}  // namespace heedful::gpu

#include "cuda/sm90/backend.hpp"

#include "core/sparsity.hpp"
#include "cuda/common/gpu_backend.hpp"
#include "cuda/decode/launch.hpp"
#include "cuda/short_prefill/launch.hpp"
#include "cuda/sm90/mla/launch.hpp"
#include "cuda/sm90/prefill/launch.hpp"
#include "cuda/sm90/slim_mla/launch.hpp"
#include "cuda/sparse/launch.hpp"

namespace heedful::sm90 {
namespace {

constexpr int32_t kComputeCapability = 90;

class HopperBackend final : public gpu::GpuBackend {
 public:
  bool runs_on(int32_t device) const override {
    return gpu::devices().list[device].compute_capability == kComputeCapability;
  }

 private:
  std::string capabilities() const override { return "9.0"; }

  void offer_kernels(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers) const override {
    const bool has_listed_mla = problem.q_latent && core::has_lists(problem) && !core::is_fp8(problem.v.dtype);
    if (sparse::is_needed(problem) && !has_listed_mla) {
      sparse::offer<kComputeCapability>(problem, target, target.device.shared_bytes, offers);
      if (!problem.q_latent) prefill::offer(problem, target, offers);
      return;
    }
    if (problem.q_latent) {
      mla::offer(problem, target, offers);
      return slim_mla::offer(problem, target, offers);
    }
    decode::offer<kComputeCapability>(problem, target, target.device.shared_bytes, offers);
    prefill::offer(problem, target, offers);
    short_prefill::offer<kComputeCapability>(problem, target, target.device.shared_bytes, offers);
  }

  size_t scratch_bytes(const core::Problem& problem) const override { return prefill::scratch_bytes(problem); }
};

}  // namespace

const core::Backend& backend() {
  static const HopperBackend instance;
  return instance;
}

}  // namespace heedful::sm90

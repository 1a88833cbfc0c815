#include "cuda/sm80/backend.hpp"

#include "core/error.hpp"
#include "core/sparsity.hpp"
#include "cuda/common/gpu_backend.hpp"
#include "cuda/common/support.hpp"
#include "cuda/decode/launch.hpp"
#include "cuda/short_prefill/launch.hpp"
#include "cuda/sm80/launch.hpp"
#include "cuda/sparse/launch.hpp"

namespace heedful::sm80 {
namespace {

constexpr int32_t kOnlyCapability = HEEDFUL_SM80_CODE;  // 0 unless the build names one

class MmaBackend : public gpu::GpuBackend {
 public:
  bool runs_on(int32_t device) const final {
    const int32_t capability = gpu::devices().list[device].compute_capability;
    return kOnlyCapability != 0 ? capability == kOnlyCapability : serves(capability);
  }

 private:
  bool has_pdl() const final { return false; }
  bool sums_in_fp16(const core::Problem& problem) const final {
    return problem.scoring.sums_in_fp16 && problem.sparsity == nullptr;
  }

  std::string capabilities() const final {
    return kOnlyCapability != 0 ? core::concat(kOnlyCapability / 10, ".", kOnlyCapability % 10) : usual_capabilities();
  }

  virtual bool serves(int32_t capability) const = 0;
  virtual const char* usual_capabilities() const = 0;
};

#ifdef HEEDFUL_WITH_SM80
class AmpereBackend final : public MmaBackend {
  // Hopper is left out: it has kernels of its own, and its driver would have to compile these first.
  bool serves(int32_t capability) const override { return capability >= 80 && capability != 90; }
  const char* usual_capabilities() const override { return "8.x, or 10.0 and up"; }

  void offer_kernels(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers) const override {
    const size_t budget = gpu::shared_budget(target.device);
    if (sparse::is_needed(problem)) {
      sparse::offer<80>(problem, target, budget, offers);
    } else {
      decode::offer<80>(problem, target, budget, offers);
    }
    if (problem.q_latent || core::has_lists(problem)) return;
    const bool is_bfloat16 = problem.q.dtype == core::DType::kBFloat16;
    offer_prefill(problem, target, is_bfloat16 ? bfloat16_instances() : float16_instances(), budget, offers);
    short_prefill::offer<80>(problem, target, budget, offers);
  }
};
#endif

#ifdef HEEDFUL_WITH_SM75
class TuringBackend final : public MmaBackend {
  bool serves(int32_t capability) const override { return capability == 75; }
  const char* usual_capabilities() const override { return "7.5"; }

  void offer_kernels(const core::Problem& problem, const gpu::Target& target, gpu::Offers& offers) const override {
    if (problem.q.dtype == core::DType::kBFloat16) {
      if (problem.scoring.sums_in_fp16) {
        core::fail(HEEDFUL_UNSUPPORTED, "accumulate: got fp16 for bfloat16 on Turing, whose kernel for that takes no ",
                   "key ranges, block mask or key lists; use float16");
      }
      core::fail(HEEDFUL_INVALID_TYPE, problem.q_latent ? "q_latent" : "q",
                 ": got bfloat16, for which Turing has no arithmetic; use float16",
                 problem.q_latent || problem.sparsity != nullptr ? "" : R"(, or accumulate="fp16")");
    }
    const size_t budget = gpu::shared_budget(target.device);
    if (sparse::is_needed(problem)) return sparse::offer<75>(problem, target, budget, offers);
    decode::offer<75>(problem, target, budget, offers);
    if (!problem.q_latent) offer_prefill(problem, target, turing_instances(), budget, offers);
  }
};
#endif

}  // namespace

#ifdef HEEDFUL_WITH_SM80
const core::Backend& backend() {
  static const AmpereBackend instance;
  return instance;
}
#endif

#ifdef HEEDFUL_WITH_SM75
const core::Backend& turing_backend() {
  static const TuringBackend instance;
  return instance;
}
#endif

}  // namespace heedful::sm80

#include "cuda/common/gpu_backend.hpp"

#include "core/error.hpp"
#include "cuda/common/make_plan.hpp"
#include "cuda/common/operations.hpp"
#include "cuda/common/slot_clashes.hpp"
#include "cuda/devices.hpp"
#include "cuda/packed/launch.hpp"
#include "plan/key_copy.hpp"

namespace heedful::gpu {
namespace {

void check_type(const char* name, const core::HeadTensor& tensor) {
  if (tensor.dtype != core::DType::kFloat32) return;
  core::fail(HEEDFUL_INVALID_TYPE, name,
             ": got float32, which only the CPU takes; a GPU needs float16, bfloat16 or FP8");
}

void check_layout(const char* name, const core::HeadTensor& tensor) {
  for (const int64_t stride : {tensor.outer_stride, tensor.token_stride, tensor.head_stride}) {
    if (stride < 0)
      core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got a stride of ", stride, "; on a GPU none may be negative");
  }
  if (!has_aligned_rows(tensor)) {
    core::fail(HEEDFUL_INVALID_LAYOUT, name, ": got the address ", tensor.data, " and strides (", tensor.outer_stride,
               ", ", tensor.token_stride, ", ", tensor.head_stride, ") in ", core::name_of(tensor.dtype),
               "; on a GPU each head's row must start at a multiple of ", kAlignment, " bytes");
  }
}

void check_width(const char* name, int32_t width, int32_t max_width) {
  if (width <= max_width && width % kVecChannels == 0) return;
  core::fail(HEEDFUL_UNSUPPORTED, name, ": got a width of ", width, "; a GPU takes multiples of ", kVecChannels,
             " up to ", max_width);
}

}  // namespace

int32_t check_support(const core::Problem& problem, int32_t device) {
  const bool mla = static_cast<bool>(problem.q_latent);
  check_type(mla ? "q_latent" : "q", problem.q);
  if (mla) {
    check_width("q_latent", problem.shape.dim_v, kMaxLatentChannels);
    check_width("q_rope", problem.shape.dim, kMaxRopeChannels);
    check_layout("q_latent", problem.q_latent);
  }
  check_layout(mla ? "q_rope" : "q", problem.q);
  check_layout(mla ? "k_rope" : "k", problem.k);
  check_layout(mla ? "kv_latent" : "v", problem.v);
  return usable_sms(problem.scheduling, device);
}

int32_t usable_sms(const core::Scheduling& scheduling, int32_t device) {
  const int32_t sms = devices().list[device].sms;
  if (scheduling.sm_margin >= sms) {
    core::fail(HEEDFUL_INVALID_ARGUMENT, "sm_margin: got ", scheduling.sm_margin, "; this GPU has ", sms,
               " SMs, and the call needs one");
  }
  return sms - scheduling.sm_margin;
}

std::byte* first_line(void* workspace) {
  return std::bit_cast<std::byte*>(whole_lines(std::bit_cast<uintptr_t>(workspace)));
}

size_t key_copy_bytes(const core::Problem& problem) {
  if (!plan::reads_key_copy(problem)) return 0;
  const core::HeadTensor copy = plan::key_copy(problem, nullptr);
  return whole_lines(copy.outers * copy.outer_stride * core::element_bytes(copy.dtype));
}

std::optional<PreparedCall> prepare_keys(const core::Problem& problem, bool appends, std::byte* key_copy,
                                         const core::Execution& execution) {
  const bool appended = appends && problem.k_new && append_kv(core::append_of(problem), execution);
  if (problem.q.outers == 0 || problem.q.tokens == 0) return {};
  if (!plan::reads_key_copy(problem))
    return PreparedCall{problem, appended ? Predecessor::kAppend : Predecessor::kUnknown};
  PreparedCall call{problem, Predecessor::kUnknown};
  call.problem.k = plan::key_copy(problem, key_copy);
  copy_rotated_keys(problem, call.problem.k, execution);
  return call;
}

std::string GpuBackend::detail(int32_t device) const {
  const Device& gpu = devices().list[device];
  if (runs_on(device)) return gpu.name;
  return core::concat("needs compute capability ", capabilities(), ", and the ", gpu.name, " has ",
                      gpu.compute_capability / 10, ".", gpu.compute_capability % 10);
}

core::KernelChoice GpuBackend::choose(const core::Problem& problem, int32_t device) const {
  core::KernelChoice choice = choose_kernels(problem, device);
  choice.plan_bytes += slot_clashes_bytes(problem);
  return choice;
}

void GpuBackend::attend(const core::Problem& problem, const core::Execution& execution) const {
  const DeviceScope scope(execution.device);
  const void* const plan = problem.scheduling.plan;
  if (plan == nullptr || !problem.k_new) return launch_kernels(problem, execution);
  core::Problem planned = problem;
  planned.scheduling.clashes = static_cast<const core::SlotClash*>(plan);
  planned.scheduling.plan = static_cast<const std::byte*>(plan) + slot_clashes_bytes(problem);
  launch_kernels(planned, execution);
}

void GpuBackend::update_plan(const core::Problem& problem, const core::Execution& execution, void* plan) const {
  if (problem.batching.uniform()) return;
  const DeviceScope scope(execution.device);
  find_slot_clashes(problem, plan, execution);
  plan_kernels(problem, execution, static_cast<std::byte*>(plan) + slot_clashes_bytes(problem));
}

void GpuBackend::plan_kernels(const core::Problem& problem, const core::Execution& execution, void* plan) const {
  PlanRequest request;
  request.sequences = static_cast<plan::PlannedSequence*>(plan);
  make_plan(problem, request, execution);
}

void GpuBackend::pack(std::span<const core::PackProblem> problems, const core::Execution& execution) const {
  // V has the type of K.
  check_type(problems.front().operand == core::Operand::kQueries ? "q" : "k", problems.front().source);
  const DeviceScope scope(execution.device);
  packed::pack(problems, execution);
}

void GpuBackend::attend_packed(const core::Problem& problem, const core::PackedOperands& operands,
                               const core::Execution& execution) const {
  const DeviceScope scope(execution.device);
  packed::attend(problem, operands, execution);
}

void GpuBackend::append_kv(const core::AppendProblem& problem, const core::Execution& execution) const {
  const DeviceScope scope(execution.device);
  gpu::append_kv(problem, execution);
}

void GpuBackend::apply_rotary(const core::RotaryProblem& problem, const core::Execution& execution) const {
  const DeviceScope scope(execution.device);
  gpu::apply_rotary(problem, execution);
}

void GpuBackend::merge_states(const core::MergeProblem& problem, const core::Execution& execution) const {
  const DeviceScope scope(execution.device);
  gpu::merge_states(problem, execution);
}

}  // namespace heedful::gpu

// The C ABI of attention on packed tensors. It is read as an ordinary call on tensors of the same shapes.
#include "api/attention_call.hpp"
#include "api/dispatch.hpp"
#include "api/packed_argument.hpp"
#include "api/status.hpp"
#include "heedful/experimental/launch.h"
#ifdef HEEDFUL_WITH_CUDA
#include "cuda/packed/launch.hpp"
#endif

namespace heedful::api {
namespace {

// Calls run(target, problem, operands, execution).
template <class Run>
void accept(const heedful_attention_packed_args& args, const heedful_execution& execution, Run run) {
  const PackedArgument q({"q", "q.data", "q.exponents"}, args.q);
  const PackedArgument k({"k", "k.data", "k.exponents"}, args.k);
  const PackedArgument v({"v", "v.data", "v.exponents"}, args.v);
  k.require_width_of(q);
  v.require_width_of(k);
  v.data().require_shape(k.data().shape(), "the shape of k.data");

  heedful_batching batching = HEEDFUL_INIT(heedful_batching);
  batching.seqlens_q = args.seqlens_q;
  batching.seqlens_k = args.seqlens_k;
  heedful_scales scales = HEEDFUL_INIT(heedful_scales);
  scales.out_scale = args.out_scale;
  heedful_scheduling scheduling = HEEDFUL_INIT(heedful_scheduling);
  scheduling.sm_margin = args.sm_margin;
  const heedful_dtype dtype = args.out.dtype == HEEDFUL_BFLOAT16 ? HEEDFUL_BFLOAT16 : HEEDFUL_FLOAT16;
  const heedful_attention_args unpacked{.struct_size = sizeof(unpacked),
                                        .q = q.stand_in(dtype),
                                        .k = k.stand_in(dtype),
                                        .v = v.stand_in(dtype),
                                        .out = args.out,
                                        .lse = args.lse,
                                        .batching = &batching,
                                        .masking = args.masking,
                                        .scoring = args.scoring,
                                        .scales = &scales,
                                        .append = nullptr,
                                        .rotary = nullptr,
                                        .scheduling = &scheduling,
                                        .key_ranges = nullptr,
                                        .block_mask = nullptr,
                                        .key_lists = nullptr};
  const AttentionCall call(unpacked, execution, Touches::kEverything, nullptr);
  for (const PackedArgument* packed : {&q, &k, &v}) {
    call.memory().read(packed->data());
    call.memory().read(packed->exponents());
  }
  const Target target = choose_target(execution, call.device());
  run(target, call.problem(), core::PackedOperands{q.tensor(), k.tensor(), v.tensor()},
      backend_execution(execution, target));
}

void attention_packed(const heedful_attention_packed_args& args, const heedful_execution& execution) {
  accept(args, execution, [](const Target& target, const auto&... call) { target.backend.attend_packed(call...); });
}

void prepare_launch(const heedful_attention_packed_args& args, const heedful_execution& execution,
                    [[maybe_unused]] void* launch, [[maybe_unused]] size_t bytes) {
  accept(args, execution, [&](const Target& /*target*/, [[maybe_unused]] const auto&... call) {
    if (args.q.data.device.kind != HEEDFUL_DEVICE_CUDA) {
      core::fail(HEEDFUL_UNSUPPORTED, "q: is on the CPU, where no epilogue runs; move it to a GPU");
    }
#ifdef HEEDFUL_WITH_CUDA
    if (bytes != sizeof(packed::Launch)) {
      core::fail(HEEDFUL_INVALID_ARGUMENT, "launch: got ", bytes, " bytes, and this library's has ",
                 sizeof(packed::Launch), "; compile against its own headers");
    }
    required("launch", static_cast<packed::Launch*>(launch)) = packed::prepare(call...);
#endif
  });
}

}  // namespace
}  // namespace heedful::api

namespace api = heedful::api;

heedful_status heedful_attention_packed(const heedful_attention_packed_args* args, const heedful_execution* execution) {
  return api::run_operation(api::attention_packed, args, execution);
}

heedful_status heedful_experimental_prepare_launch(const heedful_attention_packed_args* args,
                                                   const heedful_execution* execution, void* launch, size_t bytes) {
  return api::guarded([&] {
    api::prepare_launch(*api::Versioned("args", &api::required("args", args)), *api::Versioned("execution", execution),
                        launch, bytes);
  });
}

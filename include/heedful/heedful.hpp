// heedful for C++20: the C ABI with designated initialisers, std::optional and exceptions. Each field means what its
// namesake in heedful.h does.
//
//   heedful::attention({.q = q, .k = k, .v = v, .out = out, .masking = {.causal = true}});
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "heedful/heedful.h"

namespace heedful {

class Error : public std::runtime_error {
 public:
  Error(heedful_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  heedful_status status() const { return status_; }

 private:
  heedful_status status_;
};

inline void check(heedful_status status) {
  if (status != HEEDFUL_OK) throw Error(status, heedful_last_error());
}

inline constexpr heedful_device kCpu{HEEDFUL_DEVICE_CPU, 0};
constexpr heedful_device cuda_device(int32_t index) { return {HEEDFUL_DEVICE_CUDA, index}; }

// A view of the caller's memory, or by default an absent tensor. Strides count elements.
struct Tensor : heedful_tensor {
  Tensor() : heedful_tensor{} {}
  Tensor(const heedful_tensor& tensor) : heedful_tensor(tensor) {}

  // Contiguous.
  Tensor(const void* elements, heedful_dtype type, std::initializer_list<int64_t> sizes, heedful_device place = kCpu)
      : heedful_tensor{const_cast<void*>(elements), place, type, static_cast<int32_t>(sizes.size()), {}, {}} {
    if (sizes.size() > HEEDFUL_MAX_RANK) throw Error(HEEDFUL_INVALID_ARGUMENT, "shape: got over HEEDFUL_MAX_RANK axes");
    std::ranges::copy(sizes, shape);
    uint64_t stride = 1;  // may wrap, for a shape that any call refuses
    for (int32_t axis = rank - 1; axis >= 0; --axis) {
      strides[axis] = static_cast<int64_t>(stride);
      stride *= static_cast<uint64_t>(shape[axis]);
    }
  }

  Tensor with_strides(std::initializer_list<int64_t> steps) const {
    if (std::ssize(steps) != rank) throw Error(HEEDFUL_INVALID_ARGUMENT, "strides: expected one for each axis");
    Tensor strided = *this;
    std::ranges::copy(steps, strided.strides);
    return strided;
  }
};

// A number, or an FP32 tensor; by default 1.
struct Factor : heedful_factor {
  Factor() : heedful_factor{} {}
  Factor(double value) : heedful_factor{{1, value}, {}} {}
  Factor(const Tensor& values) : heedful_factor{{}, values} {}
};

// ---- Groups of options. Every field has an initialiser, so that a caller may leave any out without a warning. ----

struct Batching {
  Tensor cu_seqlens_q{};
  Tensor cu_seqlens_k{};
  std::optional<int64_t> max_seqlen_q{};
  std::optional<int64_t> max_seqlen_k{};
  Tensor seqlens_q{};
  Tensor seqlens_k{};
  Tensor leftpad_k{};
  Tensor cache_rows{};
  Tensor page_table{};
};

enum class Align : uint8_t { kEnd = HEEDFUL_ALIGN_END, kStart = HEEDFUL_ALIGN_START };

struct Masking {
  bool causal = false;
  Align align = Align::kEnd;
  std::optional<int64_t> window_left{};
  std::optional<int64_t> window_right{};
  int64_t sink_tokens = 0;
  std::optional<int64_t> chunk{};
  Tensor mask{};
  Tensor tree_mask{};
};

struct KeyRanges {
  Tensor first_key{};
  Tensor last_key{};
};

struct BlockMask {
  Tensor indices{};
  Tensor counts{};
  int64_t len_q = 0;
  int64_t len_k = 0;
  int64_t block_size = 0;
  Tensor pattern_indices{};
  Tensor patterns{};
};

struct KeyLists {
  Tensor indices{};
  Tensor counts{};
  std::optional<int64_t> block_size{};
  bool slots = false;
};

enum class Accumulate : uint8_t { kFp32 = HEEDFUL_ACCUMULATE_FP32, kFp16 = HEEDFUL_ACCUMULATE_FP16 };

struct Scoring {
  std::optional<double> scale{};
  std::optional<double> softcap{};
  Tensor alibi_slopes{};
  Tensor bias{};
  Tensor sink_logits{};
  Accumulate accumulate = Accumulate::kFp32;
};

struct Scales {
  Factor q_scale{};
  Factor k_scale{};
  Factor v_scale{};
  Factor out_scale{};
};

struct Append {
  Tensor k{};
  Tensor v{};
  Tensor cu_seqlens_new{};
};

enum class RotateKeys : uint8_t {
  kDefault = HEEDFUL_ROTATE_DEFAULT,
  kNew = HEEDFUL_ROTATE_NEW_KEYS,
  kAll = HEEDFUL_ROTATE_ALL_KEYS,
  kNone = HEEDFUL_ROTATE_NO_KEYS,
};

struct Rotary {
  Tensor cos{};
  Tensor sin{};
  bool interleaved = false;
  RotateKeys keys = RotateKeys::kDefault;
  Tensor positions_q{};
  Tensor positions_k{};
};

// A work list in the caller's memory, of at least explain().plan_bytes. update_plan fills it.
struct Plan : heedful_plan {
  Plan(void* memory, size_t size) : heedful_plan{sizeof(heedful_plan), memory, size, {}} {}
};

struct Scheduling {
  std::optional<int64_t> splits{};
  Tensor splits_per_sequence{};
  bool batch_invariant = false;
  int32_t sm_margin = 0;
  const Plan* plan = nullptr;
};

// Where a GPU reports bad index data.
class ErrorRecord {
 public:
  explicit ErrorRecord(heedful_device device) : device_(device) {
    heedful_error_record* record = nullptr;
    heedful::check(heedful_error_record_create(device, &record));
    record_.reset(record);
  }

  heedful_error_record* get() const { return record_.get(); }
  // Waits for the device, then throws what it has found since the last check.
  void check() const { heedful::check(heedful_check_errors(device_, get())); }

 private:
  struct Destroy {
    void operator()(heedful_error_record* record) const { heedful_error_record_destroy(record); }
  };

  heedful_device device_;
  std::unique_ptr<heedful_error_record, Destroy> record_;
};

struct Execution {
  const char* backend = nullptr;
  void* stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  const ErrorRecord* errors = nullptr;
  const volatile int32_t* interrupt = nullptr;
};

// ---- The arguments of each operation ----

struct Attention {
  Tensor q{};
  Tensor k{};
  Tensor v{};
  Tensor out{};
  Tensor lse{};
  Batching batching{};
  Masking masking{};
  Scoring scoring{};
  Scales scales{};
  Append append{};
  Rotary rotary{};
  Scheduling scheduling{};
  KeyRanges key_ranges{};
  BlockMask block_mask{};
  KeyLists key_lists{};
};

struct MlaAppend {
  Tensor latent{};
  Tensor rope{};
  Tensor cu_seqlens_new{};
};

enum class CacheFormat : uint8_t {
  kPlain = HEEDFUL_CACHE_PLAIN,
  kDeepSeekV32 = HEEDFUL_CACHE_DEEPSEEK_V3_2,
  kDeepSeekV4 = HEEDFUL_CACHE_DEEPSEEK_V4,
};

struct ExtraCache {
  Tensor kv_latent{};
  Tensor k_rope{};
  Tensor indices{};
  Tensor counts{};
};

struct MlaDecode {
  Tensor q_latent{};
  Tensor q_rope{};
  Tensor kv_latent{};
  Tensor k_rope{};
  Tensor out{};
  Tensor lse{};
  std::optional<double> scale{};
  bool causal = false;
  Factor q_scale{};
  Factor kv_scale{};
  Factor out_scale{};
  Batching batching{};
  MlaAppend append{};
  Rotary rotary{};
  Scheduling scheduling{};
  std::optional<int64_t> window_left{};
  std::optional<int64_t> window_right{};
  Tensor sink_logits{};
  KeyLists key_lists{};
  ExtraCache extra_cache{};
  CacheFormat cache_format = CacheFormat::kPlain;
};

struct Packed {
  Tensor data{};
  Tensor exponents{};
  int64_t length = 0;
  int64_t dim = 0;
};

struct PackQ {
  Tensor q{};
  Packed packed{};
  Tensor seqlens{};
  Rotary rotary{};
};

struct PackKv {
  Tensor k{};
  Tensor v{};
  Packed packed_k{};
  Packed packed_v{};
  Tensor seqlens{};
  Rotary rotary{};
};

struct AttentionPacked {
  Packed q{};
  Packed k{};
  Packed v{};
  Tensor out{};
  Tensor lse{};
  Tensor seqlens_q{};
  Tensor seqlens_k{};
  Factor out_scale{};
  int32_t sm_margin = 0;
  Masking masking{};
  Scoring scoring{};
};

struct AppendKv {
  Tensor k_cache{};
  Tensor v_cache{};
  Append append{};
  Tensor slots{};
  Batching batching{};
  Scales scales{};
  Rotary rotary{};
};

struct AppendRecords {
  Tensor records{};
  Tensor latent{};
  Tensor rope{};
  Tensor slots{};
  CacheFormat cache_format = CacheFormat::kPlain;
};

struct ApplyRotary {
  Tensor x{};
  Tensor out{};
  Rotary rotary{};
  Tensor positions{};
};

struct State {
  Tensor out{};
  Tensor lse{};
};

namespace detail {

inline heedful_optional_int to_c(std::optional<int64_t> x) { return {x ? 1 : 0, x.value_or(0)}; }
inline heedful_optional_real to_c(std::optional<double> x) { return {x ? 1 : 0, x.value_or(0.0)}; }

template <class Struct, class... Fields>
concept HasMoreFields = requires(const Fields&... fields) { Struct{sizeof(Struct), fields..., {}}; };

template <class Struct, class... Fields>
Struct versioned(const Fields&... fields) {
  static_assert(!HasMoreFields<Struct, Fields...>,
                "this struct of heedful.h has a field that heedful.hpp does not fill");
  return {sizeof(Struct), fields...};
}

inline heedful_batching to_c(const Batching& x) {
  return versioned<heedful_batching>(x.cu_seqlens_q, x.cu_seqlens_k, to_c(x.max_seqlen_q), to_c(x.max_seqlen_k),
                                     x.seqlens_q, x.seqlens_k, x.leftpad_k, x.cache_rows, x.page_table);
}
inline heedful_masking to_c(const Masking& x) {
  return versioned<heedful_masking>(x.causal, static_cast<int32_t>(x.align), to_c(x.window_left), to_c(x.window_right),
                                    x.sink_tokens, to_c(x.chunk), x.mask, x.tree_mask);
}
inline heedful_key_ranges to_c(const KeyRanges& x) { return versioned<heedful_key_ranges>(x.first_key, x.last_key); }
inline heedful_block_mask to_c(const BlockMask& x) {
  return versioned<heedful_block_mask>(x.indices, x.counts, x.len_q, x.len_k, x.block_size, x.pattern_indices,
                                       x.patterns);
}
inline heedful_key_lists to_c(const KeyLists& x) {
  return versioned<heedful_key_lists>(x.indices, x.counts, to_c(x.block_size), x.slots);
}
inline heedful_extra_cache to_c(const ExtraCache& x) {
  return versioned<heedful_extra_cache>(x.kv_latent, x.k_rope, x.indices, x.counts);
}
inline heedful_scoring to_c(const Scoring& x) {
  return versioned<heedful_scoring>(to_c(x.scale), to_c(x.softcap), x.alibi_slopes, x.bias, x.sink_logits,
                                    static_cast<int32_t>(x.accumulate));
}
inline heedful_scales to_c(const Scales& x) {
  return versioned<heedful_scales>(x.q_scale, x.k_scale, x.v_scale, x.out_scale);
}
inline heedful_append to_c(const Append& x) { return versioned<heedful_append>(x.k, x.v, x.cu_seqlens_new); }
inline heedful_mla_append to_c(const MlaAppend& x) {
  return versioned<heedful_mla_append>(x.latent, x.rope, x.cu_seqlens_new);
}
inline heedful_rotary to_c(const Rotary& x) {
  return versioned<heedful_rotary>(x.cos, x.sin, x.interleaved, static_cast<int32_t>(x.keys), x.positions_q,
                                   x.positions_k);
}
inline heedful_scheduling to_c(const Scheduling& x) {
  return versioned<heedful_scheduling>(to_c(x.splits), x.splits_per_sequence, x.batch_invariant, x.sm_margin, x.plan);
}
inline heedful_packed to_c(const Packed& x) { return {x.data, x.exponents, x.length, x.dim}; }
inline heedful_execution to_c(const Execution& x) {
  return versioned<heedful_execution>(x.backend, x.stream, x.workspace, x.workspace_bytes,
                                      x.errors != nullptr ? x.errors->get() : nullptr, x.interrupt);
}

// Calls function(&args, &execution, extra...), and throws if it fails.
template <class Function, class Args, class... Extra>
void call(Function function, const Args& args, const Execution& execution, Extra... extra) {
  const heedful_execution c_execution = to_c(execution);
  check(function(&args, &c_execution, extra...));
}

template <class Function, class... Extra>
void call_attention(Function function, const Attention& x, const Execution& execution, Extra... extra) {
  const heedful_batching batching = to_c(x.batching);
  const heedful_masking masking = to_c(x.masking);
  const heedful_scoring scoring = to_c(x.scoring);
  const heedful_scales scales = to_c(x.scales);
  const heedful_append append = to_c(x.append);
  const heedful_rotary rotary = to_c(x.rotary);
  const heedful_scheduling scheduling = to_c(x.scheduling);
  const heedful_key_ranges key_ranges = to_c(x.key_ranges);
  const heedful_block_mask block_mask = to_c(x.block_mask);
  const heedful_key_lists key_lists = to_c(x.key_lists);
  const auto args =
      versioned<heedful_attention_args>(x.q, x.k, x.v, x.out, x.lse, &batching, &masking, &scoring, &scales, &append,
                                        &rotary, &scheduling, &key_ranges, &block_mask, &key_lists);
  call(function, args, execution, extra...);
}

template <class Function, class... Extra>
void call_mla_decode(Function function, const MlaDecode& x, const Execution& execution, Extra... extra) {
  const heedful_batching batching = to_c(x.batching);
  const heedful_mla_append append = to_c(x.append);
  const heedful_rotary rotary = to_c(x.rotary);
  const heedful_scheduling scheduling = to_c(x.scheduling);
  const heedful_key_lists key_lists = to_c(x.key_lists);
  const heedful_extra_cache extra_cache = to_c(x.extra_cache);
  const auto args = versioned<heedful_mla_decode_args>(
      x.q_latent, x.q_rope, x.kv_latent, x.k_rope, x.out, x.lse, to_c(x.scale), x.causal, x.q_scale, x.kv_scale,
      x.out_scale, &batching, &append, &rotary, &scheduling, to_c(x.window_left), to_c(x.window_right), x.sink_logits,
      &key_lists, &extra_cache, static_cast<int64_t>(x.cache_format));
  call(function, args, execution, extra...);
}

template <class Function, class... Extra>
void call_attention_packed(Function function, const AttentionPacked& x, const Execution& execution, Extra... extra) {
  const heedful_masking masking = to_c(x.masking);
  const heedful_scoring scoring = to_c(x.scoring);
  const auto args = versioned<heedful_attention_packed_args>(to_c(x.q), to_c(x.k), to_c(x.v), x.out, x.lse, x.seqlens_q,
                                                             x.seqlens_k, x.out_scale, x.sm_margin, &masking, &scoring);
  call(function, args, execution, extra...);
}

template <class Info>
std::vector<Info> describe_all(int32_t count, heedful_status (*describe)(int32_t, Info*)) {
  std::vector<Info> infos(static_cast<size_t>(count), HEEDFUL_INIT(Info));
  int32_t index = 0;
  for (Info& info : infos) check(describe(index++, &info));
  return infos;
}

}  // namespace detail

// ---- Operations ----

inline void attention(const Attention& args, const Execution& execution = {}) {
  detail::call_attention(heedful_attention, args, execution);
}

// Which kernel would run, and the memory that it needs.
inline heedful_explanation explain(const Attention& args, const Execution& execution = {}) {
  heedful_explanation explanation = HEEDFUL_INIT(heedful_explanation);
  detail::call_attention(heedful_attention_explain, args, execution, &explanation);
  return explanation;
}

inline void update_plan(Plan& plan, const Attention& args, const Execution& execution = {}) {
  detail::call_attention(heedful_plan_update, args, execution, &plan);
}

inline void mla_decode(const MlaDecode& args, const Execution& execution = {}) {
  detail::call_mla_decode(heedful_mla_decode, args, execution);
}

inline heedful_explanation explain(const MlaDecode& args, const Execution& execution = {}) {
  heedful_explanation explanation = HEEDFUL_INIT(heedful_explanation);
  detail::call_mla_decode(heedful_mla_decode_explain, args, execution, &explanation);
  return explanation;
}

inline void update_plan(Plan& plan, const MlaDecode& args, const Execution& execution = {}) {
  detail::call_mla_decode(heedful_mla_decode_plan_update, args, execution, &plan);
}

inline void pack_q(const PackQ& args, const Execution& execution = {}) {
  const heedful_rotary rotary = detail::to_c(args.rotary);
  const auto c_args = detail::versioned<heedful_pack_q_args>(args.q, detail::to_c(args.packed), args.seqlens, &rotary);
  detail::call(heedful_pack_q, c_args, execution);
}

inline void pack_kv(const PackKv& args, const Execution& execution = {}) {
  const heedful_rotary rotary = detail::to_c(args.rotary);
  const auto c_args = detail::versioned<heedful_pack_kv_args>(args.k, args.v, detail::to_c(args.packed_k),
                                                              detail::to_c(args.packed_v), args.seqlens, &rotary);
  detail::call(heedful_pack_kv, c_args, execution);
}

inline void attention_packed(const AttentionPacked& args, const Execution& execution = {}) {
  detail::call_attention_packed(heedful_attention_packed, args, execution);
}

inline void append_kv(const AppendKv& args, const Execution& execution = {}) {
  const heedful_append append = detail::to_c(args.append);
  const heedful_batching batching = detail::to_c(args.batching);
  const heedful_scales scales = detail::to_c(args.scales);
  const heedful_rotary rotary = detail::to_c(args.rotary);
  const auto c_args = detail::versioned<heedful_append_kv_args>(args.k_cache, args.v_cache, &append, args.slots,
                                                                &batching, &scales, &rotary);
  detail::call(heedful_append_kv, c_args, execution);
}

inline void append_records(const AppendRecords& args, const Execution& execution = {}) {
  const auto c_args = detail::versioned<heedful_append_records_args>(args.records, args.latent, args.rope, args.slots,
                                                                     static_cast<int64_t>(args.cache_format));
  detail::call(heedful_append_records, c_args, execution);
}

inline void apply_rotary(const ApplyRotary& args, const Execution& execution = {}) {
  const heedful_rotary rotary = detail::to_c(args.rotary);
  const auto c_args = detail::versioned<heedful_apply_rotary_args>(args.x, args.out, &rotary, args.positions);
  detail::call(heedful_apply_rotary, c_args, execution);
}

// `result` may be one of the `parts`, and may have no LSE.
inline void merge_states(std::span<const State> parts, const State& result, const Execution& execution = {}) {
  std::vector<heedful_tensor> outs;
  std::vector<heedful_tensor> lses;
  for (const State& part : parts) {
    outs.push_back(part.out);
    lses.push_back(part.lse);
  }
  const auto args =
      detail::versioned<heedful_merge_states_args>(std::ssize(parts), outs.data(), lses.data(), result.out, result.lse);
  detail::call(heedful_merge_states, args, execution);
}

// ---- This build and this machine ----

inline std::string_view version() { return heedful_version(); }
inline std::vector<heedful_backend_info> backends() {
  return detail::describe_all(heedful_backend_count(), heedful_backend_describe);
}
inline std::vector<heedful_device_info> devices() {
  return detail::describe_all(heedful_device_count(), heedful_device_describe);
}
inline void set_cpu_threads(int32_t threads) { check(heedful_set_cpu_threads(threads)); }

}  // namespace heedful

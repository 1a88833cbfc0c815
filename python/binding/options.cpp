#include "binding/options.hpp"

#include <algorithm>

#include "binding/dtypes.hpp"
#include "core/tensor.hpp"

namespace heedful::python {

heedful_dtype to_dtype(Argument argument) {
  // Not set by its initialiser: importing may release the GIL, and another thread would then wait holding it.
  static PyObject* name_of_type = nullptr;
  if (name_of_type == nullptr) {
    const Object module = Object::adopt(PyImport_ImportModule("heedful._frameworks.base"));
    name_of_type = attribute(module.get(), "dtype_name").release();
  }
  PyObject* name = PyObject_CallFunctionObjArgs(name_of_type, argument.value, nullptr);
  if (name == nullptr) raise_wrong_type(argument, "a dtype or its name");
  const heedful_dtype dtype = dtype_from(text_of(Object::adopt(name).get()));
  if (dtype == kOtherType || dtype == kInt64) {
    raise(PyExc_TypeError, argument.name, ": got ", repr(argument.value), "; expected ", kFloatTypes);
  }
  return dtype;
}

heedful_dtype default_output_type(heedful_dtype queries) {
  return static_cast<heedful_dtype>(core::usual_output(static_cast<core::DType>(queries)));
}

int64_t batch_of(const heedful_tensor& tokens, const heedful_tensor& offsets) {
  return offsets.dtype != 0 ? std::max<int64_t>(offsets.shape[0] - 1, 0) : tokens.shape[0];
}

void read_cache_rows(Call& call, PyObject* rows, int64_t batch, bool appends, heedful_tensor& slot) {
  const bool shared = call.add_indices({"cache_rows", rows}, slot, {&batch, 1});
  if (shared && appends && batch > 1) {
    raise(PyExc_ValueError, "cache_rows: got one row for ", batch,
          " sequences, which would append over one another; give each a row of its own");
  }
}

heedful_masking& read_masking(Call& call, const ScoreArguments& in, heedful_masking& slot) {
  slot.causal = to_flag({"causal", in.causal}) ? 1 : 0;
  slot.align = to_choice({"align", in.align}, {{"end", HEEDFUL_ALIGN_END}, {"start", HEEDFUL_ALIGN_START}});
  const Pair window = to_window({"window", in.window});
  slot.window_left = to_optional_integer({"window", window[0].get()});
  slot.window_right = to_optional_integer({"window", window[1].get()});
  slot.sink_tokens = to_integer({"sink_tokens", in.sink_tokens});
  slot.chunk = to_optional_integer({"chunk", in.chunk});
  call.add({"mask", in.mask}, Role::kInput, slot.mask, "bool");
  call.add({"tree_mask", in.tree_mask}, Role::kInput, slot.tree_mask, "bool");
  return slot;
}

heedful_scoring& read_scoring(Call& call, const ScoreArguments& in, heedful_scoring& slot) {
  slot.scale = call.read_real({"scale", in.scale});
  slot.softcap = call.read_real({"softcap", in.softcap});
  constexpr std::string_view kWideTypes = "float32, float16 or bfloat16";
  call.add({"alibi_slopes", in.alibi_slopes}, Role::kInput, slot.alibi_slopes, "float32");
  call.add({"bias", in.bias}, Role::kInput, slot.bias, kWideTypes);
  call.add({"sink_logits", in.sink_logits}, Role::kInput, slot.sink_logits, kWideTypes);
  return slot;
}

heedful_rotary& read_rotary(Call& call, PyObject* rotary, std::span<const int64_t> queries,
                            std::span<const int64_t> keys, heedful_rotary& slot) {
  enum Field : uint8_t { kCos, kSin, kInterleaved, kPositionsQ, kPositionsK, kKeys, kFields };
  if (!PyTuple_Check(rotary) || PyTuple_Size(rotary) != kFields) {
    raise_wrong_type({"rotary", rotary}, "a heedful.Rotary");
  }
  const auto field = [&](Field index) { return PyTuple_GetItem(rotary, index); };
  constexpr std::string_view kTableTypes = "float32, or the 16-bit type of the data";
  call.require({"rotary.cos", field(kCos)}, Role::kInput, slot.cos, kTableTypes);
  call.require({"rotary.sin", field(kSin)}, Role::kInput, slot.sin, kTableTypes);
  slot.interleaved = to_flag({"rotary.interleaved", field(kInterleaved)}) ? 1 : 0;
  call.add_indices({"rotary.positions_q", field(kPositionsQ)}, slot.positions_q, queries);
  call.add_indices({"rotary.positions_k", field(kPositionsK)}, slot.positions_k, keys);
  if (given(field(kKeys))) {
    slot.keys = to_choice(
        {"rotary.keys", field(kKeys)},
        {{"new", HEEDFUL_ROTATE_NEW_KEYS}, {"all", HEEDFUL_ROTATE_ALL_KEYS}, {"none", HEEDFUL_ROTATE_NO_KEYS}});
  }
  return slot;
}

Outputs::Outputs(Call& call, const OutputOptions& options, heedful_dtype default_dtype, std::span<const int64_t> shape,
                 heedful_tensor& out, heedful_tensor& lse)
    : out_(&out), returned_lse_(to_flag({"return_lse", options.return_lse}) ? &lse : nullptr) {
  const heedful_dtype dtype = given(options.out_dtype) ? to_dtype({"out_dtype", options.out_dtype}) : default_dtype;
  call.add_output({"out", options.out}, dtype, shape, out);
  if (given(options.out_dtype) && out.dtype != dtype) {
    raise(PyExc_TypeError, "out_dtype: got ", name_of(dtype), ", but out is ", name_of(out.dtype),
          "; give one of them, or make them agree");
  }
  if (returned_lse_ != nullptr || given(options.lse)) {
    call.add_output({"lse", options.lse}, HEEDFUL_FLOAT32, shape.first(shape.empty() ? 0 : shape.size() - 1), lse);
  }
}

Object Outputs::result(const Call& call) const {
  if (returned_lse_ == nullptr) return call.result(*out_);
  return Object::adopt(PyTuple_Pack(2, call.result(*out_).get(), call.result(*returned_lse_).get()));
}

}  // namespace heedful::python

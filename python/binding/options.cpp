#include "binding/options.hpp"

#include <algorithm>

#include "binding/dtypes.hpp"

namespace heedful::python {
namespace {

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

}  // namespace

int64_t batch_of(const heedful_tensor& tokens, const heedful_tensor& offsets) {
  return offsets.dtype != 0 ? std::max<int64_t>(offsets.shape[0] - 1, 0) : tokens.shape[0];
}

heedful_rotary& read_rotary(Call& call, PyObject* rotary, std::span<const int64_t> queries,
                            std::span<const int64_t> keys, heedful_rotary& slot) {
  enum Field : uint8_t { kCos, kSin, kInterleaved, kPositionsQ, kPositionsK, kKeys, kFields };
  if (!PyTuple_Check(rotary) || PyTuple_Size(rotary) != kFields) {
    raise_wrong_type({"rotary", rotary}, "a heedful.Rotary");
  }
  const auto field = [&](Field index) { return PyTuple_GetItem(rotary, index); };
  call.require({"rotary.cos", field(kCos)}, Role::kInput, slot.cos);
  call.require({"rotary.sin", field(kSin)}, Role::kInput, slot.sin);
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

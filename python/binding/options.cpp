#include "binding/options.hpp"

#include "binding/dtypes.hpp"
#include "core/tensor.hpp"

namespace heedful::python {

heedful_dtype to_dtype(Argument argument, bool may_be_bytes) {
  // An initialiser could deadlock: importing may release the GIL, and another thread would wait here holding it.
  static PyObject* name_of_type = nullptr;
  if (name_of_type == nullptr) {
    const Object module = Object::adopt(PyImport_ImportModule("heedful._frameworks.base"));
    name_of_type = attribute(module.get(), "dtype_name").release();
  }
  PyObject* name = PyObject_CallFunctionObjArgs(name_of_type, argument.value, nullptr);
  if (name == nullptr) raise_wrong_type(argument, "a dtype or its name");
  const heedful_dtype dtype = dtype_from(text_of(Object::adopt(name).get()));
  if (dtype == kOtherType || dtype == HEEDFUL_INT64 || (dtype == HEEDFUL_UINT8 && !may_be_bytes)) {
    raise(PyExc_TypeError, argument.name, ": got ", repr(argument.value), "; expected ", kFloatTypes);
  }
  return dtype;
}

heedful_dtype default_output_type(heedful_dtype queries) {
  return static_cast<heedful_dtype>(core::usual_output(static_cast<core::DType>(queries)));
}

heedful_rotary& read_rotary(Call& call, Argument rotary, std::span<const int64_t> queries,
                            std::span<const int64_t> keys, heedful_rotary& slot) {
  const auto [cos, sin, interleaved, positions_q, positions_k, rotated] = to_fields(
      rotary, "a heedful.Rotary",
      {"rotary.cos", "rotary.sin", "rotary.interleaved", "rotary.positions_q", "rotary.positions_k", "rotary.keys"});
  constexpr std::string_view kTableTypes = "float32, or the 16-bit type of the data";
  call.require(cos, Role::kInput, slot.cos, kTableTypes);
  call.require(sin, Role::kInput, slot.sin, kTableTypes);
  slot.interleaved = to_flag(interleaved) ? 1 : 0;
  call.add_indices(positions_q, slot.positions_q, queries);
  call.add_indices(positions_k, slot.positions_k, keys);
  if (given(rotated)) {
    slot.keys = to_choice(
        rotated,
        {{"new", HEEDFUL_ROTATE_NEW_KEYS}, {"all", HEEDFUL_ROTATE_ALL_KEYS}, {"none", HEEDFUL_ROTATE_NO_KEYS}});
  }
  return slot;
}

Object Outputs::result(const Call& call) const {
  if (returned_lse_ == nullptr) return call.result(*out_);
  return Object::adopt(PyTuple_Pack(2, call.result(*out_).get(), call.result(*returned_lse_).get()));
}

}  // namespace heedful::python

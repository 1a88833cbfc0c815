// pack_q, pack_kv and attention_packed.
#include "core/packed.hpp"

#include <algorithm>
#include <array>

#include "binding/operations.hpp"
#include "binding/options.hpp"

namespace heedful::python {
namespace {

struct PackedNames {
  const char* whole;
  const char* data;
  const char* exponents;
};

// The fields of a heedful.Packed.
class PackedFields {
 public:
  PackedFields(const PackedNames& names, PyObject* packed) : names_(names), packed_(packed) {
    if (!PyTuple_Check(packed) || PyTuple_Size(packed) != kFields)
      raise_wrong_type({names.whole, packed}, "a heedful.Packed");
  }

  Argument data() const { return {names_.data, PyTuple_GetItem(packed_, kData)}; }
  Argument exponents() const { return {names_.exponents, PyTuple_GetItem(packed_, kExponents)}; }
  int64_t length() const { return to_integer({names_.whole, PyTuple_GetItem(packed_, kLength)}); }
  int64_t dim() const { return to_integer({names_.whole, PyTuple_GetItem(packed_, kDim)}); }
  heedful_dtype dtype() const { return to_dtype({names_.whole, PyTuple_GetItem(packed_, kDtype)}); }

  void read_all_but_data(Call& call, Role role, heedful_packed& slot) const {
    call.require(exponents(), role, slot.exponents, "int32");
    slot.length = length();
    slot.dim = dim();
  }

  void read(Call& call, Role role, heedful_packed& slot) const {
    call.require(data(), role, slot.data, "float16");
    read_all_but_data(call, role, slot);
  }

 private:
  enum Field : uint8_t { kData, kExponents, kLength, kDim, kDtype, kFields };

  PackedNames names_;
  PyObject* packed_;
};

// What a tensor is packed to: the caller's arrays, or new ones.
class PackTarget {
 public:
  // `max_dim` is the greatest head dim of the call.
  PackTarget(Call& call, const PackedNames& names, PyObject* out, const auto& in, const heedful_tensor& source,
             int64_t max_dim, heedful_packed& slot)
      : call_(call), slot_(slot) {
    const int64_t offset = to_int32(in["offset"]);
    if (given(out)) {
      if (given(in["capacity"]))
        raise(PyExc_ValueError, "capacity: has no use with out, whose size is fixed; leave it out");
      PackedFields(names, out).read(call, Role::kWritten, slot);
      if (offset < 0 || offset > slot.length) {
        raise(PyExc_ValueError, "offset: got ", offset, "; expected 0 to the ", slot.length, " tokens that out holds");
      }
      slot.length = offset;
      return;
    }
    if (offset != 0) raise(PyExc_ValueError, "offset: got ", offset, ", but no out that holds the tokens before it");
    const int64_t tokens = source.shape[1];
    const int64_t capacity = given(in["capacity"]) ? to_int32(in["capacity"]) : tokens;
    if (capacity < tokens)
      raise(PyExc_ValueError, "capacity: got ", capacity, "; expected at least the ", tokens, " tokens given");
    const std::array shape{source.shape[0], source.shape[2], core::ceil_div<int64_t>(capacity, core::kBlockTokens),
                           int64_t{core::kBlockTokens} * core::packed_width(static_cast<int32_t>(max_dim))};
    call.add_output({names.data, Py_None}, HEEDFUL_FLOAT16, shape, slot.data);
    call.add_output({names.exponents, Py_None}, HEEDFUL_INT32, std::span(shape).first(3), slot.exponents);
    slot.dim = source.shape[3];
  }

  Object result() const {
    return Object::adopt(PyTuple_Pack(2, call_.result(slot_.data).get(), call_.result(slot_.exponents).get()));
  }

 private:
  const Call& call_;
  const heedful_packed& slot_;
};

int64_t dim_of(const char* name, const heedful_tensor& source) {
  if (source.rank != 4)
    raise(PyExc_ValueError, name, ": got ", source.rank, " axes; expected [batch, len, heads, dim]");
  if (source.shape[3] > core::kMaxPackedDim) {
    raise(PyExc_ValueError, name, ": got a head dim of ", source.shape[3], "; packing takes up to ",
          core::kMaxPackedDim);
  }
  return source.shape[3];
}

template <class Args>
void run_pack(Call& call, const auto& in, const heedful_tensor& source, Args& args,
              heedful_status (*pack)(const Args*, const heedful_execution*)) {
  call.add_indices(in["seqlens"], args.seqlens, shape_of(source, 3));
  auto rotary = versioned<heedful_rotary>();
  if (given(in["rotary"]))
    args.rotary = &read_rotary(call, in["rotary"], shape_of(source, 2), shape_of(source, 2), rotary);
  call.allocate_results();
  call.run([&] { return pack(&args, call.execution()); });
  args.rotary = nullptr;
}

}  // namespace

Object pack_q(Arguments<kPackQ> in) {
  auto args = versioned<heedful_pack_q_args>();
  Call call(in["q"], Role::kInput, args.q, in["backend"]);
  if (given(in["out"]) && given(in["dim_v"]))
    raise(PyExc_ValueError, "dim_v: has no use with out, whose width is fixed; leave it out");
  const int64_t dim_v = given(in["dim_v"]) ? to_integer(in["dim_v"]) : 1;
  if (dim_v < 1 || dim_v > core::kMaxPackedDim)
    raise(PyExc_ValueError, "dim_v: got ", dim_v, "; expected 1 to ", core::kMaxPackedDim);
  const PackTarget target(call, {"out", "packed.data", "packed.exponents"}, in["out"].value, in, args.q,
                          std::max(dim_of("q", args.q), dim_v), args.packed);
  run_pack(call, in, args.q, args, heedful_pack_q);
  return target.result();
}

Object pack_kv(Arguments<kPackKv> in) {
  auto args = versioned<heedful_pack_kv_args>();
  Call call(in["k"], Role::kInput, args.k, in["backend"]);
  call.require(in["v"], Role::kInput, args.v);
  const int64_t max_dim = std::max({dim_of("k", args.k), dim_of("v", args.v)});
  const Pair out = given(in["out"]) ? to_pair(in["out"], "a pair of heedful.Packed") : Pair{none(), none()};
  const PackTarget k(call, {"out[0]", "packed_k.data", "packed_k.exponents"}, out[0].get(), in, args.k, max_dim,
                     args.packed_k);
  const PackTarget v(call, {"out[1]", "packed_v.data", "packed_v.exponents"}, out[1].get(), in, args.v, max_dim,
                     args.packed_v);
  run_pack(call, in, args.k, args, heedful_pack_kv);
  return Object::adopt(PyTuple_Pack(2, k.result().get(), v.result().get()));
}

Object attention_packed(Arguments<kPacked> in) {
  auto args = versioned<heedful_attention_packed_args>();
  const PackedFields q({"q", "q.data", "q.exponents"}, in["q"].value);
  Call call(q.data(), Role::kCache, args.q.data, in["backend"]);
  q.read_all_but_data(call, Role::kCache, args.q);
  PackedFields({"k", "k.data", "k.exponents"}, in["k"].value).read(call, Role::kCache, args.k);
  PackedFields({"v", "v.data", "v.exponents"}, in["v"].value).read(call, Role::kCache, args.v);

  auto masking = versioned<heedful_masking>();
  auto scoring = versioned<heedful_scoring>();
  const heedful_tensor& data = args.q.data;
  in.read_fields({call, data, /*offsets=*/{}}, args, masking, scoring);
  args.masking = &masking;
  args.scoring = &scoring;
  // The library refuses a length or dim out of range, but only after the output is allocated.
  const std::array shape{data.shape[0], std::clamp<int64_t>(args.q.length, 0, data.shape[2] * core::kBlockTokens),
                         data.shape[1], std::clamp<int64_t>(args.v.dim, 1, core::kMaxPackedDim)};
  const Outputs outputs(call, in, default_output_type(q.dtype()), shape, args.out, args.lse);

  call.allocate_results();
  call.allow_interrupts(args.out, static_cast<double>(args.k.length));
  call.run([&] { return heedful_attention_packed(&args, call.execution()); });
  return outputs.result(call);
}

}  // namespace heedful::python

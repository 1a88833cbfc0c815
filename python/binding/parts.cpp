// append_kv, append_records, apply_rotary and merge_states.
#include <array>
#include <string>
#include <vector>

#include "binding/call.hpp"
#include "binding/operations.hpp"
#include "binding/options.hpp"

namespace heedful::python {
namespace {

void read_slots(Call& call, Argument slots, std::span<const int64_t> tokens, heedful_tensor& field) {
  // Tokens must not share a slot, so a plain int names the slot of a single token.
  constexpr std::array<int64_t, HEEDFUL_MAX_RANK> kOnes = {1, 1, 1, 1, 1};
  call.add_indices(slots, field, std::span(kOnes).first(tokens.size()), Call::Int64::kReadInPlace);
}

}  // namespace

Object append_kv(Arguments<kAppendKv> in) {
  auto args = versioned<heedful_append_kv_args>();
  Call call(in["k_cache"], Role::kWritten, args.k_cache, in["backend"]);
  call.require(in["v_cache"], Role::kWritten, args.v_cache);

  auto append = versioned<heedful_append>();
  call.omit_prefix("append.");
  call.require(in["k"], Role::kInput, append.k);
  call.require(in["v"], Role::kInput, append.v);
  call.add_indices(in["cu_seqlens_new"], append.cu_seqlens_new);
  args.append = &append;

  const std::span<const int64_t> tokens = shape_of(append.k, 2);
  read_slots(call, in["slots"], tokens, args.slots);

  auto batching = versioned<heedful_batching>();
  auto scales = versioned<heedful_scales>();
  in.read_fields({call, append.k, append.cu_seqlens_new, /*appends=*/true}, batching, scales);
  args.batching = &batching;
  args.scales = &scales;

  auto rotary = versioned<heedful_rotary>();
  if (given(in["rotary"])) args.rotary = &read_rotary(call, in["rotary"], tokens, tokens, rotary);

  call.run([&] { return heedful_append_kv(&args, call.execution()); });
  return none();
}

Object append_records(Arguments<kAppendRecords> in) {
  auto args = versioned<heedful_append_records_args>();
  Call call(in["records"], Role::kWritten, args.records, in["backend"]);
  call.require(in["latent"], Role::kInput, args.latent);
  call.add(in["rope"], Role::kInput, args.rope);
  read_slots(call, in["slots"], shape_of(args.latent, 1), args.slots);
  in.read_fields({call, args.latent, {}}, args);
  call.run([&] { return heedful_append_records(&args, call.execution()); });
  return none();
}

Object apply_rotary(Arguments<kApplyRotary> in) {
  auto args = versioned<heedful_apply_rotary_args>();
  Call call(in["x"], Role::kInput, args.x, in["backend"]);
  auto rotary = versioned<heedful_rotary>();
  const std::span<const int64_t> tokens = shape_of(args.x, 2);
  args.rotary = &read_rotary(call, in["rotary"], tokens, tokens, rotary);
  call.add_indices(in["positions"], args.positions, tokens);
  call.add_output(in["out"], args.x.dtype, shape_of(args.x), args.out);

  call.allocate_results();
  call.run([&] { return heedful_apply_rotary(&args, call.execution()); });
  return call.result(args.out);
}

Object merge_states(Arguments<kMerge> in) {
  const Py_ssize_t count = PyTuple_Size(in["outs"].value);
  if (count == 0) raise(PyExc_ValueError, "outs: got no states; expected at least one");
  if (PyTuple_Size(in["lses"].value) != count) {
    raise(PyExc_ValueError, "lses: got ", PyTuple_Size(in["lses"].value), " arrays; expected ", count,
          ", one for each of outs");
  }

  const auto size = static_cast<size_t>(count);
  std::vector<std::string> names;
  names.reserve(2 * size);  // the call keeps pointers to them
  const auto state = [&](Argument states, size_t index) -> Argument {
    names.push_back(core::concat(states.name, "[", index, "]"));
    return {names.back().c_str(), PyTuple_GetItem(states.value, static_cast<Py_ssize_t>(index))};
  };
  std::vector<heedful_tensor> outs(size);
  std::vector<heedful_tensor> lses(size);
  Call call(state(in["outs"], 0), Role::kInput, outs[0], in["backend"]);
  for (size_t index = 1; index < size; ++index) call.require(state(in["outs"], index), Role::kInput, outs[index]);
  for (size_t index = 0; index < size; ++index)
    call.require(state(in["lses"], index), Role::kInput, lses[index], "float32");

  auto args = versioned<heedful_merge_states_args>();
  args.count = count;
  args.outs = outs.data();
  args.lses = lses.data();
  const Outputs outputs(call, in, outs[0].dtype, shape_of(outs[0]), args.out, args.lse);

  call.allocate_results();
  call.run([&] { return heedful_merge_states(&args, call.execution()); });
  return outputs.result(call);
}

}  // namespace heedful::python

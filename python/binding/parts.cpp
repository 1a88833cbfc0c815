// The parts of a step, on their own.
#include <array>
#include <string>
#include <vector>

#include "binding/call.hpp"
#include "binding/operations.hpp"
#include "binding/options.hpp"

namespace heedful::python {

Object append_kv(const AppendArguments& in) {
  auto args = versioned<heedful_append_kv_args>();
  Call call({"k_cache", in.k_cache}, Role::kWritten, args.k_cache, in.backend);
  call.require({"v_cache", in.v_cache}, Role::kWritten, args.v_cache);

  auto append = versioned<heedful_append>();
  call.omit_prefix("append.");
  call.require({"k", in.k}, Role::kInput, append.k);
  call.require({"v", in.v}, Role::kInput, append.v);
  call.add_indices({"cu_seqlens_new", in.cu_seqlens_new}, append.cu_seqlens_new);
  args.append = &append;

  const std::span<const int64_t> tokens = shape_of(append.k, 2);
  // Tokens must not share a slot, so a plain int names the slot of a single token.
  constexpr std::array<int64_t, HEEDFUL_MAX_RANK> kOnes = {1, 1, 1, 1, 1};
  call.add_indices({"slots", in.slots}, args.slots, std::span(kOnes).first(tokens.size()));

  auto batching = versioned<heedful_batching>();
  const std::array one_per_sequence = {batch_of(append.k, append.cu_seqlens_new)};
  call.add_indices({"seqlens_k", in.seqlens_k}, batching.seqlens_k, one_per_sequence);
  call.add_indices({"cu_seqlens_k", in.cu_seqlens_k}, batching.cu_seqlens_k);
  read_cache_rows(call, in.cache_rows, one_per_sequence[0], true, batching.cache_rows);
  call.add_indices({"page_table", in.page_table}, batching.page_table);
  if (given(in.seqlens_k) || given(in.cu_seqlens_k) || given(in.cache_rows) || given(in.page_table)) {
    args.batching = &batching;
  }

  auto scales = versioned<heedful_scales>();
  call.add_factor({"k_scale", in.k_scale}, scales.k_scale);
  call.add_factor({"v_scale", in.v_scale}, scales.v_scale);
  args.scales = &scales;

  auto rotary = versioned<heedful_rotary>();
  if (given(in.rotary)) args.rotary = &read_rotary(call, in.rotary, tokens, tokens, rotary);

  call.run([&] { return heedful_append_kv(&args, call.execution()); });
  return none();
}

Object apply_rotary(const RotaryArguments& in) {
  auto args = versioned<heedful_apply_rotary_args>();
  Call call({"x", in.x}, Role::kInput, args.x, in.backend);
  auto rotary = versioned<heedful_rotary>();
  const std::span<const int64_t> tokens = shape_of(args.x, 2);
  args.rotary = &read_rotary(call, in.rotary, tokens, tokens, rotary);
  call.add_indices({"positions", in.positions}, args.positions, tokens);
  call.add_output({"out", in.out}, args.x.dtype, shape_of(args.x), args.out);

  call.allocate_results();
  call.run([&] { return heedful_apply_rotary(&args, call.execution()); });
  return call.result(args.out);
}

Object merge_states(const MergeArguments& in) {
  const Py_ssize_t count = PyTuple_Size(in.outs);
  if (count == 0) raise(PyExc_ValueError, "outs: got no states; expected at least one");
  if (PyTuple_Size(in.lses) != count) {
    raise(PyExc_ValueError, "lses: got ", PyTuple_Size(in.lses), " arrays; expected ", count, ", one for each of outs");
  }

  const auto size = static_cast<size_t>(count);
  std::vector<std::string> names;
  names.reserve(2 * size);  // the call keeps pointers to them
  const auto part = [&](const char* name, PyObject* parts, size_t index) -> Argument {
    names.push_back(core::concat(name, "[", index, "]"));
    return {names.back().c_str(), PyTuple_GetItem(parts, static_cast<Py_ssize_t>(index))};
  };
  std::vector<heedful_tensor> outs(size);
  std::vector<heedful_tensor> lses(size);
  Call call(part("outs", in.outs, 0), Role::kInput, outs[0], in.backend);
  for (size_t index = 1; index < size; ++index) call.require(part("outs", in.outs, index), Role::kInput, outs[index]);
  for (size_t index = 0; index < size; ++index)
    call.require(part("lses", in.lses, index), Role::kInput, lses[index], "float32");

  auto args = versioned<heedful_merge_states_args>();
  args.count = count;
  args.outs = outs.data();
  args.lses = lses.data();
  const Outputs outputs(call, {in.out, in.out_dtype, in.lse, in.return_lse}, outs[0].dtype, shape_of(outs[0]), args.out,
                        args.lse);

  call.allocate_results();
  call.run([&] { return heedful_merge_states(&args, call.execution()); });
  return outputs.result(call);
}

}  // namespace heedful::python

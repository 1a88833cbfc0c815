// What attention and mla_decode share: their common arguments, and running, explaining and planning a call.
#pragma once

#include <cstring>
#include <span>

#include "binding/call.hpp"
#include "binding/operations.hpp"
#include "binding/options.hpp"
#include "binding/sparsity.hpp"

namespace heedful::python {

// A heedful.Plan keeps its work list in the array `_memory`, and the C ABI's struct in the bytes `_state`.
struct PlanFields {
  PyObject* const memory = PyUnicode_InternFromString("_memory");
  PyObject* const state = PyUnicode_InternFromString("_state");
};

inline const PlanFields& plan_fields() {
  static const PlanFields fields;
  return fields;
}

// Holds the structs of the C ABI, which point at one another. `Abi` names the operation, its struct of arguments, the
// field for its keys, and its functions.
template <class Abi>
class PlannedCall {
 public:
  PlannedCall(const PlannedCall&) = delete;
  PlannedCall& operator=(const PlannedCall&) = delete;

  Object attend() {
    read_plan();
    // Asking first means that a bad call fails before its output, which may be huge, is allocated.
    size_t bytes = 0;
    call_.ask([&] { return Abi::kWorkspace(&args_, call_.execution(), &bytes); });
    call_.allocate_results();
    if (!given(in_["workspace"])) call_.allocate_workspace(bytes);
    call_.allow_interrupts(queries_, max_keys(args_.*Abi::kKeys));
    call_.run([&] { return Abi::kRun(&args_, call_.execution()); });
    return outputs_.result(call_);
  }

  Object explain() {
    read_plan();
    const heedful_explanation explanation = ask_explanation();
    return Object::adopt(Py_BuildValue("ssnn", explanation.backend, explanation.kernel,
                                       static_cast<Py_ssize_t>(explanation.workspace_bytes),
                                       static_cast<Py_ssize_t>(explanation.plan_bytes)));
  }

  Object update_plan() {
    const size_t bytes = ask_explanation().plan_bytes;
    Object memory = Object::adopt(PyObject_GetAttr(in_["plan"].value, plan_fields().memory));
    if (!given(memory.get())) memory = call_.allocate_bytes(bytes);
    locate_plan(memory);
    call_.launch([&] { return Abi::kUpdatePlan(&args_, call_.execution(), &plan_); });
    const Object state = Object::adopt(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&plan_), sizeof(plan_)));
    if (PyObject_SetAttr(in_["plan"].value, plan_fields().memory, memory.get()) != 0 ||
        PyObject_SetAttr(in_["plan"].value, plan_fields().state, state.get()) != 0) {
      throw PythonError();
    }
    return none();
  }

 protected:
  using Args = typename Abi::Args;

  // The queries go to `slot`.
  PlannedCall(Argument queries, heedful_tensor Args::* slot, Arguments<Abi::kOperation> in, Placeholders placeholders)
      : call_(queries, Role::kInput, args_.*slot, in["backend"], placeholders), in_(in), queries_(args_.*slot) {}

  // `like` has the output's shape and the queries' type.
  void read_outputs(const heedful_tensor& like) {
    const heedful_dtype dtype = default_output_type(like.dtype);
    outputs_ = {call_, in_, dtype, shape_of(like), args_.out, args_.lse};
  }

  // `groups` are the structs of options that only this operation has.
  void read_options(auto&... groups) {
    const Reading reading{call_, queries_, batching_.cu_seqlens_q, given(in_["append"])};
    in_.read_fields(reading, args_, batching_, scheduling_, groups...);
    args_.batching = &batching_;
    args_.scheduling = &scheduling_;
    args_.key_lists = read_key_lists(call_, in_["key_lists"], shape_of(queries_, 2), key_lists_);
    if (given(in_["workspace"])) call_.use_workspace(call_.bytes_of(in_["workspace"], Role::kWritten));
  }

  // One of the two arrays of `append`.
  struct NewTokens {
    const char* name;
    heedful_tensor& slot;
  };

  // `form` spells the pair, for messages.
  template <class Append>
  void read_append(const char* form, NewTokens first, NewTokens second, Append& append) {
    if (!given(in_["append"])) {
      if (!given(in_["cu_seqlens_new"])) return;
      raise(PyExc_ValueError, "cu_seqlens_new: it divides the appended keys, so it needs append=", form);
    }
    const Pair appended = to_pair(in_["append"], form);
    call_.require({first.name, appended[0].get()}, Role::kInput, first.slot);
    call_.add({second.name, appended[1].get()}, Role::kInput, second.slot);
    call_.add_indices(in_["cu_seqlens_new"], append.cu_seqlens_new);
    args_.append = &append;
  }

  // `keys` is the shape of the tokens that positions_k belongs to.
  void read_rotation(std::span<const int64_t> keys) {
    if (given(in_["rotary"])) args_.rotary = &read_rotary(call_, in_["rotary"], shape_of(queries_, 2), keys, rotary_);
  }

  Args args_ = versioned<Args>();
  Call call_;

 private:
  // Returns the most keys that the shapes allow one sequence.
  double max_keys(const heedful_tensor& keys) const {
    if (batching_.cu_seqlens_k.dtype != 0) return static_cast<double>(keys.shape[0]);
    const int64_t pages = batching_.page_table.dtype != 0 ? batching_.page_table.shape[1] : 1;
    return static_cast<double>(pages) * static_cast<double>(keys.shape[1]);
  }

  heedful_explanation ask_explanation() {
    auto explanation = versioned<heedful_explanation>();
    call_.ask([&] { return Abi::kExplain(&args_, call_.execution(), &explanation); });
    return explanation;
  }

  void read_plan() {
    if (!given(in_["plan"])) return;
    PyObject* state = PyObject_GetAttr(in_["plan"].value, plan_fields().state);
    const Object owner = state == nullptr ? none() : Object::adopt(state);
    if (!PyBytes_Check(owner.get()) || PyBytes_Size(owner.get()) != sizeof(plan_)) {
      raise_wrong_type(in_["plan"], "a heedful.Plan");
    }
    std::memcpy(&plan_, PyBytes_AsString(owner.get()), sizeof(plan_));
    locate_plan(Object::adopt(PyObject_GetAttr(in_["plan"].value, plan_fields().memory)));
    scheduling_.plan = &plan_;
  }

  void locate_plan(const Object& memory) {
    const std::span<std::byte> bytes = call_.bytes_of({"plan", memory.get()}, Role::kCache);
    plan_.data = bytes.data();
    plan_.bytes = bytes.size();
  }

  Arguments<Abi::kOperation> in_;
  const heedful_tensor& queries_;
  heedful_batching batching_ = versioned<heedful_batching>();
  heedful_key_lists key_lists_ = versioned<heedful_key_lists>();
  heedful_rotary rotary_ = versioned<heedful_rotary>();
  heedful_scheduling scheduling_ = versioned<heedful_scheduling>();
  heedful_plan plan_ = versioned<heedful_plan>();
  Outputs outputs_;
};

}  // namespace heedful::python

// attention, explain and update_plan, which take the same arguments.
#include <array>
#include <cstring>

#include "binding/call.hpp"
#include "binding/operations.hpp"
#include "binding/options.hpp"
#include "core/tensor.hpp"

namespace heedful::python {
namespace {

using Pair = std::array<Object, 2>;

Pair to_pair(Argument argument, const char* expected) {
  if (!PyTuple_Check(argument.value) && !PyList_Check(argument.value)) raise_wrong_type(argument, expected);
  const Py_ssize_t size = PySequence_Size(argument.value);
  if (size != 2) raise(PyExc_ValueError, argument.name, ": got ", size, " values; expected ", expected);
  return {Object::adopt(PySequence_GetItem(argument.value, 0)), Object::adopt(PySequence_GetItem(argument.value, 1))};
}

Role role_of_keys(const AttentionArguments& in) {
  if (given(in.append)) return Role::kWritten;
  const bool cached = given(in.page_table) || given(in.seqlens_k) || given(in.leftpad_k) || given(in.cache_rows);
  return cached ? Role::kCache : Role::kInput;
}

// A heedful.Plan keeps its work list in the array `_memory`, and the C ABI's struct in the bytes `_state`.
struct PlanFields {
  PyObject* const memory = PyUnicode_InternFromString("_memory");
  PyObject* const state = PyUnicode_InternFromString("_state");
};

const PlanFields& plan_fields() {
  static const PlanFields fields;
  return fields;
}

// The arguments of the C ABI, which point at one another.
class AttentionCall {
 public:
  explicit AttentionCall(const AttentionArguments& in)
      : call_({"q", in.q}, Role::kInput, args_.q, in.backend), outputs_(read_tensors(in)) {
    read_batching(in);
    read_masking(in);
    read_scoring(in);
    read_scales(in);
    read_append(in);
    if (given(in.rotary)) {
      args_.rotary = &read_rotary(call_, in.rotary, args_.q, given(in.append) ? append_.k : args_.k, rotary_);
    }
    read_scheduling(in);
    if (given(in.workspace)) call_.use_workspace(call_.bytes_of({"workspace", in.workspace}, Role::kWritten));
  }
  AttentionCall(const AttentionCall&) = delete;
  AttentionCall& operator=(const AttentionCall&) = delete;

  void read_plan(PyObject* plan) {
    if (!given(plan)) return;
    PyObject* state = PyObject_GetAttr(plan, plan_fields().state);
    const Object owner = state == nullptr ? none() : Object::adopt(state);
    if (!PyBytes_Check(owner.get()) || PyBytes_Size(owner.get()) != sizeof(plan_)) {
      raise_wrong_type({"plan", plan}, "a heedful.Plan");
    }
    std::memcpy(&plan_, PyBytes_AsString(owner.get()), sizeof(plan_));
    locate_plan(Object::adopt(PyObject_GetAttr(plan, plan_fields().memory)));
    scheduling_.plan = &plan_;
  }

  Object attend(bool has_workspace) {
    // Asking first means that a bad call fails before its output, which may be huge, is allocated.
    size_t bytes = 0;
    call_.ask([&] { return heedful_attention_workspace(&args_, call_.execution(), &bytes); });
    call_.allocate_results();
    if (!has_workspace) call_.allocate_workspace(bytes);
    call_.run([&] { return heedful_attention(&args_, call_.execution()); });
    return outputs_.result(call_);
  }

  heedful_explanation explain() {
    auto explanation = versioned<heedful_explanation>();
    call_.ask([&] { return heedful_attention_explain(&args_, call_.execution(), &explanation); });
    return explanation;
  }

  void update(PyObject* plan) {
    const size_t bytes = explain().plan_bytes;
    Object memory = Object::adopt(PyObject_GetAttr(plan, plan_fields().memory));
    if (!given(memory.get())) memory = call_.allocate_bytes(bytes);
    locate_plan(memory);
    call_.run([&] { return heedful_plan_update(&args_, call_.execution(), &plan_); });
    const Object state = Object::adopt(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&plan_), sizeof(plan_)));
    if (PyObject_SetAttr(plan, plan_fields().memory, memory.get()) != 0 ||
        PyObject_SetAttr(plan, plan_fields().state, state.get()) != 0) {
      throw PythonError();
    }
  }

 private:
  std::span<const int64_t> one_per_sequence() const { return {&batch_, 1}; }

  void locate_plan(const Object& memory) {
    const std::span<std::byte> bytes = call_.bytes_of({"plan", memory.get()}, Role::kCache);
    plan_.data = bytes.data();
    plan_.bytes = bytes.size();
  }

  void read_batching(const AttentionArguments& in) {
    call_.add_indices({"cu_seqlens_q", in.cu_seqlens_q}, batching_.cu_seqlens_q);
    call_.add_indices({"cu_seqlens_k", in.cu_seqlens_k}, batching_.cu_seqlens_k);
    batch_ = batch_of(args_.q, batching_.cu_seqlens_q);
    batching_.max_seqlen_q = to_optional_integer({"max_seqlen_q", in.max_seqlen_q});
    batching_.max_seqlen_k = to_optional_integer({"max_seqlen_k", in.max_seqlen_k});
    call_.add_indices({"seqlens_q", in.seqlens_q}, batching_.seqlens_q, one_per_sequence());
    call_.add_indices({"seqlens_k", in.seqlens_k}, batching_.seqlens_k, one_per_sequence());
    call_.add_indices({"leftpad_k", in.leftpad_k}, batching_.leftpad_k, one_per_sequence());
    call_.add_indices({"cache_rows", in.cache_rows}, batching_.cache_rows, one_per_sequence());
    call_.add_indices({"page_table", in.page_table}, batching_.page_table);
    args_.batching = &batching_;
  }

  void read_masking(const AttentionArguments& in) {
    masking_.causal = to_flag({"causal", in.causal}) ? 1 : 0;
    masking_.align = to_choice({"align", in.align}, {{"end", HEEDFUL_ALIGN_END}, {"start", HEEDFUL_ALIGN_START}});
    const Pair window = to_pair({"window", in.window}, "(left, right), each an int or None");
    masking_.window_left = to_optional_integer({"window", window[0].get()});
    masking_.window_right = to_optional_integer({"window", window[1].get()});
    masking_.sink_tokens = to_integer({"sink_tokens", in.sink_tokens});
    masking_.chunk = to_optional_integer({"chunk", in.chunk});
    call_.add({"mask", in.mask}, Role::kInput, masking_.mask);
    call_.add({"tree_mask", in.tree_mask}, Role::kInput, masking_.tree_mask);
    args_.masking = &masking_;
  }

  void read_scoring(const AttentionArguments& in) {
    scoring_.scale = to_optional_real({"scale", in.scale});
    scoring_.softcap = to_optional_real({"softcap", in.softcap});
    call_.add({"alibi_slopes", in.alibi_slopes}, Role::kInput, scoring_.alibi_slopes);
    call_.add({"bias", in.bias}, Role::kInput, scoring_.bias);
    call_.add({"sink_logits", in.sink_logits}, Role::kInput, scoring_.sink_logits);
    scoring_.accumulate = to_choice({"accumulate", in.accumulate},
                                    {{"fp32", HEEDFUL_ACCUMULATE_FP32}, {"fp16", HEEDFUL_ACCUMULATE_FP16}});
    args_.scoring = &scoring_;
  }

  void read_scales(const AttentionArguments& in) {
    call_.add_factor({"q_scale", in.q_scale}, scales_.q_scale);
    call_.add_factor({"k_scale", in.k_scale}, scales_.k_scale);
    call_.add_factor({"v_scale", in.v_scale}, scales_.v_scale);
    call_.add_factor({"out_scale", in.out_scale}, scales_.out_scale);
    args_.scales = &scales_;
  }

  void read_append(const AttentionArguments& in) {
    if (!given(in.append)) {
      if (!given(in.cu_seqlens_new)) return;
      raise(PyExc_ValueError, "cu_seqlens_new: it divides the appended keys, so it needs append=(k_new, v_new)");
    }
    const Pair appended = to_pair({"append", in.append}, "(k_new, v_new)");
    call_.require({"append.k", appended[0].get()}, Role::kInput, append_.k);
    call_.require({"append.v", appended[1].get()}, Role::kInput, append_.v);
    call_.add_indices({"cu_seqlens_new", in.cu_seqlens_new}, append_.cu_seqlens_new);
    args_.append = &append_;
  }

  void read_scheduling(const AttentionArguments& in) {
    const Argument splits{"splits", in.splits};
    const bool per_sequence = given(in.splits) && (PySequence_Check(in.splits) != 0 || Framework::of(in.splits));
    if (per_sequence) {
      call_.add_indices(splits, scheduling_.splits_per_sequence, one_per_sequence());
    } else {
      scheduling_.splits = to_optional_integer(splits);
    }
    scheduling_.batch_invariant = to_flag({"batch_invariant", in.batch_invariant}) ? 1 : 0;
    scheduling_.sm_margin = to_int32({"sm_margin", in.sm_margin});
    args_.scheduling = &scheduling_;
  }

  Outputs read_tensors(const AttentionArguments& in) {
    call_.require({"k", in.k}, role_of_keys(in), args_.k);
    call_.require({"v", in.v}, role_of_keys(in), args_.v);
    heedful_tensor like = args_.q;
    if (like.rank > 0 && args_.v.rank > 0) like.shape[like.rank - 1] = args_.v.shape[args_.v.rank - 1];
    const heedful_dtype dtype = core::is_fp8(static_cast<core::DType>(like.dtype)) ? HEEDFUL_BFLOAT16 : like.dtype;
    return {call_, {in.out, in.out_dtype, in.lse, in.return_lse}, dtype, shape_of(like), args_.out, args_.lse};
  }

  heedful_attention_args args_ = versioned<heedful_attention_args>();
  heedful_batching batching_ = versioned<heedful_batching>();
  heedful_masking masking_ = versioned<heedful_masking>();
  heedful_scoring scoring_ = versioned<heedful_scoring>();
  heedful_scales scales_ = versioned<heedful_scales>();
  heedful_append append_ = versioned<heedful_append>();
  heedful_rotary rotary_ = versioned<heedful_rotary>();
  heedful_scheduling scheduling_ = versioned<heedful_scheduling>();
  heedful_plan plan_ = versioned<heedful_plan>();
  int64_t batch_ = 0;
  Call call_;
  Outputs outputs_;
};

}  // namespace

Object attention(const AttentionArguments& arguments) {
  AttentionCall call(arguments);
  call.read_plan(arguments.plan);
  return call.attend(given(arguments.workspace));
}

Object explain(const AttentionArguments& arguments) {
  AttentionCall call(arguments);
  call.read_plan(arguments.plan);
  const heedful_explanation explanation = call.explain();
  return Object::adopt(Py_BuildValue("ssnn", explanation.backend, explanation.kernel,
                                     static_cast<Py_ssize_t>(explanation.workspace_bytes),
                                     static_cast<Py_ssize_t>(explanation.plan_bytes)));
}

Object update_plan(const AttentionArguments& arguments) {
  AttentionCall(arguments).update(arguments.plan);
  return none();
}

}  // namespace heedful::python

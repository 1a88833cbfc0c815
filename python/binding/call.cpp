#include "binding/call.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "binding/machine.hpp"
#include "binding/stand_ins.hpp"
#include "core/tensor.hpp"

namespace heedful::python {
namespace {

constexpr std::string_view kArrays = "a PyTorch, NumPy, CuPy or JAX array";
constexpr std::string_view kNeverCopied = " (a cache or an output is never copied)";
constexpr size_t kUsualOperands = 16;

int64_t padded_width(const heedful_tensor& tensor) {
  const int64_t step = core::kGpuRowAlignment / element_bytes(tensor.dtype);
  return (tensor.shape[tensor.rank - 1] + step - 1) / step * step;
}

// Lays the tensor out as rows of `width` elements, one after another.
void set_dense_strides(heedful_tensor& tensor, int64_t width) {
  int64_t stride = 1;
  for (int32_t axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    // A product this large is refused by its shape before any stride is used.
    if (__builtin_mul_overflow(stride, axis == tensor.rank - 1 ? width : tensor.shape[axis], &stride)) stride = 0;
  }
}

bool is_contiguous(const heedful_tensor& tensor) {
  int64_t stride = 1;
  for (int32_t axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 0) return true;
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

// Goes between [batch, heads, len, dim] and [batch, len, heads, dim].
heedful_tensor transposed(heedful_tensor tensor) {
  std::swap(tensor.shape[1], tensor.shape[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

Object transposed(const Object& array) { return call_method(array.get(), "transpose", "ii", 1, 2); }

bool same_shape_and_type(const heedful_tensor& a, const heedful_tensor& b) {
  return a.dtype == b.dtype && std::ranges::equal(shape_of(a), shape_of(b));
}

void require_writable(const char* name, const Framework& framework, const ArrayView& view) {
  if (view.writable) return;
  raise(PyExc_ValueError, name, ": this call writes to it, but ",
        text_of(attribute(framework.adapter(), "why_read_only").get()));
}

[[noreturn]] void raise_wrong_dtype(Argument array, std::string_view expected) {
  const Object dtype = Object::adopt(PyObject_Str(attribute(array.value, "dtype").get()));
  raise(PyExc_TypeError, array.name, ": got an array of ", text_of(dtype.get()), "; expected ", expected);
}

std::string without(std::string text, std::string_view part) {
  if (part.empty()) return text;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at)) text.erase(at, part.size());
  return text;
}

}  // namespace

Call::Call(Argument leader, Role role, heedful_tensor& slot, Argument backend, Placeholders placeholders)
    : leader_(&slot), placeholders_(placeholders) {
  operands_.reserve(kUsualOperands);
  PyObject* array = array_of_heads_first(leader.value);
  if (array == nullptr && placeholders == Placeholders::kTaken) array = array_of_placeholder(leader.value);
  framework_ = &framework_of({leader.name, array == nullptr ? leader.value : array}, kArrays);
  framework_->refuse_tracing(leader.name);
  require(leader, role, slot);
  execution_.backend = to_optional_text(backend);
}

const Framework& Call::framework_of(Argument array, std::string_view expected) const {
  const Framework* framework = Framework::of(array.value);
  if (framework == nullptr) raise_wrong_type(array, expected);
  // Another library's stream and allocator would know nothing of this launch.
  if (!operands_.empty() && on_gpu() && framework->adapter() != framework_->adapter()) {
    raise_wrong_type(array, core::concat("an array of the same library and GPU as ", operands_.front().name));
  }
  return *framework;
}

void Call::record(Operand operand, const ArrayView& view) {
  if (operand.role == Role::kWritten) require_writable(operand.name, *operand.framework, view);
  *operand.slot = view.tensor;
  Operand& recorded = operands_.emplace_back(std::move(operand));
  if (!view.whole_strides) {
    cure_layout(recorded, core::concat(recorded.name, ": its strides are not multiples of its element's size"));
  }
}

void Call::record_own(const char* name, Object array, const Framework& framework, heedful_tensor& slot) {
  const ArrayView view = framework.view({name, array.get()});
  record({name, Role::kInput, &slot, &framework, std::move(array), true}, view);
}

void Call::record_callers(Argument array, Role role, const Framework& framework, const ArrayView& view,
                          heedful_tensor& slot) {
  note_gradients(framework, array.value);
  if (!framework.is_negated(array.value)) {
    record({array.name, role, &slot, &framework, Object::share(array.value)}, view);
    return;
  }
  if (role != Role::kInput) {
    raise(PyExc_ValueError, array.name, ": got a lazily negated view; call resolve_neg() on it", kNeverCopied);
  }
  warn_of_copy(array.name, "it is a lazily negated view");
  record_own(array.name, call_method(array.value, "resolve_neg", nullptr), framework, slot);
}

void Call::record_heads_first(Argument array, Role role, heedful_tensor& slot, std::string_view types) {
  record_array(array, role, slot, types);
  if (slot.rank != 4)
    raise(PyExc_ValueError, array.name, ": got ", slot.rank, " axes; expected [batch, heads, len, dim]");
  slot = transposed(slot);
  operands_.back().heads_first = true;
}

// Its rows are padded as a copy's would be, so the library finds no fault with its layout.
void Call::record_placeholder(Argument placeholder, PyObject* like, heedful_tensor& slot) {
  const Argument model{placeholder.name, like};
  const Framework& framework = framework_of(model, kArrays);
  slot = read_placeholder(placeholder);
  slot.device = framework.view(model).tensor.device;
  // The library refuses any other size by the shape, and padding it could overflow.
  if (slot.rank > 0 && slot.shape[slot.rank - 1] <= core::kMaxTokens) set_dense_strides(slot, padded_width(slot));
  operands_.push_back({placeholder.name, Role::kCache, &slot, &framework, Object::share(like)});
}

void Call::note_gradients(const Framework& framework, PyObject* array) {
  if (framework.requires_grad(array)) requiring_grad_.push_back(Object::share(array));
}

bool Call::needs_gradients() const {
  return !requiring_grad_.empty() && call_function("torch", "is_grad_enabled", nullptr).get() == Py_True;
}

void Call::tell_autograd(const char* function) const {
  if (requiring_grad_.empty()) return;
  const Object targets = Object::adopt(PyDict_New());
  for (const Operand& operand : operands_) {
    const bool written = operand.role == Role::kWritten || operand.role == Role::kResult;
    if (written && PyDict_SetItemString(targets.get(), operand.name, operand.array.get()) != 0) throw PythonError();
  }
  const Object sources = Object::adopt(PyList_New(0));
  for (const Object& source : requiring_grad_) {
    if (PyList_Append(sources.get(), source.get()) != 0) throw PythonError();
  }
  call_function("heedful._frameworks.torch_gradients", function, "OO", targets.get(), sources.get());
}

void Call::require(Argument array, Role role, heedful_tensor& slot, std::string_view types) {
  if (PyObject* inner = array_of_heads_first(array.value)) {
    record_heads_first({array.name, inner}, role, slot, types);
  } else if (PyObject* like = placeholders_ == Placeholders::kTaken ? array_of_placeholder(array.value) : nullptr) {
    record_placeholder(array, like, slot);
  } else {
    record_array(array, role, slot, types);
  }
}

void Call::record_array(Argument array, Role role, heedful_tensor& slot, std::string_view types) {
  const Framework& framework = framework_of(array, kArrays);
  const ArrayView view = framework.view(array);
  if (view.tensor.dtype == HEEDFUL_INT64 || view.tensor.dtype == kOtherType) raise_wrong_dtype(array, types);
  record_callers(array, role, framework, view, slot);
}

void Call::read_indices(Argument indices, heedful_tensor& slot, Int64 int64) {
  const Framework* found = Framework::of(indices.value);
  const ArrayView view = found == nullptr ? ArrayView() : found->view(indices);
  const bool wide = view.tensor.dtype == HEEDFUL_INT64;
  const bool has_index_type = wide || view.tensor.dtype == HEEDFUL_INT32;
  // An array with no axes is one integer. It stays where it is only if reading it would wait for the GPU.
  const bool stays =
      view.tensor.rank > 0 || (on_gpu() && view.tensor.device.kind == HEEDFUL_DEVICE_CUDA && has_index_type);
  if (!stays) {
    record_own(indices.name, call_method(framework_->adapter(), "indices", "OOs", like(), indices.value, indices.name),
               *framework_, slot);
    return;
  }
  const Framework& framework = framework_of(indices, kArrays);
  if (!has_index_type) raise_wrong_dtype(indices, "int32 or int64");
  if (wide && int64 == Int64::kConverted) {
    record_own(indices.name, call_method(framework.adapter(), "to_int32", "(O)", indices.value), framework, slot);
  } else {
    record_callers(indices, Role::kInput, framework, view, slot);
  }
}

bool Call::add_indices(Argument indices, heedful_tensor& slot, std::span<const int64_t> shape, Int64 int64) {
  if (!given(indices.value)) return false;
  read_indices(indices, slot, int64);
  if (slot.rank > 0) return false;
  slot.rank = static_cast<int32_t>(shape.size());
  std::ranges::copy(shape, slot.shape);
  return true;
}

heedful_optional_real Call::read_real(Argument number) {
  if (const Framework* framework = given(number.value) ? Framework::of(number.value) : nullptr) {
    framework->view(number);  // for its refusals, such as that of a tangent
    note_gradients(*framework, number.value);
  }
  return to_optional_real(number);
}

void Call::add_factor(Argument factor, heedful_factor& slot) {
  if (!given(factor.value)) return;
  if (Framework::of(factor.value) == nullptr) {
    slot.number = to_optional_real(factor);
  } else {
    require(factor, Role::kInput, slot.tensor, "float32");
  }
}

void Call::add_output(Argument array, heedful_dtype dtype, std::span<const int64_t> shape, heedful_tensor& slot) {
  if (given(array.value)) {
    require(array, Role::kWritten, slot);
    return;
  }
  slot.device = leader_->device;
  slot.dtype = dtype;
  slot.rank = static_cast<int32_t>(shape.size());
  std::ranges::copy(shape, slot.shape);
  set_dense_strides(slot, shape.empty() ? 1 : shape.back());
  operands_.push_back({array.name, Role::kResult, &slot, framework_, Object(), true});
}

void Call::follow_leader(heedful_tensor& output) {
  if (!operands_.front().heads_first) return;
  Operand& result = *std::ranges::find(operands_, &output, &Operand::slot);
  if (result.role != Role::kResult) return;
  result.heads_first = true;
  if (!is_contiguous(transposed(*leader_))) return;
  heedful_tensor stored = transposed(output);
  set_dense_strides(stored, stored.shape[3]);
  output = transposed(stored);
}

// empty_like, which is the cheapest way to allocate, keeps the strides of a tensor that has no gaps.
Object Call::new_heads_first(const heedful_tensor& description) const {
  const bool gapless = is_contiguous(*leader_) || is_contiguous(transposed(*leader_));
  if (!operands_.front().padded && same_shape_and_type(description, *leader_) && gapless) {
    return framework_->empty_like(like());
  }
  const heedful_tensor stored = transposed(description);
  return is_contiguous(stored) ? framework_->empty(like(), stored) : transposed(framework_->empty(like(), description));
}

Object Call::new_contiguous(const heedful_tensor& description) const {
  const bool like_leader =
      !operands_.front().padded && same_shape_and_type(description, *leader_) && is_contiguous(*leader_);
  return like_leader ? framework_->empty_like(like()) : framework_->empty(like(), description);
}

void Call::allocate_results() {
  for (Operand& operand : operands_) {
    if (operand.role != Role::kResult) continue;
    operand.array = operand.heads_first ? new_heads_first(*operand.slot) : new_contiguous(*operand.slot);
    operand.slot->data = framework_->view({operand.name, operand.array.get()}).tensor.data;
  }
}

Object Call::result(const heedful_tensor& slot) const {
  return std::ranges::find(operands_, &slot, &Operand::slot)->array;
}

std::span<std::byte> Call::bytes_of(Argument array, Role role) {
  const Framework& framework = framework_of(array, kArrays);
  const ArrayView view = framework.view(array);
  const heedful_tensor& tensor = view.tensor;
  if (tensor.device.kind != leader_->device.kind || tensor.device.index != leader_->device.index) {
    raise(PyExc_ValueError, array.name, ": it is on another device than ", operands_.front().name);
  }
  if (!view.whole_strides || !is_contiguous(tensor)) {
    raise(PyExc_ValueError, array.name, ": got a strided array; expected a contiguous one");
  }
  if (role == Role::kWritten) require_writable(array.name, framework, view);
  int64_t bytes = view.element_bytes;
  for (const int64_t extent : shape_of(tensor)) bytes *= extent;
  return {static_cast<std::byte*>(tensor.data), static_cast<size_t>(bytes)};
}

void Call::use_workspace(std::span<std::byte> memory) {
  execution_.workspace = memory.data();
  execution_.workspace_bytes = memory.size();
}

void Call::allocate_workspace(size_t bytes) {
  if (bytes == 0) return;
  workspace_ = framework_->scratch(like(), leader_->device, bytes);
  use_workspace({static_cast<std::byte*>(workspace_.data), bytes});
}

Object Call::allocate_bytes(size_t bytes) const { return framework_->empty_bytes(like(), bytes); }

void Call::allow_interrupts(const heedful_tensor& queries, double max_keys) {
  // Watching for Ctrl-C costs a few system calls, and a call with fewer scores than this ends within milliseconds.
  constexpr double kMinWatchedScores = 1 << 18;
  double scores = max_keys;
  for (const int64_t extent : shape_of(queries, 1)) scores *= static_cast<double>(extent);
  interruptible_ = scores >= kMinWatchedScores;
}

bool Call::succeeded(heedful_status status) {
  if (status == HEEDFUL_OK) return true;
  // Python's `splits` stands for `splits_per_sequence` too.
  const std::string complaint = without(without(heedful_last_error(), omitted_prefix_), "_per_sequence");
  const std::string_view name = std::string_view(complaint).substr(0, complaint.find(':'));
  const auto operand = std::ranges::find_if(operands_, [&](const Operand& each) { return each.name == name; });
  const bool curable =
      status == HEEDFUL_INVALID_LAYOUT && operand != operands_.end() && !operand->padded && operand->slot->rank > 0;
  if (!curable) raise(exception_for(status), complaint);
  cure_layout(*operand, complaint);
  return false;
}

// Python shows each distinct warning once, so the text holds no shape, stride or address.
void Call::warn_of_copy(const char* name, const char* reason) {
  if (std::exchange(warned_, true)) return;
  const std::string warning = core::concat(name, ": ", reason, " (heedful copied it, which costs time)");
  constexpr int kCallersFrame = 2;
  if (PyErr_WarnEx(PyExc_UserWarning, warning.c_str(), kCallersFrame) != 0) throw PythonError();
}

// Replaces the operand by a contiguous array whose rows are aligned.
void Call::cure_layout(Operand& operand, std::string_view complaint) {
  if (operand.role != Role::kInput) raise(PyExc_ValueError, complaint, kNeverCopied);
  heedful_tensor& slot = *operand.slot;
  const int64_t width = padded_width(slot);
  operand.padded = true;
  operand.ours = true;
  set_dense_strides(slot, width);
  warn_of_copy(operand.name, "its rows are strided or misaligned");
  if (std::exchange(operand.heads_first, false)) operand.array = transposed(operand.array);
  operand.array = call_method(operand.framework->adapter(), "padded_copy", "OL", operand.array.get(),
                              static_cast<long long>(width));
  slot.data = operand.framework->view({operand.name, operand.array.get()}).tensor.data;
}

void Call::prepare_launch() {
  for (const Operand& operand : operands_) {
    if (operand.role == Role::kWritten) operand.framework->note_write(operand.array.get());
  }
  if (!on_gpu()) return;
  execution_.stream = framework_->current_stream(leader_->device);
  execution_.errors = error_record(leader_->device);
}

void Call::settle_launch() const {
  if (!on_gpu() || !framework_->settles_launches()) return;
  const Object temporaries = Object::adopt(PyList_New(0));
  const auto keep = [&](const Object& array) {
    if (array && PyList_Append(temporaries.get(), array.get()) != 0) throw PythonError();
  };
  keep(workspace_.array);
  for (const Operand& operand : operands_) {
    if (operand.ours) keep(operand.array);
  }
  call_method(framework_->adapter(), "settle", "iO", leader_->device.index, temporaries.get());
}

}  // namespace heedful::python

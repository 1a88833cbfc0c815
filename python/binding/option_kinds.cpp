#include "binding/option_kinds.hpp"

namespace heedful::python {
namespace {

bool has_axes(Argument argument) {
  const Framework* framework = Framework::of(argument.value);
  return framework == nullptr ? PySequence_Check(argument.value) != 0 : framework->view(argument).tensor.rank > 0;
}

}  // namespace

void read_window(const Reading& /*reading*/, Argument in, heedful_optional_int& left, heedful_optional_int& right) {
  if (!given(in)) return;
  const bool plain = PyTuple_CheckExact(in.value) && PyTuple_Size(in.value) == 2;
  const Object bounds = plain ? Object::share(in.value) : converted("window_bounds", in);
  left = to_optional_integer({in.name, PyTuple_GetItem(bounds.get(), 0)});
  right = to_optional_integer({in.name, PyTuple_GetItem(bounds.get(), 1)});
}

void read_cache_rows(const Reading& reading, Argument in, heedful_tensor& field) {
  const int64_t batch = reading.batch();
  const bool shared = reading.call.add_indices(in, field, {&batch, 1});
  if (shared && reading.appends && batch > 1) {
    raise(PyExc_ValueError, in.name, ": got one row for ", batch,
          " sequences, which would append over one another; give each a row of its own");
  }
}

void read_cache_format(const Reading& /*reading*/, Argument in, int64_t& field) {
  if (!given(in)) return;
  field = to_choice(in, {{"deepseek_v3.2", HEEDFUL_CACHE_DEEPSEEK_V3_2}, {"deepseek_v4", HEEDFUL_CACHE_DEEPSEEK_V4}});
}

void read_splits(const Reading& reading, Argument in, heedful_optional_int& all, heedful_tensor& per_sequence) {
  if (given(in) && has_axes(in)) {
    kind::kPerSequence.read(reading, in, per_sequence);
  } else {
    all = to_optional_integer(in);
  }
}

}  // namespace heedful::python

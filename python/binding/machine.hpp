// This build and this machine, and the GPUs' records of bad index data.
#pragma once

#include "binding/object.hpp"

namespace heedful::python {

// The record of the GPU's current context.
heedful_error_record* error_record(heedful_device gpu);

Object check_errors();
// Waits for a GPU, and leaves its record alone.
Object wait_for_gpu(PyObject* gpu);

Object version();
Object backends();
Object devices();
Object set_cpu_threads(PyObject* threads);

}  // namespace heedful::python

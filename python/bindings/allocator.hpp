// A framework's empty(), empty_like() and empty_rows_like(), without a Python frame or the library's argument parser.
// Those take longer than the allocation itself.
#pragma once

#include "object.hpp"

namespace sf::python {

// Returns the three functions for (array_types, on_cpu, on_gpu, gpu_count, current_gpu, dtypes, general):
//
//     array_types   the exact types that may take this path; they also need DLPack's C exchange table
//     on_cpu        allocates (shape, strides, dtype), all of which it gets as plain values; may be None
//     on_gpu        the same on GPU number current_gpu(), which is only asked if gpu_count() is over 1
//     dtypes        by name
//     general       three functions with the same results, for whatever is left
Object make_allocators(PyObject* arguments);

}  // namespace sf::python

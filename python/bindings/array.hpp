// Borrows a Python array as a DLTensor.
#pragma once

#include <dlpack/dlpack.h>

#include <vector>

#include "object.hpp"

namespace sf::python {

// Fills in `tensor` if DLPack's C exchange table can. It says nothing of a lazily negated or conjugated view.
bool describe(PyObject* array, DLTensor& tensor);

// Borrows the arrays of one call from a seqfuse.frameworks.Framework. The caller keeps them alive.
class Borrower {
 public:
  explicit Borrower(PyObject* framework);

  PyObject* framework() const { return framework_; }

  // Uses the exchange table where that loses nothing, and framework.export(array, name, written) elsewhere.
  void borrow(PyObject* array, const char* name, bool written, DLTensor& tensor);

  // The same for an array that the framework has just allocated.
  void borrow_fresh(PyObject* array, const char* name, DLTensor& tensor);

 private:
  void borrow_exported(PyObject* array, const char* name, bool written, DLTensor& tensor);

  PyObject* framework_;
  Object is_negated_;
  std::vector<Object> capsules_;  // never consumed: their own destructors give the tensors back
};

}  // namespace sf::python

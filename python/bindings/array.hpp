// Borrows a Python array as a DLTensor.
#pragma once

#include <dlpack/dlpack.h>

#include "object.hpp"

namespace sf::python {

// A seqfuse.frameworks.Framework, with what is asked of it for every array looked up once.
struct Lender {
  explicit Lender(PyObject* given);

  PyObject* framework;
  Object is_negated;
};

class Array {
 public:
  // Uses DLPack's C exchange table where that loses nothing, and framework.export(array, name, written) elsewhere.
  // The caller keeps `array` alive.
  void borrow(PyObject* array, const char* name, bool written, const Lender& lender);

  const DLTensor* tensor() const { return &tensor_; }
  bool read_only() const { return read_only_; }

 private:
  bool borrow_from_table(PyObject* array, const Lender& lender);
  void unpack_capsule(const char* name);

  DLTensor tensor_{};
  bool read_only_ = false;
  Object capsule_;  // never consumed: its own destructor gives the tensor back
};

}  // namespace sf::python

// Borrows a Python array as a DLTensor.
#pragma once

#include <dlpack/dlpack.h>

#include "object.hpp"

namespace sf::python {

class Array {
 public:
  // Uses DLPack's C exchange table where the array's type has one and framework.is_plain(array), and
  // framework.export(array, name, written) elsewhere. The caller keeps `array` alive.
  void borrow(PyObject* array, const char* name, bool written, PyObject* framework);

  const DLTensor* tensor() const { return &tensor_; }
  bool read_only() const { return read_only_; }

 private:
  void unpack_capsule(const char* name);

  DLTensor tensor_{};
  bool read_only_ = false;
  Object capsule_;  // never consumed: its own destructor gives the tensor back
};

}  // namespace sf::python

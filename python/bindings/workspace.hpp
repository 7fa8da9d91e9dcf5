// One call's workspace, from its framework.
#pragma once

#include <seqfuse/core.h>

#include "array.hpp"

namespace sf::python {

// It is given back right after the launch, so the framework's allocator must reuse memory in the stream's order.
class Workspace {
 public:
  // Of the context's size and for its stream, on `device`, where the array `like` is.
  Workspace(Borrower& borrower, PyObject* like, DLDevice device, const sf_context& context);

  void* address() const { return address_; }

  // Call it once. It is no destructor, since a thread that ends at shutdown is unwound without the GIL.
  void give_back();

 private:
  Object memory_;   // an array, or the address as an integer
  Object release_;  // for the latter
  void* address_ = nullptr;
};

}  // namespace sf::python

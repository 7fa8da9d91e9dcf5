#include "workspace.hpp"

namespace sf::python {

Workspace::Workspace(Borrower& borrower, PyObject* like, DLDevice device, const sf_context& context) {
  static PyObject* const raw_name = interned("raw_allocator");
  static PyObject* const array_name = interned("workspace");
  const Object size = owned(PyLong_FromSize_t(context.workspace_bytes));
  const Object raw = device.device_type == kDLCUDA ? owned(PyObject_GetAttr(borrower.framework(), raw_name)) : none();
  const auto function = [&](int index) { return PyTuple_GetItem(raw.get(), index); };
  if (raw.get() != Py_None && integer_from(function(0)) == device.device_id) {
    const Object stream = owned(PyLong_FromVoidPtr(context.stream));
    memory_ = owned(PyObject_CallFunctionObjArgs(function(1), size.get(), stream.get(), nullptr));
    release_.reset(Py_NewRef(function(2)));
    address_ = PyLong_AsVoidPtr(memory_.get());
    return;
  }
  memory_ = call_method(borrower.framework(), array_name, like, size.get());
  DLTensor tensor;
  borrower.borrow_fresh(memory_.get(), "workspace", tensor);
  address_ = static_cast<char*>(tensor.data) + tensor.byte_offset;
}

void Workspace::give_back() {
  if (release_) owned(PyObject_CallFunctionObjArgs(release_.get(), memory_.get(), nullptr));
}

}  // namespace sf::python

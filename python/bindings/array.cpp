#include "array.hpp"

#include <cstdint>

namespace sf::python {
namespace {

// Two structs of DLPack's stable ABI, major version 1, which distributions' older dlpack.h files lack.
struct VersionedTensor {
  static constexpr uint64_t kReadOnly = 1;

  uint32_t major, minor;
  void* manager;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  DLTensor tensor;
};

struct ExchangeTable {
  uint32_t major, minor;
  const ExchangeTable* older;
  void* unused[3];
  int (*borrow)(void* array, DLTensor* tensor);
};

const ExchangeTable* find_exchange_table(PyObject* type) {
  static PyObject* const attribute = interned("__dlpack_c_exchange_api__");
  const Object capsule(PyObject_GetAttr(type, attribute));
  const auto* table =
      static_cast<const ExchangeTable*>(capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  while (table != nullptr && table->major != 1) table = table->older;
  return table != nullptr && table->borrow != nullptr ? table : nullptr;
}

// Tables live as long as the process. The two latest types are remembered, since a layer's call alternates between
// tensors and parameters; each is held, so that its address cannot pass to another type.
const ExchangeTable* exchange_table(PyObject* array) {
  struct Known {
    PyObject* type;
    const ExchangeTable* table;
  };
  static Known known[2];
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(array));
  for (const Known& each : known) {
    if (each.type == type) return each.table;
  }
  const ExchangeTable* table = find_exchange_table(type);
  PyObject* dropped = known[1].type;
  known[1] = known[0];
  known[0] = {Py_NewRef(type), table};
  Py_XDECREF(dropped);
  return table;
}

}  // namespace

bool describe(PyObject* array, DLTensor& tensor) {
  const ExchangeTable* table = exchange_table(array);
  if (table == nullptr) return false;
  if (table->borrow(array, &tensor) == 0) return true;
  PyErr_Clear();  // export() fails too, and with a message that names the argument
  return false;
}

Borrower::Borrower(PyObject* framework) : framework_(framework) {
  static PyObject* const name = interned("is_negated");
  is_negated_ = owned(PyObject_GetAttr(framework, name));
}

void Borrower::borrow(PyObject* array, const char* name, bool written, DLTensor& tensor) {
  if (is_negated_.get() != Py_None && exchange_table(array) != nullptr) {
    const Object negated(PyObject_CallFunctionObjArgs(is_negated_.get(), array, nullptr));
    if (negated.get() == Py_False && describe(array, tensor) && tensor.dtype.code != kDLComplex) return;
    PyErr_Clear();
  }
  borrow_exported(array, name, written, tensor);
}

void Borrower::borrow_fresh(PyObject* array, const char* name, DLTensor& tensor) {
  if (is_negated_.get() == Py_None || !describe(array, tensor)) borrow_exported(array, name, /*written=*/true, tensor);
}

void Borrower::borrow_exported(PyObject* array, const char* name, bool written, DLTensor& tensor) {
  static PyObject* const method = interned("export");
  const Object argument = owned(PyUnicode_FromString(name));
  capsules_.push_back(call_method(framework_, method, array, argument.get(), written ? Py_True : Py_False));
  PyObject* capsule = capsules_.back().get();
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    tensor = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"))->dl_tensor;
    return;
  }
  const auto* managed = static_cast<const VersionedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (managed == nullptr || managed->major != 1) {
    raise(PyExc_TypeError, "%s: its __dlpack__ gave %R, expected a capsule of DLPack 0.x or 1.x", name, capsule);
  }
  if (written && (managed->flags & VersionedTensor::kReadOnly) != 0) {
    raise(PyExc_ValueError, "%s: got a read-only array, expected one that can be written", name);
  }
  tensor = managed->tensor;
}

}  // namespace sf::python

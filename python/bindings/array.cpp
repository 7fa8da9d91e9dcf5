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

Lender::Lender(PyObject* given) : framework(given) {
  static PyObject* const name = interned("is_negated");
  is_negated = owned(PyObject_GetAttr(given, name));
}

// DLPack has no word for a lazily negated or conjugated view, and an exchange table drops the flags.
bool Array::borrow_from_table(PyObject* array, const Lender& lender) {
  const ExchangeTable* table = lender.is_negated.get() != Py_None ? exchange_table(array) : nullptr;
  if (table == nullptr) return false;
  const Object negated(PyObject_CallFunctionObjArgs(lender.is_negated.get(), array, nullptr));
  if (negated.get() == Py_False && table->borrow(array, &tensor_) == 0) return tensor_.dtype.code != kDLComplex;
  PyErr_Clear();  // export() fails too, and with a message that names the argument
  return false;
}

void Array::borrow(PyObject* array, const char* name, bool written, const Lender& lender) {
  static PyObject* const export_name = interned("export");
  read_only_ = false;
  if (borrow_from_table(array, lender)) return;
  const Object argument = owned(PyUnicode_FromString(name));
  capsule_ = call_method(lender.framework, export_name, array, argument.get(), written ? Py_True : Py_False);
  unpack_capsule(name);
}

void Array::unpack_capsule(const char* name) {
  PyObject* capsule = capsule_.get();
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    tensor_ = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"))->dl_tensor;
    return;
  }
  const auto* managed = static_cast<const VersionedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (managed == nullptr || managed->major != 1) {
    raise(PyExc_TypeError, "%s: its __dlpack__ gave %R, expected a capsule of DLPack 0.x or 1.x", name, capsule);
  }
  tensor_ = managed->tensor;
  read_only_ = (managed->flags & VersionedTensor::kReadOnly) != 0;
}

}  // namespace sf::python

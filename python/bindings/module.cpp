// The module seqfuse._native: one function for each Entry, and the library's own few.
#include <seqfuse/core.h>

#include <deque>

#include "allocator.hpp"
#include "entry.hpp"

namespace sf::python {
namespace {

// `self` is a capsule that holds the Entry.
PyObject* call_entry(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return from_python(
      [&] { return call(*static_cast<const Entry*>(PyCapsule_GetPointer(self, nullptr)), arguments, count); });
}

PyObject* set_setting(PyObject* /*module*/, PyObject* arguments) {
  return from_python([&] {
    const char* name = nullptr;
    const char* value = nullptr;
    if (PyArg_ParseTuple(arguments, "ss", &name, &value) == 0) throw PythonError{};
    check(sf_set_setting(name, value));
    forget_plans();
    return none();
  });
}

PyObject* get_setting(PyObject* /*module*/, PyObject* arguments) {
  return from_python([&] {
    const char* name = nullptr;
    const char* value = nullptr;
    if (PyArg_ParseTuple(arguments, "s", &name) == 0) throw PythonError{};
    check(sf_get_setting(name, &value));
    return owned(PyUnicode_FromString(value));
  });
}

PyObject* observe(PyObject* /*module*/, PyObject* observer) {
  set_observer(observer);
  return none().release();
}

PyObject* divert(PyObject* /*module*/, PyObject* detour) {
  set_detour(detour);
  return none().release();
}

// The arguments are an entry's name, and then its own.
PyObject* work_of(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  return from_python([&] {
    if (count > 0 && PyUnicode_Check(arguments[0]) != 0) {
      for (const Entry* entry : Entry::all()) {
        if (PyUnicode_CompareWithASCIIString(arguments[0], entry->name) != 0) continue;
        return work(*entry, arguments + 1, count - 1);
      }
    }
    raise(PyExc_ValueError, "op: got %R, expected the name of an entry point", count > 0 ? arguments[0] : Py_None);
  });
}

PyObject* allocators(PyObject* /*module*/, PyObject* arguments) {
  return from_python([&] { return make_allocators(arguments); });
}

void add(PyObject* module, const char* name, const Object& value) {
  if (PyModule_AddObjectRef(module, name, value.get()) != 0) throw PythonError{};
}

Object create_module() {
  static PyMethodDef functions[] = {{"set_setting", set_setting, METH_VARARGS, nullptr},
                                    {"get_setting", get_setting, METH_VARARGS, nullptr},
                                    {"set_observer", observe, METH_O, nullptr},
                                    {"set_detour", divert, METH_O, nullptr},
                                    {"work_of", as_method(work_of), METH_FASTCALL, nullptr},
                                    {"allocators", allocators, METH_VARARGS, nullptr},
                                    {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "seqfuse._native", nullptr, -1, functions};
  static auto& entry_functions = *new std::deque<PyMethodDef>;

  Object module = owned(PyModule_Create(&definition));
  add(module.get(), "version", owned(PyUnicode_FromString(sf_version())));
  add(module.get(), "cpu_isas", owned(PyUnicode_FromString(sf_cpu_isas())));
  add(module.get(), "cuda_images", owned(PyUnicode_FromString(sf_cuda_images())));
  add(module.get(), "cuda_version", owned(PyUnicode_FromString(SEQFUSE_CUDA_VERSION)));
  add(module.get(), "cuda_archs", owned(PyUnicode_FromString(SEQFUSE_CUDA_ARCHS)));
  for (const Entry* entry : Entry::all()) {
    entry_functions.push_back({entry->name, as_method(call_entry), METH_FASTCALL, nullptr});
    const Object self = owned(PyCapsule_New(const_cast<Entry*>(entry), nullptr, nullptr));
    add(module.get(), entry->name, owned(PyCFunction_NewEx(&entry_functions.back(), self.get(), nullptr)));
  }
  return module;
}

}  // namespace
}  // namespace sf::python

// NOLINTNEXTLINE(bugprone-reserved-identifier): CPython derives this name from the module's.
PyMODINIT_FUNC PyInit__native() { return sf::python::from_python(sf::python::create_module); }

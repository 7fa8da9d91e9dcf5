// Ownership and errors for CPython's stable ABI.
#pragma once

#include <Python.h>

#include <memory>

namespace sf::python {

// Thrown when a Python exception has been set; caught where control returns to the interpreter.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};

using Object = std::unique_ptr<PyObject, Release>;

// Takes over a new reference from a call that returns null on failure.
inline Object owned(PyObject* object) {
  if (object == nullptr) throw PythonError{};
  return Object(object);
}

template <class... Args>
[[noreturn]] void raise(PyObject* type, const char* format, Args... args) {
  PyErr_Format(type, format, args...);
  throw PythonError{};
}

// A string that is looked up often, and kept for good.
inline PyObject* interned(const char* text) { return owned(PyUnicode_InternFromString(text)).release(); }

template <class... Args>
Object call_method(PyObject* object, PyObject* name, Args*... args) {
  return owned(PyObject_CallMethodObjArgs(object, name, args..., nullptr));
}

// Runs the body of a function that Python calls.
template <class Body>
PyObject* from_python(const Body& body) noexcept {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (...) {
    return PyErr_NoMemory();  // the only other thing that the binding's own code throws
  }
}

inline Object none() { return Object(Py_NewRef(Py_None)); }

}  // namespace sf::python

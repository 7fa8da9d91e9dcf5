// Ownership and errors for CPython's stable ABI.
#pragma once

#include <Python.h>

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>

namespace sf::python {

// Thrown when a Python exception has been set; caught where control returns to the interpreter.
struct PythonError {};

// Once the interpreter is shutting down, this thread may be unwinding without the GIL: see from_python().
struct Release {
  void operator()(PyObject* object) const {
    if (Py_IsInitialized() != 0) Py_DECREF(object);
  }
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

// Calls a function that takes nothing and returns an integer.
inline int64_t integer_from(PyObject* function) {
  const int64_t result = PyLong_AsLongLong(owned(PyObject_CallNoArgs(function)).get());
  if (result == -1 && PyErr_Occurred() != nullptr) throw PythonError{};
  return result;
}

// Runs the body of a function that Python calls.
//
// Before 3.14, CPython ends a daemon thread that wants the GIL during shutdown by unwinding its stack. Catching that
// aborts the process when the handler is left, so the thread stays there, asleep, as later releases would have it.
template <class Body>
PyObject* from_python(const Body& body) noexcept {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception&) {
    return PyErr_NoMemory();  // the only other thing that the binding's own code throws
  } catch (...) {
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

template <class Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

inline Object none() { return Object(Py_NewRef(Py_None)); }

}  // namespace sf::python

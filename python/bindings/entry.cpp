#include "entry.hpp"

#include <array>
#include <cstring>
#include <optional>
#include <string_view>

#include "array.hpp"

namespace sf::python {
namespace {

PyObject* current_observer = nullptr;

// One call's argument struct, and the Python objects that keep its tensors alive.
class Call {
 public:
  Call(const Entry& entry, PyObject* framework, PyObject* const* values)
      : entry_(entry), framework_(framework), values_(values) {
    store(0, entry.struct_size);
    for (size_t index = 0; index < entry.fields.size(); ++index) {
      if (values[index] != Py_None) read(index, values[index]);
    }
  }

  Object run() {
    sf_context context = make_context();
    sf_plan plan{.struct_size = sizeof plan};
    sf_status status = SF_OK;
    do {
      status = entry_.plan(args_.data(), &context, &plan);
    } while (status == SF_UNSUPPORTED_LAYOUT && copy_input(sf_last_error_argument()));
    check(status);

    Object checkpoints = checkpoints_index_ ? allocate_checkpoints(*checkpoints_index_, plan) : none();
    Object workspace;
    Array workspace_array;
    if (plan.workspace_bytes > 0) {
      static PyObject* const method = interned("workspace");
      workspace = call_method(framework_, method, values_[0], owned(PyLong_FromSize_t(plan.workspace_bytes)).get());
      workspace_array.borrow(workspace.get(), "workspace", /*written=*/true, framework_);
      context.workspace = static_cast<char*>(workspace_array.tensor()->data) + workspace_array.tensor()->byte_offset;
      context.workspace_bytes = plan.workspace_bytes;
    }

    PyThreadState* interpreter = PyEval_SaveThread();
    status = entry_.run(args_.data(), &context);
    PyEval_RestoreThread(interpreter);
    check(status);
    if (current_observer != nullptr) report(plan);
    return checkpoints;
  }

 private:
  template <class T>
  void store(size_t offset, T value) {
    std::memcpy(args_.data() + offset, static_cast<const void*>(&value), sizeof(int64_t));
  }

  void read(size_t index, PyObject* value) {
    const Field& field = entry_.fields[index];
    if (field.kind == Field::kInput || field.kind == Field::kOutput) {
      arrays_[index].borrow(value, field.name, field.kind == Field::kOutput, framework_);
      if (field.kind == Field::kOutput && arrays_[index].read_only()) {
        raise(PyExc_ValueError, "%s: got a read-only array, expected one that can be written", field.name);
      }
      store(field.offset, arrays_[index].tensor());
      return;
    }
    if (field.kind == Field::kCheckpoints) {
      if (value == Py_True) checkpoints_index_ = index;
      return;
    }
    if (field.kind == Field::kInteger) {
      store<int64_t>(field.offset, PyLong_AsLongLong(value));
    } else {
      store(field.offset, PyFloat_AsDouble(value));
    }
    if (PyErr_Occurred() != nullptr) {
      PyErr_Clear();
      const char* expected = field.kind == Field::kInteger ? "an integer or a bool" : "a number";
      raise(PyExc_TypeError, "%s: got %R, expected %s", field.name, value, expected);
    }
  }

  Object allocate_checkpoints(size_t index, const sf_plan& plan) {
    static PyObject* const method = interned("empty");
    static PyObject* const dtype = interned("float32");
    const Object shape = owned(Py_BuildValue("(L)", static_cast<long long>(plan.checkpoint_elements)));
    Object array = call_method(framework_, method, values_[0], shape.get(), dtype);
    arrays_[index].borrow(array.get(), entry_.fields[index].name, /*written=*/true, framework_);
    store(entry_.fields[index].offset, arrays_[index].tensor());
    return array;
  }

  sf_context make_context() const {
    static PyObject* const stream = interned("stream");
    static PyObject* const threads = interned("threads");
    sf_context context{.struct_size = sizeof context};
    const DLDevice device = arrays_[0].tensor()->device;
    if (device.device_type == kDLCUDA) {
      const Object index = owned(PyLong_FromLong(device.device_id));
      context.stream = PyLong_AsVoidPtr(call_method(framework_, stream, index.get()).get());
    } else {
      context.threads = PyLong_AsLongLong(call_method(framework_, threads).get());
    }
    if (PyErr_Occurred() != nullptr) throw PythonError{};
    return context;
  }

  // Replaces an input by a dense copy. False if `name` is no input, or is a copy already.
  bool copy_input(std::string_view name) {
    static PyObject* const method = interned("dense_copy");
    for (size_t index = 0; index < entry_.fields.size(); ++index) {
      const Field& field = entry_.fields[index];
      if (field.name != name || field.kind != Field::kInput || copies_[index]) continue;
      const Object op = owned(PyUnicode_FromString(entry_.name));
      const Object reason = owned(PyUnicode_FromString(sf_last_error()));
      copies_[index] = call_method(framework_, method, values_[index], op.get(), reason.get());
      read(index, copies_[index].get());
      return true;
    }
    return false;
  }

  void report(const sf_plan& plan) const {
    const Object observer(Py_NewRef(current_observer));
    const Object copied = owned(PyList_New(0));
    for (size_t index = 0; index < entry_.fields.size(); ++index) {
      if (!copies_[index]) continue;
      const Object name = owned(PyUnicode_FromString(entry_.fields[index].name));
      if (PyList_Append(copied.get(), name.get()) != 0) throw PythonError{};
    }
    owned(PyObject_CallFunction(observer.get(), "ssddnO", entry_.name, plan.kernel, plan.flops, plan.bytes,
                                static_cast<Py_ssize_t>(plan.workspace_bytes), copied.get()));
  }

  const Entry& entry_;
  PyObject* framework_;
  PyObject* const* values_;
  std::optional<size_t> checkpoints_index_;  // the field, if they are asked for
  alignas(int64_t) std::array<std::byte, (Entry::kMaxFields + 1) * sizeof(int64_t)> args_{};
  std::array<Object, Entry::kMaxFields> copies_;
  std::array<Array, Entry::kMaxFields> arrays_;
};

PyObject* exception_for(sf_status status) {
  switch (status) {
    case SF_INVALID_ARGUMENT:
    case SF_UNSUPPORTED_LAYOUT:
      return PyExc_ValueError;
    case SF_UNSUPPORTED:
      return PyExc_NotImplementedError;
    case SF_OUT_OF_MEMORY:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

}  // namespace

std::vector<const Entry*>& Entry::all() {
  static std::vector<const Entry*> entries;
  return entries;
}

Object call(const Entry& entry, PyObject* const* arguments, Py_ssize_t count) {
  const Py_ssize_t expected = std::ssize(entry.fields) + 1;
  if (count != expected) raise(PyExc_TypeError, "%s: got %zd arguments, expected %zd", entry.name, count, expected);
  static PyObject* const skip_name = interned("skip");
  if (const Object skip = owned(PyObject_GetAttr(arguments[0], skip_name)); skip.get() != Py_None) {
    const Object given = owned(PyTuple_New(count));
    PyTuple_SetItem(given.get(), 0, owned(PyUnicode_FromString(entry.name)).release());
    for (Py_ssize_t index = 1; index < count; ++index) PyTuple_SetItem(given.get(), index, Py_NewRef(arguments[index]));
    return owned(PyObject_CallObject(skip.get(), given.get()));
  }
  return Call(entry, arguments[0], arguments + 1).run();
}

void set_observer(PyObject* observer) {
  PyObject* previous = current_observer;
  current_observer = observer != Py_None ? Py_NewRef(observer) : nullptr;
  Py_XDECREF(previous);
}

void check(sf_status status) {
  if (status != SF_OK) raise(exception_for(status), "%s", sf_last_error());
}

}  // namespace sf::python

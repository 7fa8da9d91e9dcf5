#include "entry.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <concepts>
#include <cstring>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "array.hpp"
#include "workspace.hpp"

namespace sf::python {
namespace {

PyObject* current_observer = nullptr;
PyObject* current_detour = nullptr;

void replace(PyObject*& hook, PyObject* value) {
  PyObject* previous = hook;
  hook = value != Py_None ? Py_NewRef(value) : nullptr;
  Py_XDECREF(previous);
}

Object fields_by_name(const Entry& entry, PyObject* const* values) {
  Object fields = owned(PyDict_New());
  for (size_t index = 0; index < entry.fields.size(); ++index) {
    if (PyDict_SetItemString(fields.get(), entry.fields[index].name, values[index]) != 0) throw PythonError{};
  }
  return fields;
}

// Unlike Python's, NumPy's bool is no integer. Only a program that has imported NumPy can hold one.
bool is_numpy_bool(PyObject* value) {
  PyObject* numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
  if (numpy == nullptr || numpy == Py_None) return false;
  return PyObject_IsInstance(value, owned(PyObject_GetAttrString(numpy, "bool_")).get()) == 1;
}

// An int64_t or a double, as the struct holds it.
int64_t bits_of(const Field& field, PyObject* value) {
  const bool is_integer = field.kind == Field::kInteger;
  const int64_t bits = is_integer ? PyLong_AsLongLong(value) : std::bit_cast<int64_t>(PyFloat_AsDouble(value));
  if (bits >= 0 || PyErr_Occurred() == nullptr) return bits;  // both conversions fail with -1
  PyErr_Clear();
  if (is_integer && is_numpy_bool(value)) return PyObject_IsTrue(value);
  raise(PyExc_TypeError, "%s: got %R, expected %s", field.name, value,
        is_integer ? "an integer or a bool" : "a number");
}

// The values of an entry's fields, from the arguments after the framework.
class Values {
 public:
  Values(const Entry& entry, PyObject* const* arguments, Py_ssize_t count) {
    const Py_ssize_t expected = std::ssize(entry.fields);
    const bool has_runs = count - 1 < expected;
    Py_ssize_t found = 0;
    const auto add = [&](PyObject* value) { values_[std::min(found++, expected)] = value; };
    for (Py_ssize_t index = 1; index < count; ++index) {
      PyObject* given = arguments[index];
      if (has_runs && PyTuple_CheckExact(given)) {
        for (Py_ssize_t item = 0, size = PyTuple_Size(given); item < size; ++item) add(PyTuple_GetItem(given, item));
      } else {
        add(given);
      }
    }
    if (found != expected) raise(PyExc_TypeError, "%s: got %zd fields, expected %zd", entry.name, found, expected);
  }

  PyObject* const* data() const { return values_.data(); }

 private:
  std::array<PyObject*, Entry::kMaxFields + 1> values_;
};

// What a plan asked to be allocated. A model repeats its calls, and the library plans each one again when it runs it,
// so a call that resembles an earlier one skips its own plan. That is only a guess: the library checks both sizes.
struct Needs {
  uint64_t signature = 0;
  size_t workspace_bytes = 0;
  int64_t checkpoint_elements = 0;
};

std::array<Needs, 256> recent_needs;  // by signature; the GIL guards it

// One call's argument struct, and the Python objects that keep its tensors alive.
class Call {
 public:
  Call(const Entry& entry, PyObject* framework, PyObject* const* values)
      : entry_(entry), framework_(framework), borrower_(framework), values_(values) {
    std::memset(args_.data(), 0, entry.struct_size);
    store(0, entry.struct_size);
    sign(reinterpret_cast<uintptr_t>(&entry));
    for (size_t index = 0; index < entry.fields.size(); ++index) {
      if (values[index] != Py_None && !is_zero(index)) read(index, values[index]);
    }
  }

  Object run() {
    const sf_context context = make_context();
    sign(context.threads);
    const uint64_t signature = signature_;
    Needs& recent = recent_needs[(signature >> 32) % recent_needs.size()];
    if (recent.signature == signature && current_observer == nullptr) {
      const sf_status status = launch(recent, context);
      if (status == SF_OK) return std::move(checkpoints_);
      if (status != SF_INVALID_ARGUMENT && status != SF_UNSUPPORTED_LAYOUT) check(status);
      if (checkpoints_index_) store<const DLTensor*>(entry_.fields[*checkpoints_index_].offset, nullptr);
    }

    sf_plan plan{.struct_size = sizeof plan};
    const sf_status status = entry_.plan(args_.data(), &context, &plan);
    recent = status == SF_OK ? Needs{signature, plan.workspace_bytes, plan.checkpoint_elements} : Needs{};
    settle(status, context, plan);
    const Needs needs{signature, plan.workspace_bytes, plan.checkpoint_elements};
    if (current_observer == nullptr) {
      check(launch(needs, context));
    } else {
      launch_observed(plan, needs, context);
    }
    return std::move(checkpoints_);
  }

  Object work() {
    const sf_context context = make_context();
    sf_plan plan{.struct_size = sizeof plan};
    settle(entry_.plan(args_.data(), &context, &plan), context, plan);
    return owned(Py_BuildValue("dd", plan.flops, plan.bytes));
  }

 private:
  // Copies the inputs that a plan refuses for their layout and plans again. Raises whatever error is left.
  void settle(sf_status status, const sf_context& context, sf_plan& plan) {
    while (status == SF_UNSUPPORTED_LAYOUT && copy_input(sf_last_error_argument())) {
      status = entry_.plan(args_.data(), &context, &plan);
    }
    check(status);
  }

  sf_status launch(Needs needs, sf_context context) {
    if (checkpoints_index_) allocate_checkpoints(*checkpoints_index_, needs.checkpoint_elements);
    std::optional<Workspace> workspace;
    if (needs.workspace_bytes > 0) {
      context.workspace_bytes = needs.workspace_bytes;
      context.workspace = workspace.emplace(borrower_, values_[0], tensors_[0].device, context).address();
    }
    PyThreadState* interpreter = PyEval_SaveThread();
    const sf_status status = entry_.run(args_.data(), &context);
    PyEval_RestoreThread(interpreter);
    if (workspace) workspace->give_back();
    return status;
  }

  void sign(std::integral auto word) {
    signature_ = (std::rotl(signature_, 23) ^ static_cast<uint64_t>(word)) * 0x9e3779b97f4a7c15;
  }

  void sign(const DLTensor& tensor) {
    sign(std::bit_cast<uint64_t>(tensor.device));
    sign(std::bit_cast<uint32_t>(tensor.dtype));
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      sign(tensor.shape[axis]);
      if (tensor.strides != nullptr) sign(tensor.strides[axis]);
    }
  }

  template <class T>
  void store(size_t offset, T value) {
    std::memcpy(args_.data() + offset, static_cast<const void*>(&value), sizeof(int64_t));
  }

  bool is_zero(size_t index) const {
    return values_[index] == Py_False && entry_.fields[index].kind == Field::kInteger;
  }

  void read(size_t index, PyObject* value) {
    const Field& field = entry_.fields[index];
    sign(index);
    if (field.kind == Field::kInput || field.kind == Field::kOutput) {
      borrower_.borrow(value, field.name, field.kind == Field::kOutput, tensors_[index]);
      store(field.offset, &tensors_[index]);
      sign(tensors_[index]);
      return;
    }
    if (field.kind == Field::kCheckpoints) {
      if (value == Py_True) checkpoints_index_ = index;
      sign(checkpoints_index_.value_or(0));
      return;
    }
    const int64_t bits = bits_of(field, value);
    store(field.offset, bits);
    sign(bits);
  }

  void allocate_checkpoints(size_t index, int64_t elements) {
    static PyObject* const method = interned("checkpoints");
    checkpoints_ = call_method(framework_, method, values_[0], owned(PyLong_FromLongLong(elements)).get());
    borrower_.borrow_fresh(checkpoints_.get(), entry_.fields[index].name, tensors_[index]);
    store(entry_.fields[index].offset, &tensors_[index]);
  }

  sf_context make_context() const {
    static PyObject* const stream = interned("stream");
    static PyObject* const threads = interned("threads");
    sf_context context{.struct_size = sizeof context};
    const DLDevice device = values_[0] != Py_None ? tensors_[0].device : DLDevice{};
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
      if (field.name != name || field.kind != Field::kInput || copies_.contains(index)) continue;
      const Object op = owned(PyUnicode_FromString(entry_.name));
      const Object reason = owned(PyUnicode_FromString(sf_last_error()));
      copies_[index] = call_method(framework_, method, values_[index], op.get(), reason.get());
      read(index, copies_[index].get());
      return true;
    }
    return false;
  }

  // Launches the plan if the observer lets it.
  void launch_observed(const sf_plan& plan, Needs needs, const sf_context& context) {
    const Object observer(Py_NewRef(current_observer));
    const Object copied = owned(PyList_New(0));
    const Object fields = fields_by_name(entry_, values_);
    for (size_t index = 0; index < entry_.fields.size(); ++index) {
      const Object name = owned(PyUnicode_FromString(entry_.fields[index].name));
      if (copies_.contains(index) && PyList_Append(copied.get(), name.get()) != 0) throw PythonError{};
    }
    const Object finish = owned(
        PyObject_CallFunction(observer.get(), "sssddnOO", entry_.name, plan.kernel, plan.reason, plan.flops, plan.bytes,
                              static_cast<Py_ssize_t>(plan.workspace_bytes), copied.get(), fields.get()));
    if (finish.get() == Py_None) return;
    check(launch(needs, context));
    owned(PyObject_CallNoArgs(finish.get()));
  }

  const Entry& entry_;
  PyObject* framework_;
  Borrower borrower_;
  PyObject* const* values_;
  uint64_t signature_ = 0;  // a hash of everything but the arrays' addresses
  Object checkpoints_ = none();
  std::optional<size_t> checkpoints_index_;  // the field, if they are asked for
  alignas(int64_t) std::array<std::byte, (Entry::kMaxFields + 1) * sizeof(int64_t)> args_;
  std::array<DLTensor, Entry::kMaxFields> tensors_;  // by field, and unset for the others
  std::map<size_t, Object> copies_;                  // by field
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
  static auto& entries = *new std::vector<const Entry*>;
  return entries;
}

Object call(const Entry& entry, PyObject* const* arguments, Py_ssize_t count) {
  const Values values(entry, arguments, count);
  static PyObject* const shapes_only = interned("shapes_only");
  if (owned(PyObject_GetAttr(arguments[0], shapes_only)).get() == Py_True) return none();
  if (current_detour != nullptr) {
    const Object detour(Py_NewRef(current_detour));
    const Object fields = fields_by_name(entry, values.data());
    Object result = owned(PyObject_CallFunction(detour.get(), "sOO", entry.name, arguments[0], fields.get()));
    if (result.get() != Py_NotImplemented) return result;
  }
  return Call(entry, arguments[0], values.data()).run();
}

Object work(const Entry& entry, PyObject* const* arguments, Py_ssize_t count) {
  const Values values(entry, arguments, count);
  return Call(entry, arguments[0], values.data()).work();
}

void forget_plans() { recent_needs.fill({}); }

void set_observer(PyObject* observer) { replace(current_observer, observer); }

void set_detour(PyObject* detour) { replace(current_detour, detour); }

void check(sf_status status) {
  if (status != SF_OK) raise(exception_for(status), "%s", sf_last_error());
}

}  // namespace sf::python

#include "allocator.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "array.hpp"

namespace sf::python {
namespace {

constexpr int kMaxRank = 6;

struct Geometry {
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};

  void make_row_major() {
    uint64_t stride = 1;  // the allocator refuses a shape that makes this wrap
    for (int axis = rank - 1; axis >= 0; --axis) {
      strides[axis] = static_cast<int64_t>(stride);
      stride *= std::max<int64_t>(shape[axis], 1);
    }
  }

  // Whether the elements fill their span, in any order of the axes.
  bool is_dense() const {
    int64_t reach = 1;
    for (int left = static_cast<int>(std::ranges::count_if(shape, [](int64_t size) { return size > 1; })); left > 0;
         --left) {
      int axis = rank - 1;
      while (axis >= 0 && (shape[axis] == 1 || strides[axis] != reach)) --axis;
      if (axis < 0) return false;
      reach *= shape[axis];
    }
    return true;
  }

  // As the strides of a slice of a row-major array do.
  bool strides_fall() const {
    int64_t inner = 0;
    for (int axis = rank - 1; axis >= 0; --axis) {
      if (shape[axis] > 1 && strides[axis] <= inner) return false;
      if (shape[axis] > 1) inner = strides[axis];
    }
    return true;
  }
};

std::optional<Geometry> row_major(PyObject* shape) {
  if (PyTuple_Check(shape) == 0 || PyTuple_Size(shape) > kMaxRank) return std::nullopt;
  Geometry result{.rank = static_cast<int>(PyTuple_Size(shape))};
  for (int axis = 0; axis < result.rank; ++axis) {
    PyObject* size = PyTuple_GetItem(shape, axis);
    int overflows = 0;
    result.shape[axis] = PyLong_CheckExact(size) ? PyLong_AsLongLongAndOverflow(size, &overflows) : -1;
    if (result.shape[axis] < 0) return std::nullopt;
  }
  result.make_row_major();
  return result;
}

// Dense, in the memory order of `like`. Nothing where that order is in doubt.
std::optional<Geometry> in_order_of(const DLTensor& like) {
  if (like.ndim == 0 || like.ndim > kMaxRank || like.strides == nullptr) return std::nullopt;
  Geometry result{.rank = like.ndim};
  for (int axis = 0; axis < like.ndim; ++axis) {
    if (like.shape[axis] == 0) return std::nullopt;
    result.shape[axis] = like.shape[axis];
    result.strides[axis] = like.strides[axis];
  }
  if (result.is_dense()) return result;
  if (!result.strides_fall()) return std::nullopt;
  result.make_row_major();
  return result;
}

Object tuple_of(const std::array<int64_t, kMaxRank>& values, int count) {
  Object tuple = owned(PyTuple_New(count));
  for (int i = 0; i < count; ++i) PyTuple_SetItem(tuple.get(), i, owned(PyLong_FromLongLong(values[i])).release());
  return tuple;
}

using Arguments = std::span<PyObject* const>;

class Allocator {
 public:
  explicit Allocator(PyObject* arguments) : held_(Py_NewRef(arguments)) {
    if (PyArg_ParseTuple(arguments, "(OO)OOOOO!(OOO)", &types_[0], &types_[1], &on_cpu_, &on_gpu_, &gpu_count_,
                         &current_gpu_, &PyDict_Type, &dtypes_, &empty_, &empty_like_, &empty_rows_like_) == 0) {
      throw PythonError{};
    }
  }

  Object empty(Arguments given) {
    DLTensor like;
    PyObject* allocate = given.size() == 2 || given.size() == 3 ? allocator_for(given[0], like) : nullptr;
    const std::optional<Geometry> geometry = allocate != nullptr ? row_major(given[1]) : std::nullopt;
    if (!geometry) return call(empty_, given);
    if (given.size() == 2 || given[2] == Py_None) return make(allocate, *geometry, dtype_of(given[0]).get());
    PyObject* dtype = PyDict_GetItem(dtypes_, given[2]);
    return dtype != nullptr ? make(allocate, *geometry, dtype) : call(empty_, given);
  }

  template <bool kRows>
  Object empty_like(Arguments given) {
    DLTensor like;
    PyObject* allocate = given.size() == 1 ? allocator_for(given[0], like) : nullptr;
    std::optional<Geometry> geometry = allocate != nullptr ? in_order_of(like) : std::nullopt;
    if (!geometry) return call(kRows ? empty_rows_like_ : empty_like_, given);
    if (kRows && geometry->strides[geometry->rank - 1] != 1) geometry->make_row_major();
    return make(allocate, *geometry, dtype_of(given[0]).get());
  }

 private:
  // What allocates on the device of `array`, which is then described in `tensor`, or null.
  PyObject* allocator_for(PyObject* array, DLTensor& tensor) {
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(array));
    if ((type != types_[0] && type != types_[1]) || !describe(array, tensor)) return nullptr;
    if (tensor.device.device_type == kDLCPU) return on_cpu_ != Py_None ? on_cpu_ : nullptr;
    if (tensor.device.device_type != kDLCUDA || on_gpu_ == Py_None) return nullptr;
    if (gpus_ == 0) gpus_ = integer_from(gpu_count_);
    return gpus_ == 1 || integer_from(current_gpu_) == tensor.device.device_id ? on_gpu_ : nullptr;
  }

  static Object dtype_of(PyObject* array) {
    static PyObject* const name = interned("dtype");
    return owned(PyObject_GetAttr(array, name));
  }

  static Object make(PyObject* allocate, const Geometry& geometry, PyObject* dtype) {
    const Object shape = tuple_of(geometry.shape, geometry.rank);
    const Object strides = tuple_of(geometry.strides, geometry.rank);
    return owned(PyObject_CallFunctionObjArgs(allocate, shape.get(), strides.get(), dtype, nullptr));
  }

  static Object call(PyObject* function, Arguments given) {
    const Object tuple = owned(PyTuple_New(std::ssize(given)));
    for (Py_ssize_t i = 0; i < std::ssize(given); ++i) PyTuple_SetItem(tuple.get(), i, Py_NewRef(given[i]));
    return owned(PyObject_CallObject(function, tuple.get()));
  }

  Object held_;  // keeps all of the following alive
  std::array<PyObject*, 2> types_{};
  PyObject* on_cpu_ = nullptr;
  PyObject* on_gpu_ = nullptr;
  PyObject* gpu_count_ = nullptr;
  PyObject* current_gpu_ = nullptr;
  PyObject* dtypes_ = nullptr;
  PyObject* empty_ = nullptr;
  PyObject* empty_like_ = nullptr;
  PyObject* empty_rows_like_ = nullptr;
  int64_t gpus_ = 0;  // until a GPU is used
};

Allocator* allocator_in(PyObject* capsule) { return static_cast<Allocator*>(PyCapsule_GetPointer(capsule, nullptr)); }

template <Object (Allocator::*kMethod)(Arguments)>
PyObject* call_allocator(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return from_python([&] { return (allocator_in(self)->*kMethod)({arguments, static_cast<size_t>(count)}); });
}

}  // namespace

Object make_allocators(PyObject* arguments) {
  static PyMethodDef methods[] = {
      {"empty", as_method(call_allocator<&Allocator::empty>), METH_FASTCALL, nullptr},
      {"empty_like", as_method(call_allocator<&Allocator::empty_like<false>>), METH_FASTCALL, nullptr},
      {"empty_rows_like", as_method(call_allocator<&Allocator::empty_like<true>>), METH_FASTCALL, nullptr}};
  const Object self =
      owned(PyCapsule_New(new Allocator(arguments), nullptr, [](PyObject* capsule) { delete allocator_in(capsule); }));
  const auto function = [&](int index) { return owned(PyCFunction_NewEx(&methods[index], self.get(), nullptr)); };
  return owned(PyTuple_Pack(3, function(0).get(), function(1).get(), function(2).get()));
}

}  // namespace sf::python

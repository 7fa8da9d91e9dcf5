// C++17 conveniences over the C interface: exceptions, tensor views, and calls that fill in struct_size.
#ifndef SEQFUSE_CORE_HPP_
#define SEQFUSE_CORE_HPP_

#include <seqfuse/core.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace seqfuse {

class Error : public std::runtime_error {
 public:
  Error(sf_status status, std::string argument, const std::string& message)
      : std::runtime_error(message), status_(status), argument_(std::move(argument)) {}

  sf_status status() const noexcept { return status_; }

  // The field at fault, or "" if it is no single one.
  const std::string& argument() const noexcept { return argument_; }

 private:
  sf_status status_;
  std::string argument_;
};

// Throws if the C call that this thread has just made failed.
inline void check(sf_status status) {
  if (status != SF_OK) throw Error(status, sf_last_error_argument(), sf_last_error());
}

inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};
inline constexpr DLDataType kComplex64{kDLComplex, 64, 1};
inline constexpr DLDataType kInt32{kDLInt, 32, 1};
inline constexpr DLDataType kInt64{kDLInt, 64, 1};
inline constexpr DLDataType kBool{6, 8, 1};  // kDLBool, which older DLPack headers lack

// Describes memory that the caller owns, and converts to the pointer that an argument struct holds. That pointer is
// good until the view is destroyed, moved or assigned to.
class TensorView {
 public:
  // Strides are in elements; none stands for row-major order.
  TensorView(const void* data, DLDataType dtype, std::vector<int64_t> shape, std::vector<int64_t> strides = {},
             DLDevice device = {kDLCPU, 0})
      : shape_(std::move(shape)), strides_(std::move(strides)) {
    if (!strides_.empty() && strides_.size() != shape_.size()) {
      throw Error(SF_INVALID_ARGUMENT, "strides",
                  "strides: got " + std::to_string(strides_.size()) + " values, expected none or the shape's " +
                      std::to_string(shape_.size()));
    }
    tensor_.data = const_cast<void*>(data);  // DLPack has no read-only pointer
    tensor_.device = device;
    tensor_.ndim = static_cast<int32_t>(shape_.size());
    tensor_.dtype = dtype;
    tensor_.shape = shape_.data();
    tensor_.strides = strides_.empty() ? nullptr : strides_.data();
  }

  TensorView(const TensorView& other)
      : TensorView(other.tensor_.data, other.tensor_.dtype, other.shape_, other.strides_, other.tensor_.device) {}
  TensorView(TensorView&&) noexcept = default;
  TensorView& operator=(const TensorView& other) { return *this = TensorView(other); }
  TensorView& operator=(TensorView&&) noexcept = default;
  ~TensorView() = default;

  operator const DLTensor*() const& noexcept { return &tensor_; }  // NOLINT(google-explicit-constructor)
  operator const DLTensor*() const&& = delete;

 private:
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  DLTensor tensor_{};
};

// The pair of C functions that make an operator. seqfuse.hpp names one of these for each.
template <class Args, sf_status (*kPlan)(const Args*, const sf_context*, sf_plan*),
          sf_status (*kRun)(const Args*, const sf_context*)>
struct Operator {
  sf_plan plan(Args args, sf_context context = {}) const {
    sf_plan result{};
    check(kPlan(sized(args), sized(context), sized(result)));
    return result;
  }

  void run(Args args, sf_context context) const { check(kRun(sized(args), sized(context))); }

  // Plans and runs with a workspace from the heap, so it is only for tensors on the CPU.
  void run_on_cpu(const Args& args, int64_t threads = 0) const {
    sf_context context{};
    context.threads = threads;
    context.workspace_bytes = plan(args, context).workspace_bytes;
    const std::unique_ptr<std::byte[]> workspace(new std::byte[context.workspace_bytes]);
    context.workspace = workspace.get();
    run(args, context);
  }

 private:
  template <class Struct>
  static Struct* sized(Struct& value) {
    value.struct_size = sizeof value;
    return &value;
  }
};

}  // namespace seqfuse

#endif  // SEQFUSE_CORE_HPP_

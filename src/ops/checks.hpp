// What several operators' checks share, beyond core/expect.hpp.
#pragma once

#include <initializer_list>

#include "core/expect.hpp"

namespace sf {

inline constexpr std::initializer_list<DType> kFloats = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr std::initializer_list<DType> kIntegers = {DType::kInt32, DType::kInt64};

// Views an argument that has the device, dtype and shape of `model`.
Tensor view_like(const DLTensor* source, const char* name, const Tensor& model,
                 std::initializer_list<DType> dtypes = kFloats);

// The last axis of `tensor`, which messages call `what`, is 1 to `most` long.
void expect_last_size(const Tensor& tensor, const char* what, int64_t most);

// An output that is not simply the memory of one of `inputs`.
void expect_apart(const Tensor& output, std::initializer_list<const Tensor*> inputs);

}  // namespace sf

// The element types that operators know.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <string>

namespace sf {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kComplex64, kInt32, kInt64, kBool };

int64_t size_of(DType dtype);

// "f32", "bf16" and so on, as kernel names spell it.
const char* short_name(DType dtype);

std::optional<DType> from_dlpack(DLDataType dtype);

void append(std::string& text, DType dtype);

// Names any DLPack type, known or not, as NumPy and PyTorch do.
std::string describe(DLDataType dtype);

}  // namespace sf

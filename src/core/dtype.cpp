#include "core/dtype.hpp"

#include <iterator>

#include "core/text.hpp"

namespace sf {
namespace {

constexpr uint8_t kBoolCode = 6;  // kDLBool, which older DLPack headers lack

struct Entry {
  DLDataType dlpack;
  const char* short_name;
};

// In the order of DType.
constexpr Entry kEntries[] = {
    {{kDLFloat, 32, 1}, "f32"}, {{kDLFloat, 16, 1}, "f16"}, {{kDLBfloat, 16, 1}, "bf16"}, {{kDLComplex, 64, 1}, "c64"},
    {{kDLInt, 32, 1}, "i32"},   {{kDLInt, 64, 1}, "i64"},   {{kBoolCode, 8, 1}, "bool"},
};

const Entry& entry(DType dtype) { return kEntries[static_cast<size_t>(dtype)]; }

}  // namespace

int64_t size_of(DType dtype) { return entry(dtype).dlpack.bits / 8; }

const char* short_name(DType dtype) { return entry(dtype).short_name; }

std::optional<DType> from_dlpack(DLDataType dtype) {
  for (size_t i = 0; i < std::size(kEntries); ++i) {
    const DLDataType& known = kEntries[i].dlpack;
    if (dtype.code == known.code && dtype.bits == known.bits && dtype.lanes == 1) return static_cast<DType>(i);
  }
  return std::nullopt;
}

void append(std::string& text, DType dtype) { text += describe(entry(dtype).dlpack); }

std::string describe(DLDataType dtype) {
  // By DLDataTypeCode. Codes past bool are the 8-, 6- and 4-bit floats.
  constexpr const char* kKinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  if (dtype.code == kBoolCode) return "bool";
  const std::string scalar = concat(dtype.code < kBoolCode ? kKinds[dtype.code] : "float", dtype.bits);
  return dtype.lanes == 1 ? scalar : concat(scalar, "x", dtype.lanes);
}

}  // namespace sf

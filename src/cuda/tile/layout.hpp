// Where the elements of a 16-bit tile lie in shared memory. Plain arithmetic, so that the host can test it.
//
// A tile is a run of panels, each 64 columns (128 bytes) wide and aligned to 1,024 bytes. Within a row the 16-byte
// chunks are XORed with the row's number mod 8, which is the 128-byte swizzle of the copy engine and of wgmma.
#pragma once

#include <cstdint>

#include "core/integer.hpp"

namespace sf::cuda {

inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kSwizzleRows = 8;
inline constexpr int kSwizzleBytes = kSwizzleRows * kPanelRowBytes;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kMmaRows = 64;   // the rows of a warpgroup's accumulator
inline constexpr int kMmaDepth = 16;  // what one wgmma sums over

template <int kRows, int kColumns>
  requires(kRows % kSwizzleRows == 0 && kColumns % kMmaDepth == 0)
struct TileLayout {
  static constexpr int kPanels = (kColumns + kPanelColumns - 1) / kPanelColumns;  // the last may be partly used
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  // Before the swizzle. This is what a descriptor holds: the hardware swizzles the address bits itself.
  static SF_HOST_DEVICE constexpr uint32_t plain_offset(uint32_t row, uint32_t column) {
    return column / kPanelColumns * kPanelBytes + row * kPanelRowBytes + column % kPanelColumns * 2;
  }

  static SF_HOST_DEVICE constexpr uint32_t offset(uint32_t row, uint32_t column) {
    return plain_offset(row, column) ^ (row % kSwizzleRows * 16);
  }

  // A wgmma descriptor counts in units of 16 bytes. Its low word is the address and the distance between panels,
  // which only transposed operands use; its high word is the distance between groups of 8 rows, and the swizzle.
  static SF_HOST_DEVICE constexpr uint32_t descriptor_low(uint32_t address) {
    return (address & 0x3ffffU) / 16 + (uint32_t{kPanelBytes / 16} << 16);
  }
  static constexpr uint32_t kDescriptorHigh = kSwizzleBytes / 16 | 1U << 30;
};

}  // namespace sf::cuda

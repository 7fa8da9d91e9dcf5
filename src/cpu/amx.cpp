#include "cpu/amx.hpp"

#if defined(__x86_64__) && defined(__linux__)

#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

#include "cpu/prefetcher.hpp"

#define SF_AMX __attribute__((target("amx-tile,amx-bf16")))

namespace sf::cpu {
namespace {

constexpr int64_t kSide = Packed::kSide;
constexpr int kRowBytes = 64;
constexpr int64_t kPrefetchLines = 4;

// All eight tile registers at their full size.
struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes, kRowBytes};
  uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
};

constexpr TileShapes kTileShapes;

SF_AMX void acquire() { _tile_loadconfig(&kTileShapes); }
SF_AMX void release() { _tile_release(); }

// Up to 2 x 2 tiles of c, in registers 0 to 3, from those of a in 4 and 5 and of b in 6 and 7. The intrinsics take
// registers as literals.
template <bool kTall, bool kWide>
SF_AMX void multiply_block(Packed a, Packed b, Matrix c, const PackedProduct& product) {
  const int64_t pitch = c.pitch * int64_t{sizeof(float)};
  if (product.accumulate) {
    _tile_loadd(0, c[0], pitch);
    if constexpr (kWide) _tile_loadd(1, c[0] + kSide, pitch);
    if constexpr (kTall) _tile_loadd(2, c[kSide], pitch);
    if constexpr (kTall && kWide) _tile_loadd(3, c[kSide] + kSide, pitch);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t word = 0, left = product.depth; left > 0; word += Packed::kWords, left -= Packed::kDepth) {
    _tile_loadd(4, a.tiles[0] + word, kRowBytes);
    _tile_loadd(6, b.tiles[0] + word, kRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    if constexpr (kWide) _tile_loadd(7, b.tiles[1] + word, kRowBytes);
    if constexpr (kWide) _tile_dpbf16ps(1, 4, 7);
    if constexpr (kTall) _tile_loadd(5, a.tiles[1] + word, kRowBytes);
    if constexpr (kTall) _tile_dpbf16ps(2, 5, 6);
    if constexpr (kTall && kWide) _tile_dpbf16ps(3, 5, 7);
    if (product.prefetcher != nullptr) product.prefetcher->queue().fetch_for_later(kPrefetchLines);
  }
  _tile_stored(0, c[0], pitch);
  if constexpr (kWide) _tile_stored(1, c[0] + kSide, pitch);
  if constexpr (kTall) _tile_stored(2, c[kSide], pitch);
  if constexpr (kTall && kWide) _tile_stored(3, c[kSide] + kSide, pitch);
}

template <bool kTall>
SF_AMX void multiply_rows(Packed a, Packed b, Matrix c, const PackedProduct& product) {
  int64_t column = 0;
  for (; column + kSide < product.columns; column += 2 * kSide) {
    multiply_block<kTall, true>(a, b.from(column), c.from(0, column), product);
  }
  if (column < product.columns) multiply_block<kTall, false>(a, b.from(column), c.from(0, column), product);
}

SF_AMX void multiply(Packed a, Packed b, Matrix c, const PackedProduct& product) {
  int64_t row = 0;
  for (; row + kSide < product.rows; row += 2 * kSide) multiply_rows<true>(a.from(row), b, c.from(row), product);
  if (row < product.rows) multiply_rows<false>(a.from(row), b, c.from(row), product);
}

constexpr MatrixUnit kAmx{.name = "amx", .acquire = acquire, .release = release, .multiply = multiply};

}  // namespace

// The tile registers add 8 KB to a signal's frame, so Linux refuses if a thread has a signal stack too small for that.
const MatrixUnit* request_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0 ? &kAmx : nullptr;
}

}  // namespace sf::cpu

#else

const sf::cpu::MatrixUnit* sf::cpu::request_amx() { return nullptr; }

#endif

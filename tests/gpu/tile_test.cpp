// The PTX and tile layers on a Hopper GPU, alone and on integers, so that every result is exact.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <bit>
#include <random>
#include <vector>

#include "core/error.hpp"
#include "core/tensor.hpp"
#include "cuda/driver/api.hpp"
#include "cuda/driver/stream.hpp"
#include "tile_probe.hpp"

namespace sf::cuda {
namespace {

// The library never allocates, so its driver table lacks these calls.
template <class... Args>
void call_driver(const char* name, Args... args) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  check(reinterpret_cast<Result (*)(Args...)>(dlsym(driver, name))(args...), name);
}

template <class T>
class Buffer {
 public:
  explicit Buffer(std::vector<T> values) : host_(std::move(values)) {
    call_driver("cuMemAlloc_v2", &device_, bytes());
    call_driver("cuMemcpyHtoD_v2", device_, host_.data(), bytes());
  }
  ~Buffer() { call_driver("cuMemFree_v2", device_); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  T* data() const { return device_; }

  const std::vector<T>& download() {
    call_driver("cuMemcpyDtoH_v2", host_.data(), device_, bytes());
    return host_;
  }

 private:
  size_t bytes() const { return host_.size() * sizeof(T); }

  std::vector<T> host_;
  T* device_ = nullptr;
};

struct Matrix {
  int rows;
  int columns;
  std::vector<int> values = std::vector<int>(static_cast<size_t>(rows) * columns);

  int& operator()(int row, int column) { return values[row * columns + column]; }

  // Zero outside, as the copy engine reads it.
  int padded(int row, int column) const {
    return row >= 0 && row < rows && column < columns ? values[row * columns + column] : 0;
  }
};

template <class Element>
Matrix tabulate(int rows, int columns, const Element& element) {
  Matrix result{rows, columns};
  for (int i = 0; i < rows * columns; ++i) result.values[i] = element(i / columns, i % columns);
  return result;
}

template <class Left, class Right>
Matrix product(int columns, int depth, const Left& left, const Right& right) {
  return tabulate(64, columns, [&](int m, int n) {
    int sum = 0;
    for (int k = 0; k < depth; ++k) sum += left(m, k) * right(n, k);
    return sum;
  });
}

// Exact for the small integers used here.
uint16_t encode(int value, DType dtype) {
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == DType::kBFloat16 || value == 0) return bits >> 16;
  return (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10));
}

std::vector<uint16_t> encode(const Matrix& matrix, DType dtype) {
  std::vector<uint16_t> result(matrix.values.size());
  for (size_t i = 0; i < result.size(); ++i) result[i] = encode(matrix.values[i], dtype);
  return result;
}

// [warp][group of 8 columns][lane][upper pair, lower pair]
std::vector<float> as_fragments(const Matrix& matrix, int factor) {
  std::vector<float> result(matrix.values.size());
  for (int i = 0; i < std::ssize(result); ++i) {
    const int lane = i / 4 % 32;
    const int row = i / (16 * matrix.columns) * 16 + lane / 4 + i % 4 / 2 * 8;
    const int column = i / 128 % (matrix.columns / 8) * 8 + lane % 4 * 2 + i % 2;
    result[i] = static_cast<float>(factor * matrix.padded(row, column));
  }
  return result;
}

TensorMap map_of(const Matrix& matrix, void* data, DType dtype, int box_rows) {
  return tensor_map({.name = "probe",
                     .data = data,
                     .dtype = dtype,
                     .rank = 4,
                     .shape = {1, matrix.rows, 1, matrix.columns},
                     .strides = {0, matrix.columns, 0, 1}},
                    box_rows);
}

struct Case {
  DType dtype;
  int width;
};

class Tile : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    try {
      if (device(0).arch != 90) GTEST_SKIP() << "needs a Hopper GPU";
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

TEST_P(Tile, ProductsOfIntegersAreExact) {
  constexpr uint16_t kUntouched = 0xffff;
  constexpr int kFirstRow = -3;
  const auto [dtype, width] = GetParam();
  const Stream stream(device(0), nullptr);
  std::mt19937 random(width);
  const auto draw = [&](int, int) { return static_cast<int>(random() % 3) - 1; };
  // Both are smaller than their tiles on every side that the copy engine can pad.
  const Matrix a = tabulate(59, kProbeDepth - 8, draw);
  const Matrix b = tabulate(width - 1, kProbeDepth - 8, draw);

  const auto a_at = [&](int row, int column) { return a.padded(row + kFirstRow, column); };
  const auto b_at = [&](int row, int column) { return b.padded(row, column); };
  const Matrix s = product(width, kProbeDepth, a_at, b_at);
  const Matrix sb = product(
      kProbeDepth, width, [&](int m, int k) { return s.padded(m, k); }, [&](int n, int k) { return b_at(k, n); });
  const Matrix ats =
      product(width, 64, [&](int m, int k) { return a_at(k, 64 + m); }, [&](int n, int k) { return s.padded(k, n); });

  const Buffer a_buffer(encode(a, dtype));
  const Buffer b_buffer(encode(b, dtype));
  Buffer s_buffer(std::vector<uint16_t>(size_t{64} * 256, kUntouched));
  Buffer sb_buffer(std::vector<float>(sb.values.size()));
  Buffer ats_buffer(std::vector<float>(ats.values.size()));
  stream.launch("tile_probe_sm90", concat("sf_probe_", short_name(dtype), "_", width),
                {.blocks = 1, .threads = 128, .shared_bytes = device(0).shared_bytes},
                TileProbe{.a = map_of(a, a_buffer.data(), dtype, 64),
                          .b = map_of(b, b_buffer.data(), dtype, width),
                          .s = s_buffer.data(),
                          .sb = sb_buffer.data(),
                          .ats = ats_buffer.data(),
                          .first_row = kFirstRow});

  EXPECT_EQ(sb_buffer.download(), as_fragments(sb, 2));
  EXPECT_EQ(ats_buffer.download(), as_fragments(ats, 1));
  if (width % 32 != 0) return;  // rows are stored 32 columns at a time
  const std::vector<uint16_t>& stored = s_buffer.download();
  for (int i = 0; i < std::ssize(stored); ++i) {
    const uint16_t expected = i % 256 < width - 8 ? encode(s.padded(i / 256, i % 256), dtype) : kUntouched;
    ASSERT_EQ(stored[i] == 0x8000 ? 0 : stored[i], expected) << "row " << i / 256 << ", column " << i % 256;
  }
}

INSTANTIATE_TEST_SUITE_P(Widths, Tile,
                         testing::Values(Case{DType::kBFloat16, 64}, Case{DType::kBFloat16, 80},
                                         Case{DType::kBFloat16, 128}, Case{DType::kFloat16, 128}));

}  // namespace
}  // namespace sf::cuda

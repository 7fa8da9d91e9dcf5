// The selective scan's GPU plans, for GPUs that are only described.
#include <gtest/gtest.h>

#include <cstdint>

#include "cuda/selective_scan/plan.hpp"

namespace sf::cuda {
namespace {

constexpr Device kHopper{.arch = 90, .multiprocessors = 132, .shared_bytes = 227 * 1024, .l2_bytes = 50 << 20};
constexpr Device kAda{.arch = 89, .multiprocessors = 24, .shared_bytes = 99 * 1024, .l2_bytes = 24 << 20};

struct Sizes {
  int64_t batch = 1;
  int64_t channels = 64;
  int64_t length = 256;
  int64_t state = 16;
  int64_t groups = 1;
  int64_t packed = 0;  // sequences
  DType dtype = DType::kBFloat16;
  bool is_complex = false;
  bool varying = true;
};

// Plans look at sizes and at which tensors are there, so those need no memory.
template <class Problem>
Problem described(const Sizes& sizes) {
  Problem p;
  p.u = {.name = "u",
         .dtype = sizes.dtype,
         .rank = 3,
         .shape = {sizes.batch, sizes.channels, sizes.length},
         .strides = {sizes.channels * sizes.length, sizes.length, 1}};
  p.B.varying = p.C.varying = sizes.varying;
  p.batch = sizes.batch;
  p.channels = sizes.channels;
  p.length = sizes.length;
  p.state = sizes.state;
  p.groups = sizes.groups;
  p.sequences = sizes.packed > 0 ? sizes.packed : sizes.batch;
  p.is_complex = sizes.is_complex;
  if (sizes.packed > 0) p.cu_seqlens.name = "cu_seqlens";
  if constexpr (requires { p.dA; }) p.dA.name = p.dB.values.name = p.dC.values.name = "gradient";
  return p;
}

ScanPlan forward(const Sizes& sizes, const Device& device = kHopper) {
  return plan(described<SelectiveScanForward>(sizes), device);
}

ScanBackwardPlan backward(const Sizes& sizes, const Device& device = kHopper) {
  return plan(described<SelectiveScanBackward>(sizes), device);
}

TEST(ScanCudaPlan, NamesTheKernelOfEachTypeAndPass) {
  EXPECT_EQ(forward({}).kernel, "sf_selective_scan_forward_bf16");
  EXPECT_EQ(backward({.dtype = DType::kFloat16}).kernel, "sf_selective_scan_backward_f16");
  EXPECT_EQ(forward({.dtype = DType::kFloat32, .is_complex = true}).kernel, "sf_selective_scan_forward_complex_f32");
}

TEST(ScanCudaPlan, SerialKernelTakesManyChannelsOfTheUsualForm) {
  const auto serial_with = [](const auto& change) {
    auto p = described<SelectiveScanForward>({.batch = 8, .channels = 2048, .length = 1024});
    change(p);
    return plan(p, kHopper).kernel == "sf_selective_scan_forward_serial_bf16";
  };
  EXPECT_TRUE(serial_with([](auto&) {}));
  EXPECT_TRUE(forward({.batch = 132, .channels = 120, .length = 8}).is_serial);
  EXPECT_TRUE(forward({.batch = 132, .channels = 120, .length = 128, .state = 14, .groups = 2}).is_serial);
  EXPECT_TRUE(forward({.batch = 132, .channels = 120, .length = 104, .state = 15}).is_serial);
  EXPECT_FALSE(serial_with([](auto& p) { p.length = 0; }));
  EXPECT_FALSE(serial_with([](auto& p) { p.batch = p.sequences = 1; }));
  EXPECT_FALSE(serial_with([](auto& p) { p.state = 4; }));
  EXPECT_FALSE(serial_with([](auto& p) { p.state = 17; }));
  EXPECT_FALSE(serial_with([](auto& p) { p.length -= 4; }));
  EXPECT_FALSE(serial_with([](auto& p) { p.u.strides[1] += 4; }));
  EXPECT_FALSE(serial_with([](auto& p) { p.reverse = true; }));
  EXPECT_FALSE(serial_with([](auto& p) { p.C.varying = false; }));
}

TEST(ScanCudaPlan, TilesShareABlockOnceTheGpuIsFull) {
  const Sizes sizes{.batch = 396, .channels = 40, .length = 136, .state = 8};
  EXPECT_EQ(forward(sizes).share_tiles, 3);
  EXPECT_EQ(backward(sizes).share_tiles, 3);
  EXPECT_EQ(backward({.batch = 4, .channels = 40, .length = 136, .state = 8}).share_tiles, 1);
  EXPECT_EQ(backward({.batch = 396, .channels = 40, .length = 136, .state = 17}).share_tiles, 1);
}

TEST(ScanCudaPlan, LargestStatesFitTheSmallestSharedMemory) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const bool is_complex : {false, true}) {
      const Sizes sizes{.state = kMaxScanState, .dtype = dtype, .is_complex = is_complex, .varying = false};
      EXPECT_LE(forward(sizes, kAda).shape.shared_bytes, kAda.shared_bytes);
      EXPECT_LE(backward(sizes, kAda).shape.shared_bytes, kAda.shared_bytes);
    }
  }
}

TEST(ScanCudaPlan, SavesAStateBetweenChunksAndNoneAtTheEnds) {
  EXPECT_EQ(forward({.length = 0}).checkpoint_elements, 0);
  EXPECT_EQ(forward({.length = 128}).checkpoint_elements, 0);
  EXPECT_EQ(forward({.length = 129}).checkpoint_elements, 64 * 16);
  EXPECT_EQ(forward({.length = 129, .dtype = DType::kFloat32}).checkpoint_elements, 2 * 64 * 16);
  EXPECT_EQ(forward({.batch = 5, .length = 197, .is_complex = true}).checkpoint_elements, 5 * 3 * 64 * 32);
}

TEST(ScanCudaPlan, CheckpointsDependOnNeitherThePassNorTheGpu) {
  for (const Sizes& sizes : {Sizes{.length = 9000}, Sizes{.batch = 700}, Sizes{.length = 777, .packed = 9}}) {
    EXPECT_EQ(forward(sizes, kHopper).checkpoint_elements, backward(sizes, kAda).checkpoint_elements);
  }
}

TEST(ScanCudaPlan, SizesPass32Bits) {
  const Sizes sizes{.batch = 64, .channels = 4096, .length = 67584, .state = 256};
  EXPECT_EQ(forward(sizes).checkpoint_elements, int64_t{64} * 4096 * 527 * 256);
  EXPECT_GT(backward(sizes).workspace_bytes, size_t{1} << 33);
}

TEST(ScanCudaPlan, ChainsCoverEveryTileAndNoneIsEmpty) {
  for (int64_t channels = 1; channels < 3000; channels += 13) {
    for (const int64_t state : {1, 16, 40}) {
      const auto chosen = backward({.batch = 1 + channels % 50, .channels = channels, .state = state});
      const int64_t chain_channels = chosen.links * chosen.share_tiles * scan::kTileChannels;
      EXPECT_GE(chosen.chains * chain_channels, channels);
      EXPECT_LT((chosen.chains - 1) * chain_channels, channels);
      EXPECT_GE(chosen.shape.blocks, chosen.chains * chosen.links);
    }
  }
}

TEST(ScanCudaPlan, WorkspaceIsAboutAByteForEachElementWhateverTheState) {
  for (const int64_t state : {1, 16, 64, 256}) {
    const Sizes sizes{.batch = 2, .channels = 4096, .length = 16384, .state = state};
    EXPECT_LE(backward(sizes).workspace_bytes, 1.1 * 2 * 4096 * 16384) << state;
  }
}

TEST(ScanCudaPlan, FewTilesRunTheirPiecesSideBySide) {
  const Sizes sizes{.channels = 768, .length = 8192};
  for (const ScanPlan& chosen : {forward(sizes), ScanPlan(backward(sizes))}) {
    EXPECT_FALSE(chosen.in_turn);
    EXPECT_GE(chosen.shape.blocks, 3 * kHopper.multiprocessors / 2);
    EXPECT_GT(chosen.summary_shape.blocks, 0);
  }
  EXPECT_EQ(forward({.channels = 768, .length = 128}).pieces, 1);
  EXPECT_EQ(forward({.channels = 768, .length = 8192, .is_complex = true}).pieces, 1);
}

TEST(ScanCudaPlan, AShortLastWaveIsEvenedOutByPiecesInTurn) {
  const int64_t wave = int64_t{2} * kHopper.multiprocessors * scan::kTileChannels;
  const auto uneven = backward({.channels = wave + 128, .length = 8192});
  EXPECT_TRUE(uneven.in_turn);
  EXPECT_EQ(uneven.summary_shape.blocks, 0);
  EXPECT_EQ(uneven.flag_count, uneven.first_progress + uneven.shape.blocks);
  EXPECT_EQ(backward({.channels = 2 * wave, .length = 8192}).pieces, 1);
}

TEST(ScanCudaPlan, LongForwardTilesMoveOffAFewCrowdedMultiprocessors) {
  const auto with_tiles = [](int64_t tiles) {
    return forward({.channels = tiles * scan::kTileChannels, .length = 16384, .dtype = DType::kFloat32});
  };
  EXPECT_TRUE(with_tiles(2 * kHopper.multiprocessors + 20).in_turn);
  EXPECT_FALSE(with_tiles(3 * kHopper.multiprocessors - 20).in_turn);
}

TEST(ScanCudaPlan, ConstantCouplingsNeedNoChains) {
  const auto chosen = backward({.channels = 1024, .length = 1 << 20, .varying = false});
  EXPECT_EQ(chosen.links, 1);
  EXPECT_EQ(chosen.workspace_bytes, sizeof(float) * 3 * 1024 * 16);
}

TEST(ScanCudaPlan, TilesNeverStraddleGroupsAndSpareTokensGetBlocks) {
  EXPECT_EQ(forward({.batch = 2, .channels = 60, .length = 9, .groups = 3}).shape.blocks, 2 * 3 * 2);
  EXPECT_EQ(forward({.channels = 32, .groups = 2, .packed = 70000}).shape.blocks, 70001 * 2);
}

TEST(ScanCudaPlan, NothingToScanLaunchesNoBlocks) {
  for (const Sizes& sizes : {Sizes{.batch = 0}, Sizes{.channels = 0}}) {
    EXPECT_EQ(forward(sizes).shape.blocks, 0);
    EXPECT_EQ(backward(sizes).shape.blocks, 0);
  }
}

}  // namespace
}  // namespace sf::cuda

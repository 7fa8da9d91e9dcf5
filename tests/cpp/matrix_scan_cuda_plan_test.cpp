// What the GPU's chunk kernels are told to do, checked without a GPU.
#include <gmock/gmock.h>

#include "cuda/matrix_scan/plan.hpp"

namespace sf::cuda::matrix_scan {
namespace {

using testing::EndsWith;

constexpr Device kH100{.arch = 90, .multiprocessors = 132, .shared_bytes = 227 * 1024};
constexpr Device kConsumer{.arch = 89, .multiprocessors = 128, .shared_bytes = 99 * 1024};

Call call_of(int64_t batch, int64_t length, int32_t heads, int32_t key_size, bool solves = true) {
  const Inputs in{.sequences = {.count = batch, .length = length},
                  .heads = heads,
                  .value_heads = heads,
                  .key_size = key_size,
                  .value_size = 128};
  return {.solves = solves, .params = {.in = in}};
}

void expect_fits(const ChunkPlan& plan, const Device& device) {
  EXPECT_THAT(plan.kernel, EndsWith(device.arch == 90 ? "_sm90" : "_portable"));
  for (const Step& step : plan.steps) {
    EXPECT_GE(step.sweep.stages, 1) << step.kernel;
    EXPECT_LE(step.shape.shared_bytes, device.shared_bytes) << step.kernel;
  }
}

TEST(MatrixScanCudaPlan, EveryKernelFitsItsDevice) {
  for (const Device& device : {kH100, kConsumer}) {
    for (int32_t key_size = 8; key_size <= kMaxKeySize; key_size += 8) {
      for (const Call& call : {call_of(1, 8192, 2, key_size), call_of(16, 100, 32, key_size),
                               call_of(1, 8192, 2, key_size, false), call_of(16, 100, 32, key_size, false)}) {
        expect_fits(plan_forward(call, device), device);
        expect_fits(plan_backward(call, device), device);
      }
    }
  }
}

TEST(MatrixScanCudaPlan, AFewShortSequencesTakeOneLaunchAndNoWorkspace) {
  const auto is_one_launch = [](const Call& call, const Device& device = kH100) {
    const ChunkPlan plan = plan_forward(call, device);
    EXPECT_EQ(plan.workspace_bytes == 0, plan.steps.size() == 1);
    return plan.steps.size() == 1;
  };
  EXPECT_TRUE(is_one_launch(call_of(1, 256, 6, 64)));
  EXPECT_TRUE(is_one_launch(call_of(2, 192, 32, 128)));
  EXPECT_TRUE(is_one_launch(call_of(2, 256, 32, 128, false)));
  EXPECT_FALSE(is_one_launch(call_of(1, 257, 6, 64)));
  EXPECT_FALSE(is_one_launch(call_of(2, 193, 32, 128)));
  EXPECT_FALSE(is_one_launch(call_of(3, 192, 32, 128)));
  EXPECT_FALSE(is_one_launch(call_of(1, 64, 6, 256)));
  EXPECT_FALSE(is_one_launch(call_of(1, 64, 6, 64), kConsumer));
}

TEST(MatrixScanCudaPlan, TimeIsSplitOnlyForFewLongSequences) {
  const auto segments = [](const Call& call) { return plan_forward(call, kH100).call.params.split.segments; };
  EXPECT_EQ(segments(call_of(1, 32768, 8, 128)), 8);
  EXPECT_EQ(segments(call_of(1, 2048, 1, 128)), 4);
  EXPECT_EQ(segments(call_of(1, 256, 1, 128)), 1);
  EXPECT_EQ(segments(call_of(4, 4096, 16, 128)), 1);
  EXPECT_EQ(segments(call_of(1, 32768, 8, 256)), 1);
}

TEST(MatrixScanCudaPlan, ABackwardPassNeedsMoreSegmentsToGain) {
  const auto segments = [](const Call& call) { return plan_backward(call, kH100).call.params.split.segments; };
  EXPECT_EQ(segments(call_of(1, 32768, 8, 128)), 8);
  EXPECT_EQ(segments(call_of(1, 32768, 20, 128)), 1);
}

TEST(MatrixScanCudaPlan, OnHalfAGpuASecondSegmentCatchesUp) {
  const Call call = call_of(1, 32768, 32, 128);
  const Split split = plan_forward(call, kH100).call.params.split;
  EXPECT_EQ(split.segments, 2);
  EXPECT_FALSE(split.links());
  EXPECT_EQ(plan_backward(call, kH100).call.params.split.segments, 1);
  EXPECT_EQ(plan_forward(call, kConsumer).call.params.split.segments, 1);
}

TEST(MatrixScanCudaPlan, SlicesOfALargeBatchShareAWorkspace) {
  const auto plan = [](int64_t batch) { return plan_backward(call_of(batch, 4096, 32, 128), kH100); };
  EXPECT_EQ(plan(2).slices, 1);
  EXPECT_EQ(plan(16).slices, 4);  // with eight, the last wave of each would be too empty
  EXPECT_LT(plan(16).workspace_bytes, plan(2).workspace_bytes / 100 * 201);
}

TEST(MatrixScanCudaPlan, HopperSweepsLoadAhead) {
  for (const int32_t key_size : {64, 128, 256}) {
    EXPECT_GE(plan_forward(call_of(4, 4096, 16, key_size), kH100).steps.back().sweep.stages, 2) << key_size;
  }
}

TEST(MatrixScanCudaPlan, ANegativeStrideTakesThePortableKernelsAndSaysSo) {
  Call call = call_of(1, 256, 2, 128);
  call.params.in.v.strides[1] = -256;
  const ChunkPlan plan = plan_forward(call, kH100);
  EXPECT_THAT(plan.kernel, EndsWith("_portable"));
  EXPECT_THAT(plan.reason, testing::HasSubstr("stride"));
}

TEST(MatrixScanCudaPlan, WorkspacePasses32Bits) {
  EXPECT_GT(plan_backward(call_of(1, 1 << 20, 32, 128), kH100).workspace_bytes, (size_t{32} << 20) * 1536);
}

}  // namespace
}  // namespace sf::cuda::matrix_scan

#include <gmock/gmock.h>

#include <cmath>
#include <seqfuse/seqfuse.hpp>
#include <vector>

#include "core/text.hpp"
#include "cuda/causal_conv1d/params.hpp"
#include "cuda/causal_conv1d/plan.hpp"
#include "support/cpu.hpp"
#include "support/host_tensor.hpp"

namespace sf::test {
namespace {

constexpr int64_t kChannels = 19;
constexpr int64_t kLength = 600;
constexpr int64_t kBoundaries[] = {0, 0, 2, 530, 597};  // an empty sequence, a short one, two tiles, and spare tokens
constexpr int64_t kSequences = std::size(kBoundaries) - 1;

std::vector<int64_t> strides(bool channel_last, int64_t channels, int64_t length) {
  return {channels * length, channel_last ? 1 : length, channel_last ? channels : 1};
}

struct Expected {
  std::vector<double> out, final_state, dx, dweight, dbias, dinitial_state;
};

struct Packed {
  Packed(DType dtype, int64_t taps, bool channel_last)
      : width(taps),
        x(dtype, {1, kChannels, kLength}, strides(channel_last, kChannels, kLength)),
        dout(dtype, {1, kChannels, kLength}, strides(channel_last, kChannels, kLength)),
        weight(DType::kFloat32, {kChannels, taps}),
        bias(dtype, {kChannels}),
        initial_state(dtype, {kSequences, kChannels, taps - 1}),
        dfinal_state(dtype, {kSequences, kChannels, taps - 1}),
        cu_seqlens(DType::kInt32, {kSequences + 1}) {
    unsigned seed = 0;
    for (HostTensor* input : {&x, &dout, &weight, &bias, &initial_state, &dfinal_state}) input->fill_normal(++seed);
    cu_seqlens.assign(std::vector<double>(std::begin(kBoundaries), std::end(kBoundaries)));
  }

  // Each line is its initial state followed by its tokens.
  Expected expected() const {
    const auto xs = x.values(), douts = dout.values(), weights = weight.values(), biases = bias.values();
    const auto states = initial_state.values(), dstates = dfinal_state.values();
    const int64_t past = width - 1;
    const auto zeros = [](const auto& like) { return std::vector<double>(like.size()); };
    Expected e{zeros(xs), zeros(states), zeros(xs), zeros(weights), zeros(biases), zeros(states)};
    for (int64_t row = 0; row < kSequences * kChannels; ++row) {
      const int64_t channel = row % kChannels;
      const int64_t begin = channel * kLength + kBoundaries[row / kChannels];
      const int64_t length = kBoundaries[row / kChannels + 1] - kBoundaries[row / kChannels];
      std::vector<double> line(&states[row * past], &states[row * past] + past);
      line.insert(line.end(), &xs[begin], &xs[begin] + length);
      std::vector<double> dline = zeros(line);
      std::copy_n(&dstates[row * past], past, &dline[length]);
      for (int64_t t = 0; t < length; ++t) {
        double z = biases[channel];
        for (int64_t w = 0; w < width; ++w) z += weights[channel * width + w] * line[t + w];
        const double s = 1 / (1 + std::exp(-z));
        const double dz = douts[begin + t] * s * (1 + z * (1 - s));
        e.out[begin + t] = z * s;
        e.dbias[channel] += dz;
        for (int64_t w = 0; w < width; ++w) {
          e.dweight[channel * width + w] += dz * line[t + w];
          dline[t + w] += dz * weights[channel * width + w];
        }
      }
      std::copy_n(&line[length], past, &e.final_state[row * past]);
      std::copy_n(dline.begin(), past, &e.dinitial_state[row * past]);
      std::copy(dline.begin() + past, dline.end(), &e.dx[begin]);
    }
    return e;
  }

  int64_t width;
  HostTensor x, dout, weight, bias, initial_state, dfinal_state, cu_seqlens;
};

void check_both_passes(DType dtype, int64_t width, bool channel_last) {
  SCOPED_TRACE(concat(dtype, ", width ", width, channel_last ? ", channel-last" : ""));
  const Packed in(dtype, width, channel_last);
  const Expected expected = in.expected();
  for_each_isa([&] {
    const auto tokens = [&] {
      return HostTensor(dtype, {1, kChannels, kLength}, strides(channel_last, kChannels, kLength));
    };
    const auto state = [&] { return HostTensor(dtype, {kSequences, kChannels, width - 1}); };
    const HostTensor out = tokens(), dx = tokens(), final_state = state(), dinitial_state = state();
    const HostTensor dweight(DType::kFloat32, {kChannels, width}), dbias(dtype, {kChannels});
    run(seqfuse::causal_conv1d_forward, {.x = in.x,
                                         .weight = in.weight,
                                         .bias = in.bias,
                                         .initial_state = in.initial_state,
                                         .cu_seqlens = in.cu_seqlens,
                                         .out = out,
                                         .final_state = final_state,
                                         .activation = SF_CONV_SILU});
    run(seqfuse::causal_conv1d_backward, {.x = in.x,
                                          .weight = in.weight,
                                          .bias = in.bias,
                                          .initial_state = in.initial_state,
                                          .cu_seqlens = in.cu_seqlens,
                                          .dout = in.dout,
                                          .dfinal_state = in.dfinal_state,
                                          .dx = dx,
                                          .dweight = dweight,
                                          .dbias = dbias,
                                          .dinitial_state = dinitial_state,
                                          .activation = SF_CONV_SILU});
    EXPECT_TRUE(is_close(out, expected.out, 5e-6));
    EXPECT_TRUE(is_close(final_state, expected.final_state, 0));
    EXPECT_TRUE(is_close(dx, expected.dx, 1e-5));
    EXPECT_TRUE(is_close(dweight, expected.dweight, 3e-5));
    EXPECT_TRUE(is_close(dbias, expected.dbias, 3e-5));
    EXPECT_TRUE(is_close(dinitial_state, expected.dinitial_state, 1e-5));
  });
}

TEST(CausalConv1d, PackedSequencesMatchTheDefinition) {
  for (int width = kMinConvWidth; width <= kMaxConvWidth; ++width) {
    for (const bool channel_last : {false, true}) check_both_passes(kFloatDTypes[width % 3], width, channel_last);
  }
}

TEST(CausalConv1d, SeqIdxDropsOtherSequencesTaps) {
  HostTensor x(DType::kFloat32, {1, 1, 6}), weight(DType::kFloat32, {1, 3}), ids(DType::kInt32, {1, 6});
  x.assign(std::vector<double>{1, 2, 3, 4, NAN, 6});
  weight.assign(std::vector<double>{100, 10, 1});
  ids.assign(std::vector<double>{0, 0, 1, 0, -1, 2});
  for_each_isa([&] {
    const HostTensor out(DType::kFloat32, {1, 1, 6});
    run(seqfuse::causal_conv1d_forward, {.x = x, .weight = weight, .seq_idx = ids, .out = out});
    EXPECT_THAT(out.values(), testing::ElementsAre(1, 12, 3, 204, 0, 6));
  });
}

TEST(CausalConv1d, UpdateShiftsAStateOrTurnsARing) {
  HostTensor x(DType::kBFloat16, {1, 1, 2}), weight(DType::kFloat32, {1, 3}), seen(DType::kInt64, {1});
  x.assign(std::vector<double>{5, 6});
  weight.assign(std::vector<double>{16, 4, 1});
  seen.fill(7);
  for_each_isa([&] {
    HostTensor state(DType::kBFloat16, {1, 1, 4});
    const HostTensor out(DType::kBFloat16, {1, 1, 2});
    state.assign(std::vector<double>{1, 2, 3, 4});
    run(seqfuse::causal_conv1d_update, {.x = x, .state = state, .weight = weight, .out = out});
    EXPECT_THAT(out.values(), testing::ElementsAre(69, 90));
    EXPECT_THAT(state.values(), testing::ElementsAre(3, 4, 5, 6));

    state.assign(std::vector<double>{2, 3, 4, 1});
    run(seqfuse::causal_conv1d_update, {.x = x, .state = state, .weight = weight, .cache_seqlens = seen, .out = out});
    EXPECT_THAT(out.values(), testing::ElementsAre(69, 90));
    EXPECT_THAT(state.values(), testing::ElementsAre(6, 3, 4, 5));
  });
}

TEST(CausalConv1d, SpansCoverEachTokenOnce) {
  const int32_t boundaries[] = {0, 0, 3, 16, 16, 17, 40};
  constexpr int kTokens = 45;
  ConvForward problem;
  problem.cu_seqlens = {
      .name = "cu_seqlens", .data = const_cast<int32_t*>(boundaries), .dtype = DType::kInt32, .strides = {1}};
  problem.batch = 1, problem.length = kTokens, problem.sequences = std::ssize(boundaries) - 1;
  const conv::Spans spans = problem.spans(8, 7);
  for (int shift = 0; shift <= 7; ++shift) {
    std::vector<int> visits(kTokens);
    for (uint32_t index = 0; index < spans.count; ++index) {
      const conv::Span span = spans.locate(index, 0, shift);
      EXPECT_EQ(span.sequence.spare, span.sequence.index == problem.sequences);
      for (int i = 0; i < span.count; ++i) ++visits.at(span.sequence.begin + span.first + i);
    }
    EXPECT_THAT(visits, testing::Each(1)) << "shift " << shift;
  }
}

// Plans never read a tensor, so these have no memory.
ConvBackward backward_problem(int64_t batch, int64_t channels, int64_t length, bool channel_last) {
  ConvBackward p;
  p.x = {.name = "x", .dtype = DType::kBFloat16, .rank = 3, .shape = {batch, channels, length}};
  std::ranges::copy(strides(channel_last, channels, length), p.x.strides.begin());
  p.dout = p.dx = p.x;
  p.batch = p.sequences = batch, p.channels = channels, p.length = length, p.width = 4;
  return p;
}

TEST(CausalConv1dCudaPlan, KeepsTheWorkspaceSmall) {
  const cuda::Device gpu{.arch = 80, .multiprocessors = 108};
  for (const bool channel_last : {false, true}) {
    for (const auto& [batch, length] : {std::pair{8, 4096}, {1, 1000003}, {80000, 16}, {128, 197}}) {
      const ConvBackward problem = backward_problem(batch, 2048, length, channel_last);
      EXPECT_LT(cuda::plan(problem, gpu).workspace_bytes, static_cast<size_t>(problem.x.bytes()) / 20)
          << batch << " x " << length;
    }
  }
}

TEST(CausalConv1dCudaPlan, LeavesNoNearlyEmptyWave) {
  for (const int multiprocessors : {82, 108, 132}) {
    const cuda::ConvPlan plan =
        cuda::plan(backward_problem(4, 3072, 8192, true), {.arch = 90, .multiprocessors = multiprocessors});
    const int64_t wave = int64_t{multiprocessors} * cuda::conv::backward_blocks(2, 4);
    EXPECT_GT(plan.blocks * 10, round_up(plan.blocks, wave) * 9) << multiprocessors;
  }
}

}  // namespace
}  // namespace sf::test

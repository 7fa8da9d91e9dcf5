// The checks of pipes.hpp can fail.
#include "simulator.hpp"

namespace sf::ascend::test {
namespace {

class PipeChecks : public testing::Test {
 protected:
  void SetUp() override { pipes = {}; }

  std::array<float, kLanes> memory{};
  const Matrix<float> global{memory.data(), kLanes};
  const Floats<1, kLanes> block{0};
};

TEST_F(PipeChecks, SimulatorHasTheBufferOfA910B) {
  ASSERT_NE(buffer(), nullptr);
  EXPECT_EQ(pto::NPUMemoryModel::Instance().GetSizes()[0], kChipBytes);
}

TEST_F(PipeChecks, FindAReadBeforeItsLoadEnds) {
  load(block, global, 1, kLanes);
  exp(block, block);
  EXPECT_EQ(pipes.fault(), "TEXP races");
}

TEST_F(PipeChecks, FindAWriteBeforeAStoreEnds) {
  set_flag(PIPE_MTE3, PIPE_V, EVENT_ID0);  // too early
  store(global, block, 1, kLanes);
  wait_flag(PIPE_MTE3, PIPE_V, EVENT_ID0);
  clear(block);
  EXPECT_EQ(pipes.fault(), "TEXPANDS races");
}

TEST_F(PipeChecks, FindAMissingVectorBarrier) {
  auto tile = tile_of(block);
  TEXPANDS(tile, 1.0f);
  TLOG(tile, tile);
  EXPECT_EQ(pipes.fault(), "TLOG races");
}

TEST_F(PipeChecks, FindABlockInTheLibrarysScratch) {
  clear(Floats<1, kLanes>{kBufferBytes});
  EXPECT_EQ(pipes.fault(), "TEXPANDS is misplaced");
}

TEST_F(PipeChecks, FindUnpairedFlags) {
  set_flag(PIPE_V, PIPE_MTE2, EVENT_ID0);
  EXPECT_EQ(pipes.fault(), "a flag is left set");
  set_flag(PIPE_V, PIPE_MTE2, EVENT_ID0);
  EXPECT_EQ(pipes.fault(), "a flag is set twice");
  pipes = {};
  wait_flag(PIPE_V, PIPE_MTE2, EVENT_ID0);
  EXPECT_EQ(pipes.fault(), "a wait never ends");
}

}  // namespace
}  // namespace sf::ascend::test

#include "ops/indices.hpp"

#include <gmock/gmock.h>

#include <vector>

#include "core/error.hpp"

namespace sf {
namespace {

using testing::ElementsAre;
using testing::StrEq;
using testing::ThrowsMessage;

class IndicesTest : public testing::Test {
 protected:
  Tensor vector_of(std::vector<int32_t> values) {
    values_ = std::move(values);
    return {.name = "list",
            .data = values_.data(),
            .dtype = DType::kInt32,
            .rank = 1,
            .shape = {std::ssize(values_)},
            .strides = {1}};
  }

  static auto refuses(const char* message) { return ThrowsMessage<Error>(StrEq(message)); }

  Indices indices_{cpu::device(1), nullptr};
  std::vector<int32_t> values_;
};

TEST_F(IndicesTest, ReadFollowsStrides) {
  int64_t values[] = {0, 1, 2, 3, 4, 5};
  const Tensor tensor{
      .name = "list", .data = &values[2], .dtype = DType::kInt64, .rank = 2, .shape = {2, 2}, .strides = {-2, 3}};
  EXPECT_THAT(indices_.read(tensor), ElementsAre(2, 5, 0, 3));
  EXPECT_THAT(indices_.read(Tensor{}), ElementsAre());
}

TEST_F(IndicesTest, BoundariesAllowEmptySequencesAndSpareTokens) {
  EXPECT_NO_THROW(indices_.expect_boundaries(vector_of({0, 0, 3, 3, 7}), 9));
  EXPECT_THAT([&] { indices_.expect_boundaries(vector_of({1, 3}), 9); },
              refuses("list: got 1 at position 0, expected 0"));
  EXPECT_THAT([&] { indices_.expect_boundaries(vector_of({0, 4, 3}), 9); },
              refuses("list: got 3 after 4 at position 2, expected values that never fall"));
  EXPECT_THAT([&] { indices_.expect_boundaries(vector_of({0, 10}), 9); },
              refuses("list: got 10 at the end, expected at most the 9 tokens given"));
}

TEST_F(IndicesTest, SlotsAllowRepeatedPaddingOnly) {
  EXPECT_NO_THROW(indices_.expect_slots(vector_of({3, -1, 0, -1}), 4));
  EXPECT_THAT([&] { indices_.expect_slots(vector_of({4, 0}), 4); },
              refuses("list: got slot 4, expected one under 4, or a negative one for padding"));
  EXPECT_THAT([&] { indices_.expect_slots(vector_of({2, 0, 2}), 4); },
              refuses("list: got slot 2 twice, expected each at most once"));
}

TEST_F(IndicesTest, RangesIncludeBothEnds) {
  EXPECT_NO_THROW(indices_.expect_between(vector_of({0, 5}), 0, 5));
  EXPECT_THAT([&] { indices_.expect_between(vector_of({0, 6}), 0, 5); },
              refuses("list: got 6 at position 1, expected 0 to 5"));
}

}  // namespace
}  // namespace sf

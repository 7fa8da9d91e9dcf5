// Each bad argument of attention is refused by name, before anything is written.
#include <gmock/gmock.h>

#include <cmath>
#include <deque>

#include "attention_call.hpp"

namespace sf::test {
namespace {

using Forward = sf_attention_forward_args;
using Backward = sf_attention_backward_args;

class AttentionChecks : public testing::Test {
 protected:
  const DLTensor* tensor(const Sizes& shape, DType dtype = DType::kFloat32, const Sizes& strides = {}) {
    return kept_.emplace_back(dtype, shape, strides);
  }

  const DLTensor* indices(const Sizes& values, const Sizes& shape = {}) {
    return kept_.emplace_back(indices_of(values, shape.empty() ? Sizes{std::ssize(values)} : shape));
  }

  // Refuses the arguments so far with one field changed.
  template <class Args, class Field, class Value>
  void refuses(Field Args::* field, Value value, const std::string& message) {
    auto args = std::get<Args>(std::pair(forward, backward));
    args.*field = value;
    try {
      if constexpr (std::is_same_v<Args, Forward>) {
        seqfuse::attention_forward.run_on_cpu(args);
      } else {
        seqfuse::attention_backward.run_on_cpu(args);
      }
      ADD_FAILURE() << "accepted, instead of " << message;
    } catch (const seqfuse::Error& error) {
      EXPECT_THAT(error.what(), testing::StartsWith(message));
      EXPECT_EQ(error.argument(), message.substr(0, message.find(':')));
    }
    for (const HostTensor* result : {&call.out, &call.lse, &call.dq, &call.dk, &call.dv}) {
      EXPECT_TRUE(result->is_untouched()) << message;
    }
  }

  AttentionTensors call{{.batch = 2, .queries = 3, .keys = 5, .heads = 4, .kv_heads = 2, .head_size = 8}};
  Forward forward = call.forward();
  Backward backward = call.backward();

 private:
  std::deque<HostTensor> kept_;
};

TEST_F(AttentionChecks, Shapes) {
  refuses(&Forward::q, tensor({2, 3, 4, 513}), "q: got head size 513, expected 1 to 512");
  refuses(&Forward::q, tensor({2, 3, 0, 8}), "q: got 0 heads");
  refuses(&Forward::k, tensor({2, 5, 3, 8}), "k: got 3 heads, expected a divisor of q's 4");
  refuses(&Forward::k, tensor({3, 5, 2, 8}), "k: got shape (3, 5, 2, 8)");
  refuses(&Forward::v, tensor({2, 5, 2, 0}), "v: got value size 0");
  refuses(&Forward::v, tensor({2, 5, 2, 9}), "out: got shape (2, 3, 4, 8)");
  refuses(&Forward::v, tensor({2, 5, 2, 8}, DType::kFloat16), "v: got");
  refuses(&Forward::lse, tensor({2, 3, 4}), "lse: got shape (2, 3, 4)");
  refuses(&Forward::layout, 2, "layout: got 2");
}

TEST_F(AttentionChecks, Numbers) {
  refuses(&Forward::scale, -1, "scale: got -1");
  refuses(&Forward::softcap, std::nan(""), "softcap: got nan");
  refuses(&Forward::chunk, -1, "chunk: got -1");
  refuses(&Forward::splits, -1, "splits: got -1");
  refuses(&Forward::dropout, 1, "dropout: got 1");
  refuses(&Forward::dropout, 0.5, "dropout_seed: got nothing");
  refuses(&Forward::dropout_seed, tensor({2}, DType::kInt64), "dropout_seed: got shape");
}

TEST_F(AttentionChecks, TensorsOverScores) {
  refuses(&Forward::mask, tensor({1, 1, 3, 5}), "mask: got");
  refuses(&Forward::mask, tensor({3, 5}, DType::kBool), "mask: got shape (3, 5)");
  refuses(&Forward::bias, tensor({1, 2, 3, 5}), "bias: got shape (1, 2, 3, 5)");
  refuses(&Forward::bias, tensor({1, 1, 3, 5}, DType::kBFloat16), "bias: got");
  refuses(&Forward::alibi_slopes, tensor({2}), "alibi_slopes: got shape");
  refuses(&Forward::alibi_slopes, tensor({3, 4}), "alibi_slopes: got shape (3, 4)");
  refuses(&Forward::sinks, tensor({2}), "sinks: got shape");
}

TEST_F(AttentionChecks, Lengths) {
  refuses(&Forward::query_lengths, tensor({2}), "query_lengths: got");
  refuses(&Forward::query_lengths, indices({3, 4}), "query_lengths: got 4 at position 1, expected 0 to 3");
  refuses(&Forward::key_lengths, indices({5}), "key_lengths: got shape");
  refuses(&Backward::key_lengths, indices({-1, 5}), "key_lengths: got -1 at position 0, expected 0 to 5");
  forward.key_lengths = indices({5, 2});
  refuses(&Forward::key_starts, indices({5, 3}), "key_starts: got 3 at position 1, expected 0 to 2");
}

TEST_F(AttentionChecks, Packs) {
  refuses(&Forward::cu_seqlens_q, indices({0, 1, 3}), "q: got shape (2, 3, 4, 8)");
  forward.k = forward.v = tensor({1, 5, 2, 8});
  refuses(&Forward::cu_seqlens_k, indices({0, 5}), "cu_seqlens_k: got shape");
  for (const Sizes& bounds : {Sizes{1, 2, 5}, {0, 3, 2}, {0, 2, 6}}) {
    refuses(&Forward::cu_seqlens_k, indices(bounds), "cu_seqlens_k: got");
  }
  forward.cu_seqlens_k = indices({0, 2, 5});
  refuses(&Forward::key_lengths, indices({3, 3}), "key_lengths: got 3 at position 0, expected 0 to 2");
  refuses(&Forward::cache_rows, indices({0, 0}), "cu_seqlens_k: got it with cache_rows");
}

TEST_F(AttentionChecks, Caches) {
  refuses(&Forward::cache_rows, indices({0, 2}), "cache_rows: got 2");
  refuses(&Forward::page_table, indices({0, 1}), "page_table: got shape");
  refuses(&Forward::page_table, indices({0, 1, 2, 0}, {2, 2}), "page_table: got 2 at (1, 0), expected 0 to 1");
  forward.page_table = indices({0, 1, 1, 0}, {2, 2});
  refuses(&Forward::key_lengths, indices({10, 11}), "key_lengths: got 11 at position 1, expected 0 to 10");
  refuses(&Forward::cache_rows, indices({0, 1}), "cache_rows: got it with page_table");
  refuses(&Forward::k, tensor({0, 5, 2, 8}), "k: got an empty cache");
}

TEST_F(AttentionChecks, Gradients) {
  refuses(&Backward::lse, nullptr, "lse: got nothing");
  refuses(&Backward::dv, tensor({2, 5, 2, 9}), "dv: got shape (2, 5, 2, 9)");
  refuses(&Backward::dlse, tensor({2, 4, 2}), "dlse: got shape (2, 4, 2)");
  refuses(&Backward::dsinks, tensor({4}), "dsinks: got a tensor, expected nothing without sinks");
  refuses(&Backward::dbias, tensor({1, 4, 3, 5}), "dbias: got a tensor, expected nothing without bias");
  backward.bias = tensor({1, 4, 3, 5});
  refuses(&Backward::dbias, tensor({2, 4, 3, 5}), "dbias: got shape (2, 4, 3, 5)");
  refuses(&Backward::dbias, tensor({1, 4, 3, 5}, DType::kFloat32, {0, 0, 5, 1}), "dbias: got");
}

}  // namespace
}  // namespace sf::test

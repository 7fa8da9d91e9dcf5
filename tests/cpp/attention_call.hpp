// Seeded attention calls on the CPU, and their comparison with the reference. What a call must not read is NaN.
#pragma once

#include <functional>
#include <optional>
#include <seqfuse/seqfuse.hpp>
#include <string>
#include <vector>

#include "attention_reference.hpp"
#include "cpu/matrix_unit.hpp"
#include "support/host_tensor.hpp"

namespace sf::test {

using StridesOf = std::function<Sizes(const Sizes& shape)>;

inline Sizes row_major(const Sizes& /*shape*/) { return {}; }

HostTensor indices_of(const Sizes& values, const Sizes& shape, DType dtype = DType::kInt32);

// The tensors of one forward and backward call.
struct AttentionTensors {
  explicit AttentionTensors(const AttentionShape& given, DType dtype = DType::kFloat32,
                            const StridesOf& strides = row_major, AttentionOptions given_options = {});
  AttentionTensors(const AttentionShape& given, const AttentionOptions& given_options, DType dtype = DType::kFloat32)
      : AttentionTensors(given, dtype, row_major, given_options) {}

  sf_attention_forward_args forward() const;
  sf_attention_backward_args backward() const;
  AttentionReference reference() const;

  void run_both(int64_t threads = 3);
  std::vector<std::vector<double>> results() const;

  // Runs on every instruction set, and holds each result to float32 arithmetic plus one rounding to its dtype.
  void check();

  AttentionShape shape;
  AttentionOptions options;
  double scale;
  HostTensor q, dq, out, dout, k, dk, v, dv, lse;
  std::optional<HostTensor> cu_seqlens_q, cu_seqlens_k, query_lengths, key_lengths, key_starts;
  std::optional<HostTensor> slopes, sinks, dsinks, mask, bias, dbias, seed, dlse;
  std::string forward_kernel, backward_kernel;
  const cpu::MatrixUnit* matrix_unit = nullptr;  // if set, run_both() uses it on whichever instruction set is active
};

// Any shape and options, with few queries for an even seed.
AttentionTensors random_call(unsigned seed, DType dtype);

void expect_right(const char* name, const HostTensor& actual, const std::vector<double>& expected,
                  const std::vector<double>& slack = {});

}  // namespace sf::test

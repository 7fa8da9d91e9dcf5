// Grouped-query attention and its gradients on the CPU, through the C++ wrapper.
#include <cmath>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <numeric>
#include <seqfuse/seqfuse.hpp>
#include <vector>

namespace {

// An array of floats and the view of it that seqfuse takes.
struct Array {
  explicit Array(const std::vector<int64_t>& shape)
      : values(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies())),
        view(values.data(), seqfuse::kFloat32, shape) {}

  std::vector<float> values;
  seqfuse::TensorView view;
};

bool differentiate() {
  const std::vector<int64_t> queries = {1, 200, 8, 64};  // batch, length, heads, head size
  const std::vector<int64_t> keys = {1, 300, 2, 64};
  Array q(queries), out(queries), dout(queries), dq(queries);
  Array k(keys), v(keys), dk(keys), dv(keys);
  Array lse({1, 8, 200});
  float angle = 0;
  for (Array* input : {&q, &k, &v}) {
    for (float& value : input->values) value = std::sin(++angle);
  }
  for (float& value : dout.values) value = 1;

  seqfuse::attention_forward.run_on_cpu(
      {.q = q.view, .k = k.view, .v = v.view, .out = out.view, .lse = lse.view, .causal = true});
  seqfuse::attention_backward.run_on_cpu({.q = q.view,
                                          .k = k.view,
                                          .v = v.view,
                                          .out = out.view,
                                          .lse = lse.view,
                                          .dout = dout.view,
                                          .dq = dq.view,
                                          .dk = dk.view,
                                          .dv = dv.view,
                                          .causal = true});

  // Each query's weights add up to one, so dv shares out exactly what dout holds.
  const double share =
      std::accumulate(dv.values.begin(), dv.values.end(), 0.0) / static_cast<double>(dout.values.size());
  std::cout << "sum(dv) / sum(dout) = " << share << '\n';
  return std::abs(share - 1) < 1e-5;
}

}  // namespace

int main() {
  try {
    return differentiate() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {  // a refused call throws seqfuse::Error
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}

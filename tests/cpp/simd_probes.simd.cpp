#include "simd_probes.hpp"

#include "cpu/simd/math.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {

float probe_function(Function function, float x) {
  const Vec v = splat(x);
  const Vec results[] = {exp2(v), exp(v), log(v), softplus(v), sigmoid(v), silu(v)};
  return hn::GetLane(results[static_cast<int>(function)]);
}

void probe_load(const Strided& source, int64_t rows, int64_t columns, Matrix target, float factor) {
  load_tile(source, rows, columns, target.data, target.pitch, factor);
}

void probe_store(Matrix source, int64_t rows, int64_t columns, const Strided& target, float factor) {
  store_tile(source.data, source.pitch, rows, columns, target, factor);
}

void probe_multiply(LeftFactor a, Matrix b, Matrix c, const Product& product) { multiply(a, b, c, product); }

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();

// The norm's two passes. They work on rows of floats in whole vectors: the caller's own memory where it is that
// already, and otherwise a converted tile in the first cache. So they are compiled once for all mixes of dtypes.
#include <hwy/cache_control.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/norm/plan.hpp"
#include "cpu/simd/math.hpp"
#include "cpu/simd/memory.hpp"
#include "cpu/simd/tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace sf::cpu::SF_ISA {
namespace {

// Hands out a task's scratch memory.
class Spare {
 public:
  explicit Spare(const NormTask& task) : next_(task.scratch), pitch_(task.pitch) {}

  float* take(int64_t rows) { return std::exchange(next_, next_ + rows * pitch_); }

 private:
  float* next_;
  int64_t pitch_;
};

// A row of the next tile, in the caller's memory. Most sweeps run from cache and leave the memory idle, so the longest
// one fetches this as it goes.
struct Upcoming {
  const char* data;
  int64_t element_size;

  HWY_INLINE void fetch(int64_t column) const { hwy::Prefetch(data + column * element_size); }
};

// One tile at a time of a tensor's group, as floats. Columns past the group's end read as zero.
class Window {
 public:
  Window(const Tensor& tensor, const Norm& p, const NormTask& task, float* buffer)
      : tensor_(tensor),
        task_(task),
        columns_(p.group_size),
        in_place_(tensor.dtype == DType::kFloat32 && p.group_size % kLanes == 0),
        data_(tensor ? buffer : nullptr),
        pitch_(tensor ? task.pitch : 0) {}

  void move_to(int64_t first_row, int64_t rows) {
    if (!tensor_) return;
    place_ = strided(tensor_, 0, 1, first_row, task_.first_feature);
    first_row_ = first_row;
    rows_ = rows;
    if (in_place_) data_ = static_cast<float*>(place_.data), pitch_ = place_.row_stride;
  }

  void read(int64_t first_row, int64_t rows) {
    move_to(first_row, rows);
    if (tensor_ && !in_place_) load_tile(place_, rows, columns_, data_, pitch_);
  }

  void write() const {
    if (tensor_ && !in_place_) store_tile(data_, pitch_, rows_, columns_, place_);
  }

  // Writes what another window holds.
  void write_copy_of(const Window& other) const {
    if (tensor_) store_tile(other.data_, other.pitch_, rows_, columns_, place_);
  }

  Upcoming upcoming(int64_t index) const {
    if (!tensor_) return {reinterpret_cast<const char*>(task_.scratch), 0};
    const int64_t size = tensor_.dtype == DType::kFloat32 ? 4 : 2;
    const int64_t ahead = std::min(index + rows_, task_.last_row - 1 - first_row_);
    return {static_cast<const char*>(place_.data) + ahead * place_.row_stride * size, size};
  }

  // Null for a tensor that was left out.
  float* row(int64_t index) const { return data_ + index * pitch_; }

 private:
  const Tensor& tensor_;
  const NormTask& task_;
  int64_t columns_;
  bool in_place_;
  float* data_;
  int64_t pitch_;
  Strided place_;
  int64_t first_row_ = 0;
  int64_t rows_ = 0;
};

// The task's share of the weight or the bias, or `absent` throughout.
const float* parameter(const Tensor& tensor, const Norm& p, const NormTask& task, float absent, float* buffer) {
  if (!tensor) {
    std::fill_n(buffer, task.pitch, absent);
    return buffer;
  }
  Window window(tensor, p, task, buffer);
  window.read(0, 1);
  return window.row(0);
}

// The mean of term(i) over the vectors of a row. Four sums keep an addition's latency out of the way.
HWY_INLINE float mean_of(int64_t columns, const auto& term) {
  constexpr int64_t kStep = 4 * int64_t{kLanes};
  Vec sums[4] = {zeros(), zeros(), zeros(), zeros()};
  int64_t i = 0;
  for (; i + kStep <= columns; i += kStep) {
    SF_UNROLL for (int64_t j = 0; j < 4; ++j) sums[j] += term(i + j * kLanes);
  }
  for (; i < columns; i += kLanes) sums[0] += term(i);
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / static_cast<float>(columns);
}

struct Gate {
  Vec value, slope;

  HWY_INLINE Gate(bool is_sigmoid, Vec z) {
    const Vec logistic = sigmoid(z);
    value = is_sigmoid ? logistic : z * logistic;
    slope = mul_add(value, splat(1) - logistic, is_sigmoid ? zeros() : logistic);
  }
};

// A row that has only to be multiplied by `scale` to be normalised.
struct Centred {
  const float* values;
  float scale;
};

HWY_INLINE Centred centre(const Norm& p, const float* input, float* buffer) {
  const int64_t columns = p.group_size;
  if (p.centred) {
    const Vec mean = splat(mean_of(columns, [&](int64_t i) HWY_ATTR { return load(input + i); }));
    for (int64_t i = 0; i < columns; i += kLanes) store(load(input + i) - mean, buffer + i);
    std::fill(buffer + columns, buffer + round_up(columns, kLanes), 0.0F);
    input = buffer;
  }
  const float variance = mean_of(columns, [&](int64_t i) HWY_ATTR { return load(input + i) * load(input + i); });
  return {input, 1 / std::sqrt(variance + p.eps)};
}

}  // namespace

void norm_forward(const NormForward& p, const NormTask& task) {
  const int64_t columns = p.group_size;
  const bool is_sigmoid = p.sigmoid_gate;
  const bool gate_after = p.gate_after;
  Spare spare(task);
  const float* const weight = parameter(p.weight, p, task, 1, spare.take(1));
  const float* const bias = parameter(p.bias, p, task, 0, spare.take(1));
  float* const work = spare.take(1);
  const auto window = [&](const Tensor& tensor) { return Window(tensor, p, task, spare.take(task.tile_rows)); };
  Window xs = window(p.x), residuals = window(p.residual), gates = window(p.gate);
  Window sums = window(p.sum), outs = window(p.out);

  for (int64_t first = task.first_row; first < task.last_row; first += task.tile_rows) {
    const int64_t rows = std::min(task.tile_rows, task.last_row - first);
    for (Window* each : {&xs, &residuals, &gates}) each->read(first, rows);
    for (Window* each : {&sums, &outs}) each->move_to(first, rows);
    for (int64_t row = 0; row < rows; ++row) {
      const float* input = xs.row(row);
      const float* const z = gates.row(row);
      if (const float* const residual = residuals.row(row)) {
        float* const sum = p.sum ? sums.row(row) : work;
        for (int64_t i = 0; i < columns; i += kLanes) store(load(input + i) + load(residual + i), sum + i);
        input = sum;
      }
      if (p.gate_before) {
        for (int64_t i = 0; i < columns; i += kLanes)
          store(load(input + i) * Gate(is_sigmoid, load(z + i)).value, work + i);
        input = work;
      }
      if (p.sum && !p.residual) std::copy_n(xs.row(row), columns, sums.row(row));

      const auto [centred, scale] = centre(p, input, work);
      float* const out = outs.row(row);
      const Upcoming upcoming[] = {xs.upcoming(row), (p.gate ? gates : residuals).upcoming(row)};
      for (int64_t i = 0; i < columns; i += kLanes) {
        SF_UNROLL for (const Upcoming& each : upcoming) each.fetch(i);
        const Vec value = mul_add(load(centred + i) * splat(scale), load(weight + i), load(bias + i));
        store(gate_after ? value * Gate(is_sigmoid, load(z + i)).value : value, out + i);
      }
    }
    sums.write();
    outs.write();
  }
}

// With n the normalised input and g the gradient at n, dinput = scale (g - mean(g) - n mean(g n)). Only layer norm has
// the term mean(g).
void norm_backward(const NormBackward& p, const NormTask& task, float* gradients) {
  const int64_t columns = p.group_size;
  const bool is_sigmoid = p.sigmoid_gate;
  float* const dweight = gradients;
  float* const dbias = p.dbias ? gradients + task.pitch : nullptr;
  std::fill_n(gradients, 2 * task.pitch, 0.0F);
  Spare spare(task);
  const float* const weight = parameter(p.weight, p, task, 1, spare.take(1));
  const float* const bias = parameter(p.bias, p, task, 0, spare.take(1));
  float* const work = spare.take(1);
  float* const gated = spare.take(1);
  const auto window = [&](const Tensor& tensor) { return Window(tensor, p, task, spare.take(task.tile_rows)); };
  Window sums = window(p.sum), gates = window(p.gate), douts = window(p.dout), dsums = window(p.dsum);
  Window dxs = window(p.dx), dgates = window(p.dgate), dresiduals(p.dresidual, p, task, nullptr);

  for (int64_t first = task.first_row; first < task.last_row; first += task.tile_rows) {
    const int64_t rows = std::min(task.tile_rows, task.last_row - first);
    for (Window* each : {&sums, &gates, &douts, &dsums}) each->read(first, rows);
    for (Window* each : {&dxs, &dgates, &dresiduals}) each->move_to(first, rows);
    for (int64_t row = 0; row < rows; ++row) {
      const float* const sum = sums.row(row);
      const float* const z = gates.row(row);
      const float* const dsum = dsums.row(row);
      float* const dx = dxs.row(row);
      float* const dgate = dgates.row(row);
      const bool gate_before = p.gate_before;
      if (gate_before) {
        // Until dinput is known, `gated` keeps the gate's value and dgate its other factor.
        for (int64_t i = 0; i < columns; i += kLanes) {
          const Gate gate(is_sigmoid, load(z + i));
          store(gate.value, gated + i);
          store(load(sum + i) * gate.slope, dgate + i);
          store(load(sum + i) * gate.value, work + i);
        }
      }
      const Centred input = centre(p, gate_before ? work : sum, work);
      const auto n = [&](int64_t i) HWY_ATTR { return load(input.values + i) * splat(input.scale); };

      const float* upstream = douts.row(row);
      if (p.gate_after) {
        for (int64_t i = 0; i < columns; i += kLanes) {
          const Gate gate(is_sigmoid, load(z + i));
          store(load(upstream + i) * gate.slope * mul_add(n(i), load(weight + i), load(bias + i)), dgate + i);
          store(load(upstream + i) * gate.value, gated + i);
        }
        upstream = gated;
      }
      const auto g = [&](int64_t i) HWY_ATTR { return load(upstream + i) * load(weight + i); };
      const Vec mean_g = splat(p.centred ? mean_of(columns, g) : 0.0F);
      const Vec mean_gn = splat(mean_of(columns, [&](int64_t i) HWY_ATTR { return g(i) * n(i); }));

      const Upcoming upcoming[] = {sums.upcoming(row), douts.upcoming(row), (p.gate ? gates : dsums).upcoming(row)};
      for (int64_t i = 0; i < columns; i += kLanes) {
        SF_UNROLL for (const Upcoming& each : upcoming) each.fetch(i);
        const Vec normal = n(i);
        const Vec incoming = load(upstream + i);
        Vec dinput = splat(input.scale) * (g(i) - mul_add(normal, mean_gn, mean_g));
        store(mul_add(incoming, normal, load(dweight + i)), dweight + i);
        if (dbias != nullptr) store(incoming + load(dbias + i), dbias + i);
        if (gate_before) {
          store(dinput * load(dgate + i), dgate + i);
          dinput *= load(gated + i);
        }
        store(dsum != nullptr ? dinput + load(dsum + i) : dinput, dx + i);
      }
    }
    dxs.write();
    dgates.write();
    dresiduals.write_copy_of(dxs);
  }
}

void norm_total(const NormBackward& p, const NormPlan& chosen, int64_t group, float* gradients) {
  for (const auto& [tensor, total] : {std::pair{&p.dweight, gradients}, {&p.dbias, gradients + chosen.pitch}}) {
    if (!*tensor) continue;
    for (int64_t part = 1; part < chosen.parts; ++part) {
      const float* const addend = total + part * 2 * chosen.pitch;
      for (int64_t i = 0; i < p.group_size; i += kLanes) store(load(total + i) + load(addend + i), total + i);
    }
    store_row(total, p.group_size, strided(*tensor, 0, 1, 0, group * p.group_size));
  }
}

}  // namespace sf::cpu::SF_ISA
HWY_AFTER_NAMESPACE();

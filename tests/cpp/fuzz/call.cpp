// The changes that the fuzzer makes to a valid call.
#include "fuzz/call.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <seqfuse/core.hpp>
#include <sstream>
#include <utility>

#include "core/dtype.hpp"

namespace sf::fuzz {
namespace {

constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kMaxVolume = 0x1p50;  // past the library's limit, and far from overflow

int64_t far_integer(Random& random) {
  return random.among<int64_t>({kLeast, kLeast + 1, -(1LL << 32), -(1LL << 31), 65536, (1LL << 31) - 1, 1LL << 31,
                                (1LL << 32) + 1, 1LL << 47, 1LL << 62, kMost - 1, kMost});
}

int64_t other_integer(int64_t value, Random& random) {
  if (random.one_in(3)) return far_integer(random);
  if (random.one_in(2) || value == kLeast || value == kMost) return random.between(-2, 4);
  return value + random.among({-1, 1});
}

double other_real(Random& random) {
  return random.among({0.0, -0.0, -1.0, 0.5, 1.0, 1 - 0x1p-53, 5e-324, 1e-45, 1e-38, 1e19, 1.7e38, 3.5e38, 1e300,
                       -1e300, kInfinity, -kInfinity, std::numeric_limits<double>::quiet_NaN()});
}

// Axes in any order, some padded and some reversed. The stride of an axis that is never stepped along is arbitrary.
void lay_out(Operand& operand, Random& random) {
  const int64_t rank = std::ssize(operand.shape);
  if (volume(operand.shape) > kMaxVolume) return;
  Integers order = random.shuffled(rank);
  if (random.one_in(2)) std::sort(order.rbegin(), order.rend());
  const bool irregular = random.one_in(2);
  operand.strides.assign(rank, 0);
  int64_t stride = irregular && random.one_in(5) ? 2 : 1;
  for (const int64_t axis : order) {
    const int64_t size = std::max<int64_t>(operand.shape[axis], 1);
    operand.strides[axis] = irregular && random.one_in(5) ? -stride : stride;
    if (size == 1 && irregular) operand.strides[axis] = other_integer(stride, random);
    stride = stride * size + (irregular && random.one_in(3) ? random.between(1, 3) : 0);
  }
  if (random.one_in(3)) operand.byte_offset = random.between(1, 40);
  if (random.one_in(3)) operand.misalignment = random.between(1, 7) * std::max(operand.dtype.bits / 8, 1);
}

void change_shape(Operand& operand, Random& random) {
  Integers& shape = operand.shape;
  const int64_t axis = random.between(0, std::max<int64_t>(std::ssize(shape) - 1, 0));
  if (shape.empty() || random.one_in(6)) {
    shape.insert(shape.begin() + axis, random.among({1, 1, 3, 6}), 1);
  } else if (random.one_in(5)) {
    shape.erase(shape.begin() + axis, random.one_in(4) ? shape.end() : shape.begin() + axis + 1);
  } else if (random.one_in(5)) {
    std::swap(shape[axis], shape.back());
  } else {
    shape[axis] = other_integer(shape[axis], random);
  }
  operand.strides.clear();
  if (random.one_in(3)) operand.strides.assign(shape.size(), 0);
}

void change_stride(Operand& operand, Random& random) {
  if (operand.shape.empty() || volume(operand.shape) > kMaxVolume) return;
  if (operand.strides.empty()) operand.strides = dense_strides(operand.shape);
  int64_t& stride = operand.strides[random.between(0, std::ssize(operand.shape) - 1)];
  stride = random.one_in(2) ? 0 : other_integer(stride, random);
}

Operand& any_tensor(Call& call, Random& random) {
  return std::next(call.tensors.begin(), random.between(0, std::ssize(call.tensors) - 1))->second;
}

// The limits of indices are the sizes of tensors, so that is where a check would be out by one.
int64_t near_a_size(Call& call, Random& random) {
  const Integers& shape = any_tensor(call, random).shape;
  const int64_t size = shape.empty() ? 0 : shape[random.one_in(2) ? 0 : random.between(0, std::ssize(shape) - 1)];
  return std::clamp(size, kLeast + 1, kMost - 1) + random.among({-1, 0, 0, 1});
}

// False if the call has no index tensor.
bool change_index(Call& call, Random& random) {
  std::vector<Integers*> lists;
  for (auto& [name, operand] : call.tensors) {
    if (!operand.indices.empty()) lists.push_back(&operand.indices);
  }
  if (lists.empty()) return false;
  Integers& list = *lists[random.between(0, std::ssize(lists) - 1)];
  int64_t& index = random.one_in(3) ? list.back() : list[random.between(0, std::ssize(list) - 1)];
  index = random.one_in(2) ? near_a_size(call, random) : other_integer(index, random);
  return true;
}

void break_descriptor(Operand& operand, Random& random) {
  if (random.one_in(3)) {
    operand.device = {random.among({kDLCUDA, kDLCUDAHost, kDLOpenCL, kDLROCM}), random.among({-1, 0, 1})};
  } else if (random.one_in(4)) {
    operand.misalignment = random.between(1, 7);
  } else {
    *random.among({&operand.null_data, &operand.null_shape, &operand.negative_rank}) = true;
  }
}

void change_tensor(Operand& operand, Random& random) {
  using namespace seqfuse;
  const int64_t kind = random.between(0, 9);
  operand.extremes = kind < 3;
  if (operand.extremes) return;
  if (kind < 5) return change_shape(operand, random);
  if (kind < 8) return change_stride(operand, random);
  if (kind < 9) return break_descriptor(operand, random);
  operand.dtype = random.among<DLDataType>({kFloat32,
                                            kFloat16,
                                            kBFloat16,
                                            kComplex64,
                                            kInt32,
                                            kInt64,
                                            kBool,
                                            {kDLFloat, 64, 1},
                                            {kDLUInt, 8, 1},
                                            {kDLFloat, 32, 2},
                                            {200, 0, 0}});
}

void change_envelope(Envelope& envelope, Random& random) {
  envelope.null = random.one_in(5);
  envelope.resize = random.one_in(4) ? random.among({-5000, -3, 1, 5000}) : 8 * random.between(-12, 4);
  envelope.unknown_field = random.one_in(2);
}

void change_context(Call& call, Random& random) {
  if (random.one_in(3)) {
    call.threads = other_integer(call.threads, random);
  } else if (random.one_in(4)) {
    call.null_workspace = true;
  } else {
    call.spare_workspace = random.among({-1'000'000'000, -257, -1, 1, 300});
  }
}

void put(std::ostream& text, const char* name, const Integers& values) {
  if (values.empty()) return;
  text << ' ' << name;
  for (size_t i = 0; i < std::min<size_t>(values.size(), 24); ++i) text << (i == 0 ? '=' : ',') << values[i];
}

void put(std::ostream& text, const char* name, int64_t value) {
  if (value != 0) text << ' ' << name << '=' << value;
}

void put(std::ostream& text, const Operand& operand) {
  text << sf::describe(operand.dtype);
  put(text, "shape", operand.shape);
  put(text, "strides", operand.strides);
  put(text, "values", operand.indices);
  put(text, "extremes", operand.extremes);
  put(text, "device_type", operand.device.device_type == kDLCPU ? 0 : operand.device.device_type);
  put(text, "byte_offset", operand.byte_offset);
  put(text, "misalignment", operand.misalignment);
  put(text, "null_data", operand.null_data);
  put(text, "null_shape", operand.null_shape);
  put(text, "negative_rank", operand.negative_rank);
}

}  // namespace

Integers Random::shuffled(int64_t count) {
  Integers values(count);
  std::iota(values.begin(), values.end(), 0);
  for (int64_t i = 1; i < count; ++i) std::swap(values[i], values[between(0, i)]);
  return values;
}

void rearrange(Call& call, Random& random) {
  const int rarity = random.among({1, 3, 8});
  for (auto& [name, operand] : call.tensors) {
    if (random.one_in(rarity)) lay_out(operand, random);
  }
}

void mutate(Call& call, const Entry& entry, Random& random) {
  if (random.one_in(12)) return change_envelope(*random.among({&call.args, &call.context, &call.plan}), random);
  if (random.one_in(12)) return change_context(call, random);
  if (random.one_in(3) && change_index(call, random)) return;

  const auto& [name, role] = entry.fields[random.between(0, std::ssize(entry.fields) - 1)];
  if (role == Field::kInteger) {
    call.integers[name] = other_integer(call.integers[name], random);
  } else if (role == Field::kReal) {
    call.reals[name] = other_real(random);
  } else if (call.tensors.empty() || random.one_in(10)) {
    call.tensors.erase(name);
  } else if (call.tensors.contains(name)) {
    change_tensor(call.tensors[name], random);
  } else {
    call.aliases.erase(name);
    call.tensors.emplace(name, any_tensor(call, random));
  }
}

Integers dense_strides(const Integers& shape) {
  Integers strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<int64_t>(shape[axis - 1], 1);
  }
  return strides;
}

double volume(const Integers& shape) {
  double product = 1;
  for (const int64_t size : shape) product *= std::max(static_cast<double>(size), 1.0);
  return product;
}

std::string describe(const Call& call, const Entry& entry) {
  std::ostringstream text;
  text << entry.name;
  put(text, "threads", call.threads);
  put(text, "spare_workspace", call.spare_workspace);
  put(text, "null_workspace", call.null_workspace);
  for (const auto& [name, given] : {std::pair{"args", call.args}, {"context", call.context}, {"plan", call.plan}}) {
    if (given.null) text << ' ' << name << "=null";
    if (given.resize != 0) text << ' ' << name << " resized by " << given.resize;
  }
  for (const auto& [name, role] : entry.fields) {
    const std::string label = "\n  " + name + ": ";
    if (call.tensors.contains(name)) put(text << label, call.tensors.at(name));
    if (call.aliases.contains(name)) text << label << "the same as " << call.aliases.at(name);
    if (call.integers.contains(name)) text << label << call.integers.at(name);
    if (call.reals.contains(name)) text << label << call.reals.at(name);
  }
  return text.str();
}

}  // namespace sf::fuzz

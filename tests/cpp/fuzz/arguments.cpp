#include "fuzz/arguments.hpp"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "support/host_tensor.hpp"

namespace sf::fuzz {
namespace {

constexpr double kMostBytesToRun = 2e6;

// Addresses for the tensors of a call that is only planned. QEMU would keep a record of each page.
std::span<uint8_t> reserved_space() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr size_t kBytes = size_t{1} << 39;
  static void* const space = mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (space != MAP_FAILED) return {static_cast<uint8_t*>(space), kBytes};
#endif
  return {};
}

int64_t element_bytes(const Operand& operand) { return std::max(operand.dtype.bits * operand.dtype.lanes / 8, 1); }

bool is_empty(const Operand& operand) {
  return std::ranges::any_of(operand.shape, [](int64_t size) { return size <= 0; });
}

// The bytes that lie before the first element, and all of them.
struct Extent {
  double origin, bytes;
};

Extent extent_of(const Operand& operand) {
  const auto lead = static_cast<double>(operand.misalignment + 16 * operand.byte_offset);
  if (is_empty(operand)) return {lead, lead};
  const auto size = static_cast<double>(element_bytes(operand));
  if (operand.strides.empty()) return {lead, lead + size * volume(operand.shape)};
  Extent extent{lead, lead + size};
  for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
    const double reach =
        size * static_cast<double>(operand.shape[axis] - 1) * static_cast<double>(operand.strides[axis]);
    extent.origin += std::max(-reach, 0.0);
    extent.bytes += std::abs(reach);
  }
  return extent;
}

// Calls visit(offset, bytes) for each run of adjacent elements, in row-major order.
template <class Visit>
void for_each_run(const Operand& operand, int64_t origin, const Visit& visit) {
  if (is_empty(operand)) return;
  const Integers strides = operand.strides.empty() ? dense_strides(operand.shape) : operand.strides;
  size_t outer = strides.size();
  int64_t run = 1;
  for (; outer > 0 && (operand.shape[outer - 1] == 1 || strides[outer - 1] == run); --outer) {
    run *= operand.shape[outer - 1];
  }
  const int64_t size = element_bytes(operand);
  const auto walk = [&](const auto& self, size_t axis, int64_t offset) -> void {
    if (axis == outer) return visit(origin + offset * size, run * size);
    for (int64_t i = 0; i < operand.shape[axis]; ++i) self(self, axis + 1, offset + i * strides[axis]);
  };
  walk(walk, 0, 0);
}

// The bits of one scalar, in the low bytes.
uint64_t draw_scalar(const Operand& operand, Random& random) {
  using Limits = std::numeric_limits<float>;
  if (operand.dtype.code == kBool.code) return random.between(0, operand.extremes ? 255 : 1);
  if (operand.dtype.code == kDLInt) return random.bits();
  float value = std::lerp(operand.least, operand.most, static_cast<float>(random.between(0, 4096)) / 4096);
  if (operand.extremes && random.one_in(8)) {
    value = random.among({Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), Limits::max(), Limits::lowest(),
                          Limits::denorm_min(), 1e4F, -1e4F, 0.0F});
  }
  if (operand.dtype.bits != 16) return std::bit_cast<uint32_t>(value);
  return test::encode(operand.dtype.code == kDLBfloat ? DType::kBFloat16 : DType::kFloat16, value);
}

// Values repeat after a prime number of them, since drawing each would take longer than the call.
void fill(const Operand& operand, uint8_t* memory, int64_t origin, Random& random) {
  constexpr int64_t kPeriod = 61;
  const int64_t size = operand.dtype.code == kDLComplex ? 4 : element_bytes(operand);
  const bool listed = !operand.indices.empty();
  Bytes pattern(size * (listed ? std::ssize(operand.indices) : kPeriod));
  for (int64_t i = 0; i * size < std::ssize(pattern); ++i) {
    const uint64_t bits = listed ? operand.indices[i] : draw_scalar(operand, random);
    std::memcpy(&pattern[i * size], &bits, size);
  }
  int64_t next = 0;
  for_each_run(operand, origin, [&](int64_t offset, int64_t bytes) {
    for (const int64_t end = offset + bytes; offset < end;) {
      const int64_t count = std::min(end - offset, std::ssize(pattern) - next);
      std::memcpy(memory + offset, &pattern[next], count);
      offset += count;
      next = (next + count) % std::ssize(pattern);
    }
  });
}

// A struct that is as long as its struct_size says, or just long enough to say it.
Bytes enveloped(const void* fields, size_t size, Envelope envelope) {
  if (envelope.null) return {};
  const size_t stated = std::max<int64_t>(static_cast<int64_t>(size) + envelope.resize, 0);
  Bytes bytes(std::max(stated, sizeof stated), envelope.unknown_field ? 1 : 0);
  std::memcpy(bytes.data(), fields, std::min(size, bytes.size()));
  std::memcpy(bytes.data(), &stated, sizeof stated);
  return bytes;
}

}  // namespace

Room room_for(const Call& call, const Entry& entry) {
  double total = 0;
  double largest = 0;
  bool on_cpu = false;
  for (const Field& field : entry.fields) {
    const auto found = call.tensors.find(field.name);
    if (found == call.tensors.end()) continue;
    const Operand& operand = found->second;
    largest = std::max(largest, extent_of(operand).bytes);
    total += std::max(extent_of(operand).bytes, volume(operand.shape));
    on_cpu = on_cpu || operand.device.device_type == kDLCPU;
  }
  if (!on_cpu) return Room::kNone;  // a GPU might take the call, and the memory is not its own
  if (total <= kMostBytesToRun && !call.vast) return Room::kToRun;
  return 2 * largest < static_cast<double>(reserved_space().size()) ? Room::kToPlan : Room::kNone;
}

Arguments::Arguments(const Call& call, const Entry& entry, Room room, uint64_t seed, uint8_t poison)
    : call_(call), entry_(entry), poison_(poison) {
  std::vector<uint64_t> words(1);
  for (const Field& field : entry.fields) {
    const size_t later = entry.fields.size() - words.size();
    const bool is_cut_off = call.args.resize < -8 * static_cast<int64_t>(later);
    uint64_t word = 0;
    if (field.is_tensor() && !is_cut_off) word = reinterpret_cast<uintptr_t>(tensor_for(field, room));
    if (call.integers.contains(field.name)) word = call.integers.at(field.name);
    if (call.reals.contains(field.name)) word = std::bit_cast<uint64_t>(call.reals.at(field.name));
    words.push_back(word);
  }
  args_ = enveloped(words.data(), words.size() * sizeof(uint64_t), call.args);

  Random random(seed);
  for (Buffer& buffer : buffers_) {
    const bool has_values = buffer.role == Field::kRead || buffer.role == Field::kUpdated;
    if (room == Room::kToRun && has_values) fill(buffer.operand, buffer.memory.data(), buffer.origin, random);
    buffer.before = buffer.memory;
  }
}

const DLTensor* Arguments::tensor_for(const Field& field, Room room) {
  if (const auto alias = call_.aliases.find(field.name); alias != call_.aliases.end()) {
    const auto shared = std::ranges::find(buffers_, alias->second, &Buffer::name);
    if (shared == buffers_.end()) return nullptr;
    shared->role = Field::kUpdated;
    return &shared->tensor;
  }
  if (!call_.tensors.contains(field.name)) return nullptr;

  Buffer& buffer = buffers_.emplace_back(Buffer{field.name, field.role, call_.tensors.at(field.name)});
  Operand& operand = buffer.operand;
  const Extent extent = extent_of(operand);
  buffer.origin = static_cast<int64_t>(extent.origin);
  if (room == Room::kToRun) buffer.memory.assign(static_cast<size_t>(extent.bytes), poison_);
  uint8_t* memory = room == Room::kToRun ? buffer.memory.data() : &reserved_space()[buffers_.size() << 32];
  buffer.tensor = {.data = operand.null_data ? nullptr : memory + (buffer.origin - operand.byte_offset),
                   .device = operand.device,
                   .ndim = operand.negative_rank ? -1 : static_cast<int32_t>(operand.shape.size()),
                   .dtype = operand.dtype,
                   .shape = operand.null_shape ? nullptr : operand.shape.data(),
                   .strides = operand.strides.empty() ? nullptr : operand.strides.data(),
                   .byte_offset = static_cast<uint64_t>(operand.byte_offset)};
  return &buffer.tensor;
}

Bytes Arguments::context_with(void* workspace, size_t bytes) const {
  const sf_context context{.workspace = workspace, .workspace_bytes = bytes, .threads = call_.threads};
  return enveloped(&context, sizeof context, call_.context);
}

sf_status Arguments::plan(sf_plan& result) {
  std::memset(&result, poison_, sizeof result);
  const Bytes before = enveloped(&result, sizeof result, call_.plan);
  Bytes after = before;
  status_ = entry_.plan(args_.data(), reinterpret_cast<const sf_context*>(context_with(nullptr, 0).data()),
                        reinterpret_cast<sf_plan*>(after.data()));
  const size_t known = status_ == SF_OK ? std::min(sizeof result, after.size()) : 0;
  result = {};
  std::copy_n(after.begin(), known, reinterpret_cast<uint8_t*>(&result));
  planned_ = true;
  spilled_ = !std::equal(before.begin() + known, before.end(), after.begin() + known);
  return status_;
}

sf_status Arguments::run(size_t workspace_bytes) {
  const int64_t bytes = std::max<int64_t>(static_cast<int64_t>(workspace_bytes) + call_.spare_workspace, 0);
  const int64_t lead = call_.workspace_misalignment;
  const Bytes before(lead + bytes, poison_);
  Bytes workspace = before;
  const Bytes context = context_with(call_.null_workspace ? nullptr : workspace.data() + lead, bytes);
  status_ = entry_.run(args_.data(), reinterpret_cast<const sf_context*>(context.data()));
  planned_ = false;
  spilled_ = !std::equal(before.begin(), status_ == SF_OK ? before.begin() + lead : before.end(), workspace.begin());
  return status_;
}

std::string Arguments::stray_write() const {
  if (spilled_) return planned_ ? "plan" : "workspace";
  for (const Buffer& buffer : buffers_) {
    if (buffer.memory == buffer.before) continue;
    if (planned_ || status_ != SF_OK || buffer.role == Field::kRead) return buffer.name;
    Bytes gaps = buffer.memory;
    for_each_run(buffer.operand, buffer.origin,
                 [&](int64_t offset, int64_t bytes) { std::memcpy(&gaps[offset], &buffer.before[offset], bytes); });
    if (gaps != buffer.before) return "the gaps of " + buffer.name;
  }
  return "";
}

std::string Arguments::difference(const Arguments& other) const {
  auto theirs = other.buffers_.begin();
  for (const Buffer& ours : buffers_) {
    const Bytes& memory = theirs++->memory;
    if (ours.role != Field::kWritten && ours.role != Field::kUpdated) continue;
    bool same = true;
    for_each_run(ours.operand, ours.origin, [&](int64_t offset, int64_t bytes) {
      same = same && std::memcmp(&ours.memory[offset], &memory[offset], bytes) == 0;
    });
    if (!same) return ours.name;
  }
  return "";
}

}  // namespace sf::fuzz

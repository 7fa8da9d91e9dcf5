#include "cuda/driver/device.hpp"

#include <algorithm>
#include <vector>

#include "core/error.hpp"
#include "cuda/driver/api.hpp"
#include "cuda/driver/image.hpp"

namespace sf::cuda {
namespace {

constexpr int kOldestArch = 80;

// CUdevice_attribute.
enum Attribute : uint8_t { kMultiprocessors = 16, kL2Bytes = 38, kMajor = 75, kMinor = 76, kSharedBytesOptIn = 97 };

Device describe(int index) {
  const auto read = [index](Attribute attribute) {
    int value = 0;
    check(api().device_attribute(&value, attribute, index), "reading the GPU's properties");
    return value;
  };
  return {.index = index,
          .arch = 10 * read(kMajor) + read(kMinor),
          .multiprocessors = read(kMultiprocessors),
          .shared_bytes = read(kSharedBytesOptIn),
          .l2_bytes = read(kL2Bytes)};
}

std::vector<Device> describe_all() {
  if (embedded_images().empty()) {
    unsupported("", "got CUDA tensors, but this build of seqfuse is CPU-only: rebuild it with nvcc on the PATH");
  }
  int count = 0;
  check(api().device_count(&count), "counting GPUs");
  std::vector<Device> devices(count);
  for (int index = 0; index < count; ++index) devices[index] = describe(index);
  return devices;
}

std::vector<Device> as_portable(std::vector<Device> devices) {
  constexpr int kConsumerSharedBytes = 99 * 1024;
  for (Device& each : devices) {
    each.portable = true;
    each.shared_bytes = std::min(each.shared_bytes, kConsumerSharedBytes);
  }
  return devices;
}

}  // namespace

Setting& path_setting() {
  static Setting& setting = *new Setting("cuda_path", {"auto", "portable"});
  return setting;
}

const Device& device(int index) {
  static const auto& devices = *new auto(describe_all());
  static const auto& portable_devices = *new auto(as_portable(devices));
  if (index < 0 || index >= std::ssize(devices)) {
    invalid("", "got tensors on cuda:", index, ", expected one of this machine's ", devices.size(), " GPUs");
  }
  if (const int arch = devices[index].arch; arch < kOldestArch) {
    unsupported("", "got a GPU of compute capability ", arch / 10, ".", arch % 10, ", expected 8.0 (Ampere) or newer");
  }
  return (path_setting().index() == 0 ? devices : portable_devices)[index];
}

}  // namespace sf::cuda

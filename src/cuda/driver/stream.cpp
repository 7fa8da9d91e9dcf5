#include "cuda/driver/stream.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <string>

#include "core/error.hpp"
#include "cuda/driver/api.hpp"
#include "cuda/driver/image.hpp"

namespace sf::cuda {
namespace {

// What has been asked of the driver so far. Images load one by one, when their first kernel is wanted.
class Handles {
 public:
  ContextHandle primary_context(int device) {
    const std::scoped_lock lock(mutex_);
    ContextHandle& context = contexts_[device];
    if (context == nullptr) check(api().retain_primary_context(&context, device), "opening the GPU");
    return context;
  }

  // The kernel, allowed at least `shared_bytes` of dynamic shared memory on `device`.
  KernelHandle kernel(std::string_view image, std::string_view name, int device, int shared_bytes) {
    constexpr int kMaxDynamicSharedBytes = 8;  // a CUfunction_attribute
    const std::scoped_lock lock(mutex_);
    auto found = kernels_.find(name);
    if (found == kernels_.end()) {
      Kernel loaded;
      check(api().library_kernel(&loaded.handle, library(image), std::string(name).c_str()),
            concat("loading ", name).c_str());
      found = kernels_.emplace(name, loaded).first;
    }
    Kernel& entry = found->second;
    if (int& allowed = entry.shared_bytes[device]; allowed < shared_bytes) {
      check(api().set_kernel_attribute(kMaxDynamicSharedBytes, shared_bytes, entry.handle, device),
            "reserving shared memory");
      allowed = shared_bytes;
    }
    return entry.handle;
  }

 private:
  struct Kernel {
    KernelHandle handle = nullptr;
    std::map<int, int> shared_bytes;  // by device
  };

  LibraryHandle library(std::string_view name) {
    const auto images = embedded_images();
    const auto image = std::find_if(images.begin(), images.end(), [&](const Image& each) { return each.name == name; });
    if (image == images.end()) unsupported("", "this build of seqfuse lacks the GPU kernels of ", name);
    LibraryHandle& handle = libraries_[&*image];
    if (handle == nullptr) {
      check(api().load_library(&handle, image->fatbin, nullptr, nullptr, 0, nullptr, nullptr, 0),
            concat("loading the kernels of ", name).c_str());
    }
    return handle;
  }

  std::mutex mutex_;
  std::map<int, ContextHandle> contexts_;
  std::map<const Image*, LibraryHandle> libraries_;
  std::map<std::string, Kernel, std::less<>> kernels_;
};

Handles& handles() {
  static Handles& instance = *new Handles;
  return instance;
}

}  // namespace

Stream::Stream(const Device& device, void* stream) : device_(device), stream_(stream) {
  int current = -1;
  const bool has_context = api().current_device(&current) == 0;
  if (has_context && current == device.index) return;
  check(api().push_context(handles().primary_context(device.index)), "switching to the tensors' GPU");
  // A thread without one, such as autograd's, keeps the primary context, as it would after any CUDA runtime call.
  pushed_context_ = has_context;
}

Stream::~Stream() {
  ContextHandle popped = nullptr;
  if (pushed_context_) api().pop_context(&popped);
}

void Stream::fill_zero(void* target, size_t bytes) const {
  if (bytes > 0) check(api().fill_bytes(target, 0, bytes, stream_), "clearing memory");
}

void Stream::copy_to_host(void* target, const void* source, size_t bytes) const {
  check(api().copy_to_host(target, source, bytes, stream_), "copying to the host");
  check(api().synchronize(stream_), "waiting for the stream");
}

bool Stream::capturing() const {
  int status = 0;
  check(api().capture_status(stream_, &status), "asking whether a graph is being captured");
  return status != 0;
}

void Stream::launch_untyped(std::string_view image, std::string_view kernel, const LaunchShape& shape,
                            const void* params) const {
  if (shape.blocks == 0) return;
  if (shape.blocks > std::numeric_limits<int32_t>::max()) {
    unsupported("", "got a problem of ", shape.blocks, " blocks for ", kernel, ", expected under 2^31");
  }
  LaunchAttribute overlap{LaunchAttribute::kProgrammaticStreamSerialization, {1}};
  const LaunchRecord record{.grid = {static_cast<uint32_t>(shape.blocks), 1, 1},
                            .block = {static_cast<uint32_t>(shape.threads), 1, 1},
                            .shared_bytes = static_cast<uint32_t>(shape.shared_bytes),
                            .stream = stream_,
                            .attributes = &overlap,
                            .attribute_count = shape.overlaps_prior && device_.arch >= 90 ? 1U : 0U};
  void* parameters[] = {const_cast<void*>(params)};
  KernelHandle handle = handles().kernel(image, kernel, device_.index, shape.shared_bytes);
  if (const Result result = api().launch(&record, handle, parameters, nullptr); result != 0) {
    check(result, concat("launching ", kernel).c_str());
  }
}

}  // namespace sf::cuda

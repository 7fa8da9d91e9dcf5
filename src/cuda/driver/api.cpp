#include "cuda/driver/api.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include "core/error.hpp"

namespace sf::cuda {
namespace {

#ifdef _WIN32
constexpr const char* kDriverName = "nvcuda.dll";
void* open_driver() { return LoadLibraryExA(kDriverName, nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32); }
void* find_symbol(void* driver, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(driver), name));
}
#else
constexpr const char* kDriverName = "libcuda.so.1";
void* open_driver() { return dlopen(kDriverName, RTLD_NOW | RTLD_LOCAL); }
void* find_symbol(void* driver, const char* name) { return dlsym(driver, name); }
#endif

// For the failures that mean that this build does not fit the machine.
const char* advice(Result result) {
  constexpr Result kInvalidImage = 200;
  constexpr Result kNoBinaryForGpu = 209;
  constexpr Result kUnsupportedPtx = 222;
  if (result == kNoBinaryForGpu) return ". This build of seqfuse has no kernels for this GPU: run `seqfuse doctor`";
  if (result != kInvalidImage && result != kUnsupportedPtx) return "";
  return ". The driver may be older than the CUDA that built seqfuse: run `seqfuse doctor`";
}

[[noreturn]] void fail(const Api& driver, Result result, const char* doing) {
  const char* name = nullptr;
  const char* text = nullptr;
  driver.error_name(result, &name);
  driver.error_text(result, &text);
  throw Error(SF_DEVICE_ERROR, "",
              concat("the CUDA driver failed while ", doing, ": ", text != nullptr ? text : "unknown error", " (",
                     name != nullptr ? name : concat(result), ")", advice(result)));
}

Api load() {
  void* library = open_driver();
  if (library == nullptr) {
    throw Error(SF_DEVICE_ERROR, "", concat("got CUDA tensors, but the NVIDIA driver (", kDriverName, ") is missing"));
  }
  const auto bind = [library]<class Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(find_symbol(library, name));
    if (function != nullptr) return;
    throw Error(SF_DEVICE_ERROR, "", concat("the NVIDIA driver lacks ", name, ", expected release 525 or newer"));
  };

  Api driver{};
  bind(driver.init, "cuInit");
  bind(driver.error_name, "cuGetErrorName");
  bind(driver.error_text, "cuGetErrorString");
  bind(driver.device_count, "cuDeviceGetCount");
  bind(driver.device_attribute, "cuDeviceGetAttribute");
  bind(driver.retain_primary_context, "cuDevicePrimaryCtxRetain");
  bind(driver.current_device, "cuCtxGetDevice");
  bind(driver.push_context, "cuCtxPushCurrent_v2");
  bind(driver.pop_context, "cuCtxPopCurrent_v2");
  bind(driver.load_library, "cuLibraryLoadData");
  bind(driver.library_kernel, "cuLibraryGetKernel");
  bind(driver.set_kernel_attribute, "cuKernelSetAttribute");
  bind(driver.launch, "cuLaunchKernelEx");
  bind(driver.fill_bytes, "cuMemsetD8Async");
  bind(driver.copy_to_host, "cuMemcpyDtoHAsync_v2");
  bind(driver.synchronize, "cuStreamSynchronize");
  bind(driver.capture_status, "cuStreamIsCapturing");
  bind(driver.encode_tensor_map, "cuTensorMapEncodeTiled");
  if (const Result result = driver.init(0); result != 0) fail(driver, result, "starting");
  return driver;
}

}  // namespace

const Api& api() {
  static const Api driver = load();
  return driver;
}

void check(Result result, const char* doing) {
  if (result != 0) fail(api(), result, doing);
}

}  // namespace sf::cuda

// The part of the CUDA driver API that seqfuse uses, loaded at first use. It is declared here, without cuda.h, so
// that the host code builds and its plans can be tested where there is no toolkit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sf::cuda {

using Result = int;
using ContextHandle = struct OpaqueContext*;
using LibraryHandle = struct OpaqueLibrary*;
using KernelHandle = struct OpaqueKernel*;

// CUlaunchAttribute.
struct LaunchAttribute {
  static constexpr int kProgrammaticStreamSerialization = 6;

  int id;
  alignas(8) uint32_t value[16];
};

// CUlaunchConfig.
struct LaunchRecord {
  uint32_t grid[3];
  uint32_t block[3];
  uint32_t shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  uint32_t attribute_count;
};

static_assert(sizeof(LaunchAttribute) == 72 && sizeof(LaunchRecord) == 56);

struct Api {
  Result (*init)(unsigned flags);
  Result (*error_name)(Result result, const char** name);
  Result (*error_text)(Result result, const char** text);
  Result (*device_count)(int* count);
  Result (*device_attribute)(int* value, int attribute, int device);
  Result (*retain_primary_context)(ContextHandle* context, int device);
  Result (*current_device)(int* device);
  Result (*push_context)(ContextHandle context);
  Result (*pop_context)(ContextHandle* context);
  Result (*load_library)(LibraryHandle* library, const void* image, int* jit_options, void** jit_values,
                         unsigned jit_count, int* options, void** values, unsigned count);
  Result (*library_kernel)(KernelHandle* kernel, LibraryHandle library, const char* name);
  Result (*set_kernel_attribute)(int attribute, int value, KernelHandle kernel, int device);
  Result (*launch)(const LaunchRecord* record, KernelHandle kernel, void** parameters, void** extra);
  Result (*fill_bytes)(void* target, unsigned char value, size_t count, void* stream);
  Result (*copy_to_host)(void* target, const void* source, size_t count, void* stream);
  Result (*synchronize)(void* stream);
  Result (*capture_status)(void* stream, int* status);
  Result (*encode_tensor_map)(void* map, int dtype, uint32_t rank, void* data, const uint64_t* sizes,
                              const uint64_t* byte_strides, const uint32_t* box, const uint32_t* element_strides,
                              int interleave, int swizzle, int l2_promotion, int out_of_bounds_fill);
};

// The initialised driver. Throws SF_DEVICE_ERROR if there is none, or none new enough.
const Api& api();

// Throws SF_DEVICE_ERROR with the driver's own words unless `result` is success. `doing` completes "failed while".
void check(Result result, const char* doing);

}  // namespace sf::cuda

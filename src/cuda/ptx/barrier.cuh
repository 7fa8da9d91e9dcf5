// Barriers and fences. All but the named barriers are Hopper's.
#pragma once

#include <cstdint>

namespace sf::cuda::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An mbarrier, in shared memory. A phase ends when all arrivals and all announced bytes have come in.
class Barrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Returns once the phase of this parity has ended. A new barrier counts as having ended one of parity 1.
  __device__ __forceinline__ void wait(uint32_t parity) {
    for ([[maybe_unused]] uint32_t tries = 0; !try_wait(parity); ++tries) {
#ifdef SF_BARRIER_TIMEOUT
      if (tries == 1U << 22) __trap();
#endif
    }
  }

  __device__ __forceinline__ uint32_t address() const { return shared_address(&state_); }

 private:
  __device__ __forceinline__ bool try_wait(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.b32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  uint64_t state_;
};

// Named barriers 1 to 15; 0 is __syncthreads(). `threads` counts those that wait and those that only arrive.
__device__ __forceinline__ void named_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Every thread calls this once the barriers are initialised, and before any is used.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

// Makes this thread's ordinary stores to shared memory visible to wgmma and the copy engine.
__device__ __forceinline__ void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace sf::cuda::ptx

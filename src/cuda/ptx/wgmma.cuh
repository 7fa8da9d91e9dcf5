// The warpgroup matrix instruction: d (64 x N, fp32) = a (64 x 16) b (N x 16)^T, plus d if `accumulate`.
#pragma once

#include <cstdint>

#include "cuda/ptx/convert.cuh"

namespace sf::cuda::ptx {

// Comes between ordinary writes to registers and a wgmma that reads them.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once all but the latest kPending committed groups are done.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// `b` is a shared-memory descriptor, and `a` is one too or four registers. An operand is "transposed" when its
// outer axis, not its depth, is the contiguous one.
template <int N>
struct Wgmma;

// Inline assembly has to name each accumulator, so the operand lists are spelt out once for each width in use.
// clang-format off
#define SF_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SF_NAMES_64 SF_NAMES_32 ", " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SF_NAMES_80 SF_NAMES_64 ", " \
    "%32, %33, %34, %35, %36, %37, %38, %39"
#define SF_NAMES_96 SF_NAMES_80 ", " \
    "%40, %41, %42, %43, %44, %45, %46, %47"
#define SF_NAMES_128 SF_NAMES_96 ", " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SF_NAMES_192 SF_NAMES_128 ", " \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SF_NAMES_256 SF_NAMES_192 ", " \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define SF_EIGHT(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                    "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define SF_SUMS_32 SF_EIGHT(0), SF_EIGHT(8)
#define SF_SUMS_64 SF_SUMS_32, SF_EIGHT(16), SF_EIGHT(24)
#define SF_SUMS_80 SF_SUMS_64, SF_EIGHT(32)
#define SF_SUMS_96 SF_SUMS_80, SF_EIGHT(40)
#define SF_SUMS_128 SF_SUMS_96, SF_EIGHT(48), SF_EIGHT(56)
#define SF_SUMS_192 SF_SUMS_128, SF_EIGHT(64), SF_EIGHT(72), SF_EIGHT(80), SF_EIGHT(88)
#define SF_SUMS_256 SF_SUMS_192, SF_EIGHT(96), SF_EIGHT(104), SF_EIGHT(112), SF_EIGHT(120)

#define SF_ISSUE(N, TYPE, FLAG, OPERANDS, ...)                                                            \
  asm volatile("{ .reg .pred p;\nsetp.ne.b32 p, " FLAG ", 0;\n"                                           \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" SF_NAMES_##N "}, "    \
               OPERANDS "; }" : SF_SUMS_##N : "r"(int{accumulate}), __VA_ARGS__)

#define SF_ISSUE_FOR_T(N, ...)                                                \
  if constexpr (std::same_as<T, BFloat16>) SF_ISSUE(N, "bf16", __VA_ARGS__);  \
  else SF_ISSUE(N, "f16", __VA_ARGS__)

// I0 to I6 are the operand numbers that follow the accumulators'.
#define SF_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                                               \
  template <>                                                                                                 \
  struct Wgmma<N> {                                                                                           \
    template <HalfWidth T, bool kTransposedA, bool kTransposedB>                                              \
    static __device__ __forceinline__ void issue(float (&d)[(N) / 2], uint64_t a, uint64_t b,                 \
                                                 bool accumulate) {                                           \
      SF_ISSUE_FOR_T(N, I0, I1 ", " I2 ", p, 1, 1, " I3 ", " I4,                                              \
                     "l"(a), "l"(b), "n"(int{kTransposedA}), "n"(int{kTransposedB}));                         \
    }                                                                                                         \
    template <HalfWidth T, bool kTransposedB>                                                                 \
    static __device__ __forceinline__ void issue(float (&d)[(N) / 2], const uint32_t (&a)[4], uint64_t b,     \
                                                 bool accumulate) {                                           \
      SF_ISSUE_FOR_T(N, I0, "{" I1 ", " I2 ", " I3 ", " I4 "}, " I5 ", p, 1, 1, " I6,                         \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposedB}));             \
    }                                                                                                         \
  };

SF_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
SF_WGMMA(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
SF_WGMMA(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
SF_WGMMA(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
SF_WGMMA(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
SF_WGMMA(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
SF_WGMMA(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
// clang-format on

}  // namespace sf::cuda::ptx

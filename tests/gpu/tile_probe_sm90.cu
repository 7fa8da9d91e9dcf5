// One warpgroup takes small integers through every copy, operand form and store of the tile layer.
#include "cuda/tile/channel.cuh"
#include "cuda/tile/product.cuh"
#include "cuda/tile/store.cuh"
#include "tile_probe.hpp"

namespace sf::cuda {

template <HalfWidth T, int N>
__device__ __forceinline__ void probe(const TileProbe& params) {
  struct Shared {
    SharedTile<T, kMmaRows, kProbeDepth> a;
    SharedTile<T, N, kProbeDepth> b;
    SharedTile<T, N, kMmaRows> s_transposed;
    WarpFragment<kProbeDepth> sb[kWarpgroupWarps];
    WarpFragment<N> ats[kWarpgroupWarps];
    Channel<1> channel;
  };
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.channel.init(kWarpgroupWarps);
  ptx::publish_barriers();
  if (threadIdx.x == 0) {
    ptx::Barrier& barrier = shared.channel.expect(0, shared.a.kBytes + shared.b.kBytes);
    shared.a.load(params.a, {0, params.first_row, 0}, barrier);
    shared.b.load(params.b, {0, 0, 0}, barrier);
  }
  __syncwarp();
  shared.channel.wait_full(0);

  Accumulator<N> s;
  start_product(s, shared.a.rows(), shared.b.rows());
  finish<0>(s);
  RegisterOperand<T, N> rounded;
  rounded.pack(s);
  store_transposed(shared.s_transposed, 0, rounded);
  ptx::fence_async_shared();
  __syncthreads();

  Accumulator<kProbeDepth> sb;
  Accumulator<N> ats;
  sb.clear();
  start_adding_product(sb, rounded, shared.b.columns());
  finish<0>(sb);
  start_product(ats, shared.a.template columns<kMmaRows>(kMmaRows), shared.s_transposed.rows());
  finish<0>(ats);

  const int warp = ptx::warp_in_group();
  shared.sb[warp].store(sb);
  shared.ats[warp].store(ats);
  ptx::fence_async_shared();
  for (int time = 0; time < 2; ++time) shared.sb[warp].add_to_global(params.sb + warp * 16 * kProbeDepth);
  shared.ats[warp].add_to_global(params.ats + warp * 16 * N);
  shared.ats[warp].drain();
  if constexpr (N % 32 == 0) {
    rounded.unpack(s);
    store_row(static_cast<T*>(params.s) + 256 * own_row(0), s, 0, 1, N - 8);
    store_row(static_cast<T*>(params.s) + 256 * own_row(1), s, 1, 1, N - 8);
  }
}

#define SF_PROBE(NAME, ...)                                                                                   \
  extern "C" __global__ void __launch_bounds__(kWarpgroupThreads) NAME(const __grid_constant__ TileProbe p) { \
    probe<__VA_ARGS__>(p);                                                                                    \
  }
SF_PROBE(sf_probe_bf16_64, BFloat16, 64)
SF_PROBE(sf_probe_bf16_80, BFloat16, 80)
SF_PROBE(sf_probe_bf16_128, BFloat16, 128)
SF_PROBE(sf_probe_f16_128, Float16, 128)

}  // namespace sf::cuda

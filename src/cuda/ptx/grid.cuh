// Programmatic dependent launch: the device's side of LaunchShape::overlaps_prior. Both do nothing before Hopper.
#pragma once

namespace sf::cuda::ptx {

// Returns once the kernel before this one on the stream has finished and its writes are visible.
__device__ __forceinline__ void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or left, the next kernel's blocks may take their places and run up to their wait.
__device__ __forceinline__ void allow_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace sf::cuda::ptx

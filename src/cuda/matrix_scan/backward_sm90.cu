// The backward pass's chunk kernels for Hopper, on wgmma.
#include "cuda/matrix_scan/gradients.cuh"
#include "cuda/matrix_scan/reverse_sweep.cuh"

namespace sf::cuda::matrix_scan {

// A state of 256 keys fills half the registers, and its kernels are not tuned.
// MAY_SPILL _k256_
SF_CHUNK_KERNELS(SF_GRADIENT_KERNELS_OF, sm90)
SF_CHUNK_KERNELS(SF_REVERSE_KERNELS_OF, sm90)

}  // namespace sf::cuda::matrix_scan

// The forward pass's chunk kernels for sm_80 and newer, on mma.sync.
#include "cuda/matrix_scan/forward_sweep.cuh"
#include "cuda/matrix_scan/prepare.cuh"

namespace sf::cuda::matrix_scan {

// A state of 256 keys fills half the registers, and its kernels are not tuned.
// MAY_SPILL _k256_
SF_CHUNK_KERNELS(SF_PREPARE_KERNELS_OF, portable)
SF_CHUNK_KERNELS(SF_FORWARD_KERNELS_OF, portable)

}  // namespace sf::cuda::matrix_scan

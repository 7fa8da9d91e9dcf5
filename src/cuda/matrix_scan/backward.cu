// The backward pass's chunk kernels for sm_80 and newer, on mma.sync.
#include "cuda/matrix_scan/gradients.cuh"
#include "cuda/matrix_scan/reverse_sweep.cuh"

namespace sf::cuda::matrix_scan {

// A state of 256 keys fills half the registers, and its kernels are not tuned.
// MAY_SPILL _k256_
// Six accumulators leave mma.sync no room for its operands.
// MAY_SPILL _gradients_
SF_CHUNK_KERNELS(SF_GRADIENT_KERNELS_OF, portable)
SF_CHUNK_KERNELS(SF_REVERSE_KERNELS_OF, portable)

}  // namespace sf::cuda::matrix_scan

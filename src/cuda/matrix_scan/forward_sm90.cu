// The forward pass's chunk kernels for Hopper, on wgmma.
#include "cuda/matrix_scan/forward_sweep.cuh"
#include "cuda/matrix_scan/prepare.cuh"

namespace sf::cuda::matrix_scan {

SF_CHUNK_KERNELS(SF_PREPARE_KERNELS_OF, sm90)
SF_CHUNK_KERNELS(SF_FORWARD_KERNELS_OF, sm90)

}  // namespace sf::cuda::matrix_scan

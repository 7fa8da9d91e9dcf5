// The forward pass's sweeps for Hopper, on wgmma.
#include "cuda/matrix_scan/forward_sweep.cuh"

namespace sf::cuda::matrix_scan {

SF_CHUNK_KERNELS(SF_FORWARD_KERNELS_OF, sm90)

}  // namespace sf::cuda::matrix_scan

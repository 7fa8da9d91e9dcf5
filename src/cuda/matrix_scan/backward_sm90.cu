// The backward pass's sweeps for Hopper, on wgmma.
#include "cuda/matrix_scan/reverse_sweep.cuh"

namespace sf::cuda::matrix_scan {

SF_CHUNK_KERNELS(SF_REVERSE_KERNELS_OF, sm90)

}  // namespace sf::cuda::matrix_scan

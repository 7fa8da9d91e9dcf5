// The gradients of q and k for Hopper, on wgmma.
#include "cuda/matrix_scan/gradients.cuh"

namespace sf::cuda::matrix_scan {

SF_CHUNK_KERNELS(SF_GRADIENT_KERNELS_OF, sm90)

}  // namespace sf::cuda::matrix_scan

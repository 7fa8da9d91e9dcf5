// The gradients of q and k for sm_80 and newer, on mma.sync.
#include "cuda/matrix_scan/gradients.cuh"

namespace sf::cuda::matrix_scan {

// Six accumulators leave mma.sync no room for its operands.
// MAY_SPILL _portable
SF_CHUNK_KERNELS(SF_GRADIENT_KERNELS_OF, portable)

}  // namespace sf::cuda::matrix_scan

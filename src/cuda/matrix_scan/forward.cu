// The forward pass's sweeps for sm_80 and newer, on mma.sync.
#include "cuda/matrix_scan/forward_sweep.cuh"

namespace sf::cuda::matrix_scan {

// mma.sync needs registers for both operands. With 256 keys that costs up to some hundreds of bytes.
// MAY_SPILL _portable
SF_CHUNK_KERNELS(SF_FORWARD_KERNELS_OF, portable)

}  // namespace sf::cuda::matrix_scan

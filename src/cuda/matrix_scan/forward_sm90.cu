// The forward pass's sweeps for Hopper, on wgmma.
#include "cuda/matrix_scan/forward_sweep.cuh"

namespace sf::cuda::matrix_scan {

// A state of 256 keys fills half the registers, and two of the loop's numbers do not fit.
// MAY_SPILL _k256_
SF_CHUNK_KERNELS(SF_FORWARD_KERNELS_OF, sm90)

}  // namespace sf::cuda::matrix_scan

// wgmma with 32 columns.
#pragma once

#include "cuda/ptx/wgmma.cuh"

namespace sf::cuda::ptx {

#define SF_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SF_SUMS_32 SF_EIGHT(0), SF_EIGHT(8)

SF_WGMMA(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22")

}  // namespace sf::cuda::ptx

#!/usr/bin/env bash
# Cross-compiles the C++ tests for AArch64 in build-arm/ and runs them, with the NEON kernels, under QEMU.
# It shows that the results are right and says nothing of speed.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
export PATH=$PWD/.venv/bin:$PATH

install_packages "${arm_packages[@]}"

step "Building for AArch64"
cmake -S . -B build-arm -G Ninja --toolchain cmake/aarch64-linux-gnu.cmake --log-level WARNING \
  -DSEQFUSE_CUDA=OFF -DSEQFUSE_TESTS=ON -DSEQFUSE_WERROR=ON -DSEQFUSE_GTEST_SOURCE=/usr/src/googletest
cmake --build build-arm --target seqfuse_tests --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

step "C++ tests under QEMU"
ctest --test-dir build-arm --output-on-failure --no-tests=error

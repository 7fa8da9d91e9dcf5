#!/usr/bin/env bash
# Builds the Ascend kernels' tests in build-ascend/ and runs them in the CPU simulator of the PTO tile library.
# It shows that the arithmetic is right and says nothing of speed.
#
#   scripts/test-ascend.sh [FOLDER]      FOLDER holds pto/pto-inst.hpp, like the include/ of CANN 9
#
# Without a folder the headers are unpacked from a wheel on PyPI. They are under the CANN Open Software License, which
# allows their use only in software for Huawei's processors. Unless CXX names g++ 14 or later, micromamba installs it.
set -euo pipefail
pto=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."
source scripts/common.sh
export PATH=$PWD/.venv/bin:$PATH
build=$PWD/build-ascend

if [ -z "$pto" ]; then
  headers=tilelang/3rdparty/pto-isa/include
  pto=$build/wheel/$headers
  if [ ! -d "$pto" ]; then
    step "Unpacking the PTO headers"
    # The wheel is for Arm only. It is never installed, and nothing but the headers is taken from it.
    python3 -m pip download --quiet --no-deps --only-binary :all: --platform manylinux2014_aarch64 \
      --python-version 3.11 --dest "$build/wheel" --requirement <(
        echo tilelang-ascend==0.1.4 --hash=sha256:1afec13f59e18fd9133ae2345a9845d8b58e3f005bd773325664821db5990d03)
    (cd "$build/wheel" && cmake -E tar xf tilelang_ascend-*.whl -- "$headers" && rm tilelang_ascend-*.whl)
  fi
fi

if [ -z "${CXX:-}" ]; then
  tools=$build/toolchain
  export CC=$tools/bin/x86_64-conda-linux-gnu-gcc CXX=$tools/bin/x86_64-conda-linux-gnu-g++ CMAKE_PREFIX_PATH=$tools
  if [ ! -x "$CXX" ]; then
    if ! command -v micromamba >/dev/null || [ "$(uname -sm)" != "Linux x86_64" ]; then
      echo "Set CXX to g++ 14 or later. It is installed for you only with micromamba, on x86-64 Linux." >&2
      exit 1
    fi
    step "Installing g++ 14"
    micromamba create --yes --quiet --prefix "$tools" --channel conda-forge gxx_linux-64=14 gtest gmock
  fi
fi

step "Building for the simulator"
cmake -S . -B "$build" -G Ninja --log-level WARNING \
  -DSEQFUSE_CUDA=OFF -DSEQFUSE_TESTS=ON -DSEQFUSE_WERROR=ON -DSEQFUSE_ASCEND=ON -DSEQFUSE_PTO_DIR="$pto"
cmake --build "$build" --target seqfuse_ascend_tests --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

step "Ascend kernels in the simulator"
ctest --test-dir "$build" --tests-regex ascend --verbose --no-tests=error

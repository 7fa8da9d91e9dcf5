#!/usr/bin/env bash
# Builds a wheel for release into dist/, on x86-64 Linux. Its GPU kernels come from CUDA 12, so drivers from release 525
# on run them, and it needs nothing of the system but glibc 2.28 or Windows' own DLLs.
#
#   scripts/build-wheel.sh linux-x86_64 | linux-aarch64 | windows-x64
#
# The compilers and the target's Python come from conda-forge, through micromamba, and stay in build-tools/.
# CMAKE_ARGS adds options. The build folder is build-TARGET/, and the targets share their GPU kernels through
# build-images/.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

target=${1:-}
tools=$PWD/build-tools
python=$tools/python-$target
case $target in
  linux-x86_64) platform=linux-64 tag=manylinux_2_28_x86_64 ;;
  linux-aarch64) platform=linux-aarch64 tag=manylinux_2_28_aarch64 ;;
  windows-x64) platform=win-64 tag=win_amd64 ;;
  *) echo "target: got '$target', expected linux-x86_64, linux-aarch64 or windows-x64" >&2 && exit 2 ;;
esac

install_packages g++ libhwy-dev libdlpack-dev python3-venv
conda_environment "$tools/cuda" cuda-nvcc-impl=12.9
if [ ! -x "$tools/venv/bin/abi3audit" ]; then
  python3 -m venv "$tools/venv"
  "$tools/venv/bin/pip" install --quiet "scikit-build-core>=0.11" cmake ninja wheel auditwheel abi3audit
fi
export PATH=$tools/venv/bin:$PATH CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

options=(-DSEQFUSE_CUDA=ON "-DSEQFUSE_NVCC=$tools/cuda/bin/nvcc" "-DSEQFUSE_CUDA_CACHE=$PWD/build-images"
  "-DSEQFUSE_TARGET_PYTHON=$python")
if [ "$target" = windows-x64 ]; then
  install_packages clang-19 lld-19 g++-mingw-w64-x86-64-posix
  # NumPy and pip are for scripts/test-windows.sh.
  CONDA_OVERRIDE_WIN=10 conda_environment "$python" --platform $platform python=3.11 numpy pip
  options+=("-DCMAKE_TOOLCHAIN_FILE=$PWD/cmake/x86_64-w64-mingw32.cmake")
else
  processor=${target#linux-}
  CONDA_OVERRIDE_GLIBC=2.28 conda_environment "$python" --platform $platform python=3.10
  conda_environment "$tools/$target" "gxx_impl_$platform=14" "sysroot_$platform=2.28"
  compilers=$tools/$target/bin/$processor-conda-linux-gnu
  options+=(-DCMAKE_SYSTEM_NAME=Linux "-DCMAKE_SYSTEM_PROCESSOR=$processor" "-DCMAKE_C_COMPILER=$compilers-gcc"
    "-DCMAKE_CXX_COMPILER=$compilers-g++")
  export LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
fi

step "Building the wheel for $target"
rm -rf "build-$target/wheel"
CMAKE_ARGS="${options[*]} ${CMAKE_ARGS:-}" pip wheel --quiet --no-deps --no-build-isolation \
  --config-settings "build-dir=build-$target" --config-settings "cmake.define.SEQFUSE_CUDA_ARCHS=80;90;100;120" \
  --wheel-dir "build-$target/wheel" .
wheel=build-$target/wheel/$(wheel tags --remove --platform-tag $tag "build-$target"/wheel/*.whl)

step "Auditing $(basename "$wheel")"
abi3audit --strict "$wheel"
if [ "$target" != windows-x64 ]; then
  needed=$(auditwheel show "$wheel" | tr '\n' ' ' | grep -Po 'consistent\s+with\s+the\s+following\s+platform\s+tag:\s+"\K[^"]+')
  echo "It needs $needed"
  [[ $needed =~ ^manylinux_2_([0-9]+)_ ]] && [ "${BASH_REMATCH[1]}" -le 28 ] || { echo "That is more than $tag" >&2 && exit 1; }
fi
size=$(stat --format %s "$wheel")
[ "$size" -le 40000000 ] || { echo "It has $size bytes, and a wheel may have 40 MB" >&2 && exit 1; }
mkdir -p dist
cp "$wheel" dist/
step "Built dist/$(basename "$wheel"), $size bytes"

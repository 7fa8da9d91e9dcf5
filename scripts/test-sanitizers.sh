#!/usr/bin/env bash
# Builds the C++ tests without the GPU kernels and runs them under the compiler's sanitizers.
#
#   scripts/test-sanitizers.sh [address] [thread] [fuzz]      (default: address and thread)
#
#   address   AddressSanitizer and UndefinedBehaviorSanitizer, in build-address/
#   thread    ThreadSanitizer, in build-thread/
#   fuzz      The fuzzer of the C interface alone, in the address build: FUZZ_SECONDS (600) from FUZZ_SEED (1)
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
export PATH=$PWD/.venv/bin:$PATH
export ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1 # the fuzzer then names its call

# build NAME FLAGS. Under a sanitizer Highway would turn on assertions, which need its shared library.
build() {
  step "Building in build-$1"
  cmake -S . -B "build-$1" -G Ninja --log-level WARNING -DSEQFUSE_CUDA=OFF -DSEQFUSE_TESTS=ON -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="-O1 -g1 -DHWY_IS_DEBUG_BUILD=0 $2"
  cmake --build "build-$1" --target seqfuse_tests --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
}

# Checking scopes would keep every vector of every kernel in memory.
build_address() {
  build address "-D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
-fno-sanitize-address-use-after-scope"
}

run_address() {
  build_address
  step "C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer"
  build-address/tests/cpp/seqfuse_tests --gtest_brief=1
}

run_thread() {
  build thread -fsanitize=thread
  step "C++ tests under ThreadSanitizer"
  # By default it ends the child of a threaded program as soon as that starts a thread, which one test does.
  TSAN_OPTIONS="halt_on_error=1 die_after_fork=0" build-thread/tests/cpp/seqfuse_tests --gtest_brief=1
}

run_fuzz() {
  build_address
  step "Fuzzing the C interface"
  FUZZ_SECONDS=${FUZZ_SECONDS:-600} build-address/tests/cpp/seqfuse_tests --gtest_filter='Fuzz.*'
}

[ $# -gt 0 ] || set -- address thread
for name in "$@"; do
  [[ $name =~ ^(address|thread|fuzz)$ ]] || { echo "got step '$name', expected address, thread or fuzz" >&2 && exit 2; }
done
for name in "$@"; do "run_$name"; done
step "Passed"

#!/usr/bin/env bash
# Sets everything up, then runs the C++ and Python tests: on each instruction set of this CPU, and on a GPU if there
# is one.
#
#   scripts/test.sh [--no-setup] [PYTEST ARGUMENT ...]
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

if [ "${1:-}" = --no-setup ]; then
  shift
else
  CMAKE_ARGS="-DSEQFUSE_TESTS=ON ${CMAKE_ARGS:-}" scripts/setup.sh test
fi
export PATH=$PWD/.venv/bin:$PATH

step "C++ tests"
cmake --build build
ctest --test-dir build --output-on-failure --no-tests=error

step "Python tests"
pytest --quiet "$@"

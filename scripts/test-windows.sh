#!/usr/bin/env bash
# Builds the Windows wheel and the C++ tests, and runs both under Wine: the wheel in a Windows Python whose path has
# spaces and Chinese characters. It shows that the CPU's results are right, and says nothing of speed or of a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

install_packages wine wine64 googletest
# SEQFUSE_WERROR would also refuse the few registers that CUDA 12 spills.
CXXFLAGS=-Werror CMAKE_ARGS="-DSEQFUSE_TESTS=ON -DSEQFUSE_GTEST_SOURCE=/usr/src/googletest ${CMAKE_ARGS:-}" \
  scripts/build-wheel.sh windows-x64
build=$PWD/build-windows-x64
export PATH=$PWD/build-tools/venv/bin:$PATH WINEPREFIX=$build/wine WINEDEBUG=-all LC_ALL=C.UTF-8

step "C++ tests under Wine"
cmake --build "$build" --target seqfuse_tests
ctest --test-dir "$build" --output-on-failure --no-tests=error

step "The wheel in a Windows Python"
# Python under Wine accepts only a pipe or a terminal for its standard streams.
windows_python() { true | wine "$home/python.exe" "$@" 2>&1 | cat; }
home="$build/用户 files"
rm -rf "$home"
cp -r build-tools/python-windows-x64 "$home"
# micromamba lays pure packages out as on Linux.
cp -r "$home"/lib/python3*/site-packages "$home/Lib/" && rm -r "${home:?}/lib"
# NumPy needs Microsoft's C library, which conda-forge's Python brings, in place of Wine's.
export WINEPATH="Z:$home;Z:$home/Library/bin" WINEDLLOVERRIDES=ucrtbase=n,b
windows_python -m pip install --quiet --no-index --no-deps "$build"/wheel/*.whl
windows_python tests/wheel/check_operators.py
PYTHONIOENCODING=gbk windows_python -m seqfuse doctor | iconv --from-code GBK --to-code UTF-8
step "Passed"

#!/usr/bin/env bash
# Runs a Linux wheel of scripts/build-wheel.sh on the oldest system that it claims: Python 3.10 on glibc 2.28, under
# QEMU for AArch64.
#
#   scripts/test-wheel.sh linux-x86_64 | linux-aarch64
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

target=${1:-}
processor=${target#linux-}
tools=$PWD/build-tools
sysroot=$tools/$target/$processor-conda-linux-gnu/sysroot
case $target in
  linux-x86_64) # the compiler's folder has the libstdc++ that NumPy needs
    start=("$sysroot/lib64/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$sysroot/lib64:$tools/$target/lib")
    ;;
  linux-aarch64)
    install_packages qemu-user
    start=(qemu-aarch64 -L "$sysroot" -cpu cortex-a72)
    ;;
  *) echo "target: got '$target', expected linux-x86_64 or linux-aarch64" >&2 && exit 2 ;;
esac
packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT

step "Installing the wheel and NumPy"
"$tools/venv/bin/pip" install --quiet --no-compile --target "$packages" --only-binary :all: --python-version 3.10 \
  --platform "manylinux_2_28_$processor" --platform "manylinux2014_$processor" "build-$target"/wheel/*.whl numpy

target_python() { PYTHONPATH=$packages "${start[@]}" "$tools/python-$target/bin/python3.10" "$@"; }
step "Running each operator"
target_python -c '
import os, seqfuse
libc = os.confstr("CS_GNU_LIBC_VERSION")
print(libc, *seqfuse.cpu_isas())
assert libc == "glibc 2.28"'
target_python tests/wheel/check_operators.py
step "Passed"

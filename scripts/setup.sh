#!/usr/bin/env bash
# Installs what the build needs, builds seqfuse in build/ and installs it in .venv. Run it again after any change.
#
#   scripts/setup.sh [EXTRAS]     extras of pyproject.toml, separated by commas (default: bench)
#
# PYTHON picks the interpreter of a new .venv, and CMAKE_ARGS adds options such as -DSEQFUSE_CUDA=OFF.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

install_packages "${build_packages[@]}"

if [ ! -x .venv/bin/pip ]; then
  step "Creating .venv"
  "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "seqfuse needs Python 3.10 or newer")'
  "${PYTHON:-python3}" -m venv .venv
fi
export PATH=$PWD/.venv/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet --upgrade "pip>=23.1" "scikit-build-core>=0.11"
if ! printf '%s\n' 3.24 "$(cmake --version 2>/dev/null | awk 'NR == 1 { print $3 }')" | sort --check=quiet -V; then
  pip install --quiet cmake ninja
fi

step "Building seqfuse and installing it with its Python packages (minutes, the first time)"
command -v nvcc >/dev/null || [ -x "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" ] ||
  echo "nvcc was not found, so this build is CPU-only"
pip install --no-build-isolation --no-compile --constraint scripts/constraints.txt --config-settings build-dir=build \
  ".[${1:-bench}]" | { grep --line-buffered -v '^Requirement already satisfied' || true; }
seqfuse --version

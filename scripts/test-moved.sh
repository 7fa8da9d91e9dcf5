#!/usr/bin/env bash
# Installs a wheel beside torch in a conda environment, moves that with conda-pack, and uses it with no network.
#
#   scripts/test-moved.sh [WHEEL]      (default: that of scripts/build-wheel.sh linux-x86_64)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
wheel=$(realpath -e "${1:-$(echo "$root"/build-linux-x86_64/wheel/*.whl)}")
source "$root/scripts/common.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

conda_environment "$root/build-tools/conda-pack" conda-pack
conda_environment "$work/first" python=3.12 pip numpy pytorch-cpu
first/bin/pip install --quiet --no-index --no-deps "$wheel"
first/bin/seqfuse shims install

step "Moving it"
"$root/build-tools/conda-pack/bin/conda-pack" --quiet --prefix first --output packed.tar
rm -rf first
moved=$work/another/place
mkdir -p "$moved"
tar -xf packed.tar -C "$moved"

# In a network namespace of its own, with nothing on the PATH but the environment.
offline() { unshare --map-root-user --net env -i "HOME=$work" "PATH=$moved/bin" "$@"; }
step "Using it offline"
offline conda-unpack
offline seqfuse doctor
offline python "$root/tests/wheel/check_operators.py"
offline python "$root/tests/wheel/check_shims.py"
step "Passed"

#!/usr/bin/env bash
# Checks an already built seqfuse on a GPU. It builds nothing and needs no network.
#
#   scripts/gpu-check.sh [-k PYTEST_EXPRESSION] [-c 'CASE ...'] [-o FOLDER] [STEP ...]
#
#   tests       the Python tests marked gpu, but not large, and the C++ test programs under build/tests/gpu
#   portable    the same Python tests on the portable kernels, for the operators that have Hopper ones as well
#   ptx         the same Python tests on kernels that the driver compiles from PTX, as on a card newer than the build
#   large       the tests that need most of the GPU's memory, alone
#   memcheck    compute-sanitizer on the tests marked sanitize; so are racecheck, synccheck and initcheck
#   bench       seqfuse bench on the cases of -c (default: all)
#
# The default is: tests portable large memcheck racecheck bench. Logs and results go to FOLDER (default: build/gpu-check).
# PYTHON is an interpreter that can import seqfuse and torch (default: .venv's, else python3), WORKERS the number of
# test processes (default: 4), and STEP_SECONDS the time after which a step is stopped (default: 900).
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

filter="" cases=() folder=build/gpu-check
while getopts k:c:o: option; do
  case $option in
    k) filter=$OPTARG ;;
    c) read -ra cases <<<"$OPTARG" ;;
    o) folder=$OPTARG ;;
    *) exit 2 ;;
  esac
done
shift $((OPTIND - 1))
[ $# -gt 0 ] || set -- tests portable large memcheck racecheck bench
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
pytest=("$python" -m pytest --quiet --tb=short --durations=5 -p no:cacheprovider -k "$filter")

limited() { timeout --kill-after 5 "${STEP_SECONDS:-900}" "$@"; }

check_tests() {
  local program status=0
  for program in build/tests/gpu/*; do
    if [ -f "$program" ] && [ -x "$program" ]; then limited "$program" --gtest_brief=1 || status=1; fi
  done
  limited "${pytest[@]}" -m "gpu and not large" -n "${WORKERS:-4}" && return $status
}

check_portable() {
  SEQFUSE_CUDA_PATH=portable limited "${pytest[@]}" -m "gpu and not large" -n "${WORKERS:-4}" \
    tests/python/test_{delta_rule,ssd,matrix_scan,fla_compat}*.py
}

check_ptx() (
  copy=$(mktemp -d)
  trap 'rm -rf "$copy"' EXIT
  limited "$python" scripts/keep_ptx.py "$copy" &&
    PYTHONPATH=$copy${PYTHONPATH:+:$PYTHONPATH} limited "${pytest[@]}" -m "gpu and not large" -n "${WORKERS:-4}"
)

check_large() {
  local no_test_matched=5
  limited "${pytest[@]}" -m "gpu and large" || { [ $? = $no_test_matched ] && [ -n "$filter" ]; }
}

# Without torch's caching and the tests' guard bands, each tensor is an allocation whose ends the sanitizer knows.
sanitize() {
  local only_ours=(--kernel-name kns=sf_)
  [ "$1" != initcheck ] || only_ours=()  # it must see torch's kernels write the inputs
  PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    limited compute-sanitizer --tool "$1" "${only_ours[@]}" --report-api-errors no --error-exitcode 1 \
    "${pytest[@]}" -m "gpu and sanitize" --no-guards
}
check_memcheck() { sanitize memcheck; }
check_racecheck() { sanitize racecheck; }
check_synccheck() { sanitize synccheck; }
check_initcheck() { sanitize initcheck; }

check_bench() { limited "$python" -m seqfuse bench "${cases[@]}" --device cuda --json "$folder/bench.json"; }

for name in "$@"; do
  declare -F "check_$name" >/dev/null || { echo "STEP: got $name, expected one listed at the top of $0" >&2; exit 2; }
done
# Without this the tests would skip, and so pass, on a machine whose GPU torch cannot use.
export SEQFUSE_TESTS_NEED_GPU=1
mkdir -p "$folder"
failed=()
for name in "$@"; do
  step "$name"
  "check_$name" 2>&1 | tee "$folder/$name.log" || failed+=("$name")
done
[ ${#failed[@]} = 0 ] || { step "Failed: ${failed[*]}"; exit 1; }
step "Passed: $*"

#!/usr/bin/env bash
# Runs the linters on all code, and reports every one that fails.
#
#   scripts/lint.sh [clang-format] [ruff] [mypy] [clang-tidy]      (default: all four)
#
# They come from .venv (scripts/setup.sh test,lint) or else the PATH. clang-tidy reads build/compile_commands.json.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
export PATH=$PWD/.venv/bin:$PATH

sources() { git ls-files --cached --others --exclude-standard -z -- "$@"; }

lint_clang-format() { sources '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror; }
lint_ruff() { ruff format --check --diff --quiet && ruff check; }
lint_mypy() { mypy; }

# Sources outside the build borrow the flags of a neighbour. nvcc's own warnings are the check of .cu files, and g++'s
# that of the Ascend code, which needs headers that the default build lacks.
lint_clang-tidy() {
  python3 scripts/tidy_commands.py build || return
  sources '*.c' '*.cpp' ':!tests/ascend' | xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build/tidy --quiet 2>&1 |
    { grep -Ev '^[0-9]+ warnings? generated' || true; }
}

[ $# -gt 0 ] || set -- clang-format ruff mypy clang-tidy
failed=()
for linter in "$@"; do
  step "$linter"
  "lint_$linter" || failed+=("$linter")
done
[ ${#failed[@]} = 0 ] || { echo "Failed: ${failed[*]}" >&2; exit 1; }

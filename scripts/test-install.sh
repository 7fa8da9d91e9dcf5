#!/usr/bin/env bash
# Installs the C library to a temporary prefix, checks what it exports and links, and runs the examples against it.
#
#   scripts/test-install.sh [BUILD]      (a configured build folder; default: build)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
build=$(realpath "${1:-$root/build}")
source "$root/scripts/common.sh"
export PATH=$root/.venv/bin:$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() { printf '%s\n' "$@" >&2; exit 1; }

step "Installing"
cmake --build "$build" --target seqfuse
cmake --install "$build" --component library --prefix "$work/prefix" >/dev/null
library=$(find "$work/prefix" -name libseqfuse.so)
headers=(-I "$work/prefix/include" -isystem "$work/prefix/include/seqfuse/dependencies")
strict=(-Wall -Wextra -Wpedantic -Werror -fsyntax-only)

step "Headers"
for header in "$work"/prefix/include/seqfuse/*.h; do "${CC:-cc}" -std=c99 "${strict[@]}" "${headers[@]}" "$header"; done
"${CXX:-c++}" -std=c++17 "${strict[@]}" "${headers[@]}" -x c++ - <<<'#include <seqfuse/seqfuse.hpp>'

step "Exports"
exported=$(nm --dynamic --defined-only --format=just-symbols "$library" | sed 's/@.*//' | sort -u)
declared=$("${CC:-cc}" -E "${headers[@]}" "$work/prefix/include/seqfuse/seqfuse.h" | grep -oP '\bsf_\w+(?=\()' | sort -u)
diff <(echo "$declared") <(echo "$exported") || fail "seqfuse.h (<) and the library's exports (>) differ"
for operator in $(sed -n 's/^sf_\(.*\)_plan$/\1/p' <<<"$exported"); do
  grep -qF "SEQFUSE_OPERATOR($operator)" "$work/prefix/include/seqfuse/seqfuse.hpp" || fail "seqfuse.hpp lacks $operator"
done

step "Dependencies"
needed=$(readelf --dynamic "$library" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')
echo "$needed"
if foreign=$(grep -Ev '^(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi)\.so|ld-linux)' <<<"$needed"); then
  fail "The library links to more than the C and C++ runtimes:" "$foreign"
fi

for language in c cpp; do
  step "examples/$language"
  cmake -S "$root/examples/$language" -B "$work/$language" -DCMAKE_PREFIX_PATH="$work/prefix" >/dev/null
  cmake --build "$work/$language" >/dev/null
  "$work/$language/attention"
done

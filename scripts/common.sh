# What the other scripts share. Source this file.

build_packages=(g++ cmake ninja-build libhwy-dev libdlpack-dev libgtest-dev libgmock-dev python3-dev python3-venv)
arm_packages=(g++-aarch64-linux-gnu qemu-user googletest)

step() { printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# Installs those of the given Debian packages that are missing. On another system it only names them.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here. If a later step fails, install the equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  step "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}"
}

# Makes a folder of conda-forge packages, unless it is there: conda_environment FOLDER [OPTION...] PACKAGE...
conda_environment() {
  [ ! -s "$1/conda-meta/history" ] || return 0
  command -v micromamba >/dev/null || { echo "This needs micromamba, which conda-forge has" >&2 && return 1; }
  step "Installing ${*:2}"
  micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@" ||
    { echo "micromamba could not install ${*:2}" >&2 && return 1; }
}

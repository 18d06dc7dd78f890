# Sourced by ./dev and the other scripts.

say() { printf '\033[1m==> %s\033[0m\n' "$*" >&2; }
die() { echo "${0##*/}: $*" >&2; exit 1; }

is_installed() { [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

# Installs those of the Debian packages that are missing.
apt_install() {
  local missing=() package sudo=()
  for package in "$@"; do is_installed "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  ((EUID == 0)) || sudo=(sudo)
  command -v apt-get >/dev/null && "${sudo[@]}" apt-get update -qq &&
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
      "${missing[@]}" >/dev/null
}

require_packages() { apt_install "$@" || die "this needs the Debian packages $*"; }

# Runs a GoogleTest command in shards, since most tests keep only one core busy. Tests come in
# groups of one for each target, so a prime count spreads the slow ones.
run_gtest() {
  say "Running the C++ tests"
  seq 0 12 | GTEST_TOTAL_SHARDS=13 \
    xargs -P "$(getconf _NPROCESSORS_ONLN)" -I{} env GTEST_SHARD_INDEX={} "$@" --gtest_brief=1
}

if command -v ccache >/dev/null; then export CMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=ccache; fi

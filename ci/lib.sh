# shellcheck shell=bash
# What the scripts in ci/ share. Sourcing it moves to the root of the repository.
#
# Every `need_*` function installs only what is missing, on Debian or Ubuntu. All of them print to
# stderr alone, which leaves stdout to the program that a script runs.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}
export OSC_PEERS_DIR=${OSC_PEERS_DIR:-$HOME/.cache/osc-peers}

say() { printf '%s\n' "$*" >&2; }

die() {
  say "error: $*"
  exit 1
}

have() { command -v "$1" >/dev/null; }

# step TITLE COMMAND...: runs the command under a heading, and tells how long it took.
step() {
  local title=$1 start=$SECONDS
  shift
  say "==> $title"
  "$@"
  say "<== $title: $((SECONDS - start)) s"
}

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    have sudo || die "there is no sudo, so run this as root: $*"
    sudo "$@"
  fi
}

# need_packages PACKAGE...
need_packages() {
  if ! have apt-get; then
    say "note: there is no apt-get, so install the equivalents of these yourself: $*"
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  as_root apt-get update -qq >&2
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

rust_is_recent() {
  local oldest version
  oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  version=$(cargo --version 2>/dev/null | cut -d ' ' -f 2) &&
    printf '%s\n' "$oldest" "$version" | sort --check=quiet --version-sort
}

# need_rust: a toolchain that can build the workspace, from rustup if the present one cannot.
need_rust() {
  rust_is_recent && return
  PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
  hash -r
  rust_is_recent && return
  if have rustup; then
    rustup toolchain install stable --profile minimal >&2
  else
    need_packages ca-certificates curl
    curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs |
      sh -s -- -y --profile minimal --no-modify-path >&2
  fi
  hash -r
  export RUSTUP_TOOLCHAIN=stable
}

need_rust_linters() {
  cargo fmt --version &>/dev/null || rustup component add rustfmt >&2
  cargo clippy --version &>/dev/null || rustup component add clippy >&2
}

# need_build_tools: all that `cargo build` needs.
need_build_tools() {
  local packages=(build-essential pkg-config libclang-dev)
  [[ -n ${UCX_DIR:-} ]] || packages+=(libucx-dev)
  need_packages "${packages[@]}"
  need_rust
}

# build_workspace [OPTION...]: builds the libraries and programs. With an example, the
# dependencies have the features that they have for the tests, so the engine is compiled once for both.
build_workspace() { cargo build --locked --workspace --lib --bins --example hello "$@"; }

# test_binary NAME [OPTION...]: builds that integration test as `cargo test --workspace` does, and prints its path.
test_binary() {
  cargo test --locked --workspace --test "$1" "${@:2}" --no-run --message-format json-render-diagnostics |
    sed -n 's|.*"executable":"\([^"]*/deps/'"$1"'-[^"]*\)".*|\1|p' | grep .
}

# need_conda_prefix NAME FILE SPEC...: makes $OSC_PEERS_DIR/NAME from conda-forge, unless it has FILE.
need_conda_prefix() {
  local prefix=$OSC_PEERS_DIR/$1 file=$2
  shift 2
  [[ -e $prefix/$file ]] || micromamba create -y -q -p "$prefix" -c conda-forge "$@" >&2
}

# need_current_peers: Open MPI 5 and MPICH 5, each with a current UCX, if there is a micromamba.
need_current_peers() {
  have micromamba || return 0
  need_conda_prefix ompi5 bin/mpirun openmpi=5 ucx
  need_conda_prefix mpich5 bin/mpiexec mpich=5 ucx
}

# shellcheck shell=bash disable=SC2034
# Sourced by the other scripts. Moves to the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Outside the checkout, so that a fresh clone starts warm.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/megalith
export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache}

export RC_PARAMS=${RC_PARAMS:-seed=1}  # The property tests give the same cases each time.

# pip fetches Apache Arrow, and where there is nvcc, cuDNN's front end.
build_packages=(
  bubblewrap ca-certificates ccache cmake g++ git ninja-build pkg-config python3-pip
  libcli11-dev libcurl4-openssl-dev libfmt-dev libgloo-dev libhwy-dev libpcre2-dev libre2-dev
  libseccomp-dev libsentencepiece-dev libsimdjson-dev libutf8proc-dev libxxhash-dev libzstd-dev
  libisal-dev libmicrohttpd-dev libprotozero-dev libssl-dev libyaml-cpp-dev nlohmann-json3-dev
  zlib1g-dev
)
test_packages=(
  iproute2 libgmock-dev libgtest-dev librandom123-dev librapidcheck-dev openmpi-bin python3-venv
  strace zstd
)

say() { printf '==> %s\n' "$*" >&2; }

# phase NAME COMMAND...: runs it, and prints its time.
phase() {
  local start=$SECONDS
  "${@:2}"
  say "$1: $((SECONDS - start)) s"
}

fail() {
  printf 'error: %s\n' "$1" >&2
  exit "${2:-1}"
}

apt_get() {
  local sudo=()
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "there is no sudo here; as root, run: apt-get $*"
    sudo=(sudo)
  fi
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@" >&2
}

# Installs those of the packages that are missing.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "not Debian or Ubuntu, so these or their equivalents must be installed already: $*"
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Abbrev}' "$package" 2>/dev/null) == ?i* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  apt_get update || say "some package lists could not be updated; trying with the rest"
  apt_get install -y --no-install-recommends "${missing[@]}"
}

# One job for each core, as far as memory allows 1.5 GiB each. A container may have less memory
# than /proc/meminfo shows.
job_count() {
  local bytes file limit cores
  bytes=$(($(awk '/^MemAvailable:/ {print $2}' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit=$(cat "$file" 2>/dev/null || true)
    if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  limit=$((bytes / (1536 << 20)))
  cores=$(env -u OMP_NUM_THREADS nproc)
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((limit < 1 ? 1 : limit < cores ? limit : cores))}"
}

# build PRESET TARGET...
build() {
  # The modules' options are always passed, so that one run's choice does not stay in CMake's cache.
  local options=(
    "-DMEGALITH_ARROW=${MEGALITH_ARROW:-ON}"
    "-DPYARROW_ROOT=${PYARROW_ROOT:-}"
    "-DMEGALITH_CUDA=${MEGALITH_CUDA:-ON}"
    "-DMEGALITH_CUDA_ARCHITECTURES=${MEGALITH_CUDA_ARCHITECTURES:-80;89;90;100;120}"
    "-DCMAKE_UNITY_BUILD=${MEGALITH_UNITY:-ON}"
    ${MEGALITH_WERROR:+"-DMEGALITH_WERROR=$MEGALITH_WERROR"}
  )
  cmake --preset "$1" --log-level=WARNING "${options[@]}" >/dev/null
  ninja -C "build/$1" -j "$(job_count)" "${@:2}" >&2
}

# beside COMMAND...: runs it while the script goes on, one at a time. `finish` waits for it, takes
# its status and prints its last lines, or all if it failed. It has a process group of its own, to be
# ended as a whole.
beside() {
  side_log=$(mktemp)
  trap 'rm -f "$side_log"; kill -- "-$side" 2>/dev/null' EXIT
  set -m
  "$@" </dev/null >"$side_log" 2>&1 &
  side=$!
  set +m
}
finish() {
  local status=0
  wait "$side" || status=$?
  trap - EXIT
  if ((status)); then cat "$side_log"; else tail -n 2 "$side_log"; fi
  rm "$side_log"
  return "$status"
}

# Brings the environment $cache/NAME up to scripts/requirements/NAME.txt.
python_environment() {
  local folder=$cache/$1 wanted
  wanted=$(cat scripts/requirements/*.txt | sha256sum)
  if ! "$folder/bin/python" -c 'import pip' 2>/dev/null; then
    rm -f "$folder/requirements.sha256"
    python3 -m venv "$folder"
  fi
  [[ $(cat "$folder/requirements.sha256" 2>/dev/null) != "$wanted" ]] || return 0
  say "installing scripts/requirements/$1.txt into $folder"
  "$folder/bin/python" -m pip install --quiet --requirement "scripts/requirements/$1.txt"
  echo "$wanted" >"$folder/requirements.sha256"
}

# conda_program NAME VERSION VARIABLE: installs its build for CPUs from conda-forge, if there is
# micromamba, and exports the folder of its programs.
conda_program() {
  local folder=$cache/$1-$2
  command -v micromamba >/dev/null || return 0
  if [[ ! -e $folder/complete ]]; then
    say "installing $1 $2 into $folder"
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$1=$2=cpu*"
    touch "$folder/complete"
  fi
  export "$3=$folder/bin"
}

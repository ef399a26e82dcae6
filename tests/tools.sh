# shellcheck shell=bash
# Finds or installs the programs that tests need, and starts a throwaway PostgreSQL. Source it from the project's root.

unpacked=$PWD/target/tools
scratch=$(mktemp -d)

package_of() {
  case $1 in
    cc) echo build-essential ;;
    initdb) echo postgresql ;;
    redis-cli) echo redis-tools ;;
    psql) echo postgresql-client ;;
    *) echo "$1" ;;
  esac
}

use_installed_tools() {
  local directory
  for directory in /usr/sbin "$unpacked"/usr/{bin,sbin} {,"$unpacked"}/usr/lib/postgresql/*/bin; do
    if [[ -d $directory ]]; then PATH=$directory:$PATH; fi
  done
  for directory in "$unpacked"/{,usr/}lib/*-linux-gnu; do
    if [[ -d $directory ]]; then export LD_LIBRARY_PATH=$directory${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}; fi
  done
}

# Unpacks packages under target/, which needs no root and starts no service.
unpack_packages() {
  local cache=$unpacked/apt archive
  local options=(-qq -o "Dir::State::Lists=$cache/lists" -o "Dir::Cache=$cache" -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$cache/lists/partial" "$cache/archives/partial"
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --yes --download-only --no-install-recommends "$@"
  for archive in "$cache"/archives/*.deb; do dpkg-deb --extract "$archive" "$unpacked"; done
  rm -rf "$cache"
}

require_tools() {
  local program packages=()
  use_installed_tools
  for program in "$@"; do
    command -v "$program" >/dev/null || packages+=("$(package_of "$program")")
  done
  if ((${#packages[@]} == 0)); then return; fi
  if ! command -v apt-get >/dev/null; then
    echo "Install these, then run this again: ${packages[*]}" >&2
    exit 1
  fi
  echo "Installing ${packages[*]}"
  # A compiler only works where the system puts it.
  if [[ ${packages[*]} == *build-essential* ]]; then
    local sudo=(sudo)
    if ((EUID == 0)); then sudo=(); fi
    "${sudo[@]}" apt-get -qq update
    "${sudo[@]}" apt-get -qq install --yes build-essential
  fi
  unpack_packages "${packages[@]}"
  use_installed_tools
}

# PostgreSQL refuses to run as root. It keeps the right to read, since its files may be under root's home.
unprivileged() {
  if ((EUID == 0)); then
    setpriv --reuid nobody --regid nogroup --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search "$@"
  else
    "$@"
  fi
}

# Each of these takes a directory for the server to live in.
create_postgres() {
  if ((EUID == 0)); then chown nobody "$1"; fi
  (cd / && unprivileged initdb --pgdata "$1/postgres" --username tests --auth trust --encoding UTF8 --no-locale --no-sync >/dev/null)
}

run_postgres() {
  (cd / && unprivileged pg_ctl --pgdata "$1/postgres" --log "$1/postgres.log" --wait --silent start \
    --options "-p $2 -c listen_addresses=127.0.0.1 -k '' -c max_connections=400 -c fsync=${POSTGRES_FSYNC:-off}")
}

stop_postgres() {
  if [[ -f $1/postgres/postmaster.pid ]]; then
    (cd / && unprivileged pg_ctl --pgdata "$1/postgres" --mode immediate --silent stop)
  fi
}

start_postgres() {
  local port
  create_postgres "$scratch"
  for _ in {1..20}; do
    port=$((10000 + RANDOM % 10000))
    if run_postgres "$scratch" "$port"; then
      export TEST_POSTGRES_URL=postgres://tests@127.0.0.1:$port
      return
    fi
  done
  cat "$scratch/postgres.log" >&2
  exit 1
}

clean_up() {
  stop_postgres "$scratch"
  rm -rf "$scratch"
}
trap clean_up EXIT

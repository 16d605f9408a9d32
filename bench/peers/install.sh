#!/usr/bin/env bash
# Builds embarcadero-peers, and puts it in target/peers/bin with redis-server, nats-server,
# rdkafka_performance, librdkafka's mock cluster, and the C and Python clients of the harness. The
# script needs Debian 12 or later, and root or sudo if a package is missing.
# Usage: bench/peers/install.sh
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
peers=$PWD/target/peers
mkdir -p "$peers/bin"

install_packages() {
    local package missing=() sudo=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" apt-get update
    "${sudo[@]}" apt-get install -y --no-install-recommends "${missing[@]}"
}

# NATS can fsync each write since version 2.10.
nats_can_fsync() {
    [[ $("$1" --version 2>/dev/null) =~ v([0-9]+)\.([0-9]+) ]] &&
        ((BASH_REMATCH[1] * 1000 + BASH_REMATCH[2] >= 2010))
}

# Debian 12's NATS is too old, and Debian 13's binary runs anywhere. This function downloads Debian
# 13's package from the mirror that this machine uses. It keeps separate package lists, so that the
# system's apt never sees Debian 13.
unpack_nats() {
    local apt=$peers/apt mirror
    # shellcheck disable=SC2016 # apt expands it.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    if [[ -z $mirror ]]; then
        echo "error: apt knows no Debian mirror to get NATS from" >&2
        echo "help: run apt-get update, or put nats-server 2.10 or later on the PATH" >&2
        exit 1
    fi
    rm -rf "$apt"
    mkdir -p "$apt"/{lists/partial,cache,empty}
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$apt/sources.list"
    # The system's hooks would run after an update, and change the system's caches.
    printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$apt/apt.conf"
    local options=(
        -c "$apt/apt.conf" -o "Dir::Etc::SourceList=$apt/sources.list" -o "Dir::Etc::SourceParts=$apt/empty"
        -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt/cache"
    )
    apt-get "${options[@]}" update
    (cd "$apt" && apt-get "${options[@]}" download nats-server/trixie)
    dpkg-deb -x "$apt"/nats-server_*.deb "$apt/root"
    rm -f "$peers/bin/nats-server"
    cp "$(find "$apt/root" -type f -name nats-server -executable -print -quit)" "$peers/bin/"
    rm -rf "$apt"
}

install_packages clang g++ libbsd-dev libclang-dev libssl-dev libzstd-dev make pkg-config uuid-dev zlib1g-dev
python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv

command -v redis-server >/dev/null || install_packages redis-server
# Debian's redis-server is itself a link, to a program whose behaviour depends on the name by which
# it is called.
[[ -x $peers/bin/redis-server ]] || ln -sf "$(command -v redis-server)" "$peers/bin/redis-server"

if ! nats_can_fsync "$peers/bin/nats-server"; then
    if nats_can_fsync nats-server; then
        ln -sf "$(command -v nats-server)" "$peers/bin/nats-server"
    else
        unpack_nats
    fi
fi

tools/build-librdkafka.sh
librdkafka=$PWD/target/librdkafka
install "$librdkafka/examples/rdkafka_performance" "$peers/bin/"
cc -O2 -Wall -o "$peers/bin/mock-cluster" bench/peers/mock_cluster.c -I "$librdkafka/src" \
    -L "$librdkafka/src" -Wl,-rpath,"$librdkafka/src" -lrdkafka

# Aeron needs a newer CMake than Debian 12's.
if ! "$peers/venv/bin/cmake" --version &>/dev/null; then
    python3 -m venv --clear "$peers/venv"
    "$peers/venv/bin/pip" install --quiet 'cmake>=3.30'
fi

# Our own C library and Python package are installed as their users install them.
crates/ffi/install.sh "$peers"
cc -O2 -Wall -o "$peers/bin/c-small" bench/peers/c_small.c -I "$peers/include" \
    -L "$peers/lib" -Wl,-rpath,"$peers/lib" -lembarcadero_c
"$peers/venv/bin/pip" install --quiet --force-reinstall 'confluent-kafka==2.16.*' crates/python/

cd bench/peers
PATH=$peers/venv/bin:$PATH CARGO_TARGET_DIR=$peers/build \
    cargo build --release --locked
# The program is copied rather than linked, because it looks for the servers next to its own file.
install "$peers/build/release/embarcadero-peers" "$peers/bin/"

"$peers/bin/redis-server" --version
"$peers/bin/nats-server" --version

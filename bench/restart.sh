#!/usr/bin/env bash
# Times restarts, and shows the server's memory and descriptors, as a log grows to 1 GB and to 10
# GB. The script needs 11 GB in the temporary directory.
# Usage: bench/restart.sh [PROGRAM]
set -euo pipefail
program=${1:-target/release/embarcadero}
scratch=$(mktemp -d)
export EMBARCADERO_DIR=$scratch/log
server=
trap '[ -z "$server" ] || { kill "$server"; wait "$server"; }; rm -rf "$scratch"' EXIT
mkfifo "$scratch/said"

# Starts the server, and sets `took` to the milliseconds until the server reports that it is
# serving.
start() {
    local began=${EPOCHREALTIME/./} line
    "$program" serve 2>"$scratch/said" &
    server=$!
    exec 3<"$scratch/said"
    while read -r line <&3 && [[ $line != *serving* ]]; do :; done
    took=$(((${EPOCHREALTIME/./} - began) / 1000))
}

publish() {
    head -c "$1" <(yes "$(printf '%0999d' 0)") | "$program" publish
}

# Prints the times of nine restarts after the given signal, lowest first. A restart reads the last
# segment, so the restarts are spread over the time in which one segment fills.
restarts() {
    local times=()
    for _ in {1..9}; do
        publish 7500kB
        kill "-$1" "$server"
        wait "$server" 2>/dev/null || true
        start
        times+=("$took")
    done
    echo "  restart after SIG$1, in ms: $(printf '%s\n' "${times[@]}" | sort -n | xargs)"
}

start
written=0
for gigabytes in 1 10; do
    publish "$((gigabytes - written))GB"
    written=$gigabytes
    echo "$gigabytes GB: $(find "/proc/$server/fd" -mindepth 1 | wc -l) descriptors, $(grep RssAnon "/proc/$server/status" | xargs)"
    restarts KILL
    restarts TERM
done

#!/usr/bin/env bash
# Builds librdkafka and rdkafka_performance in target/librdkafka, from the source in the crate
# rdkafka-sys. The script needs a C and a C++ compiler, make, and the headers of zlib, zstd and
# OpenSSL (on Debian: g++ make zlib1g-dev libzstd-dev libssl-dev).
# Usage: tools/build-librdkafka.sh
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
crate_version=4.11.1
tree=$PWD/target/librdkafka

if [[ ! -f $tree/Makefile.config ]]; then
    download=$(mktemp -d)
    trap 'rm -rf "$download"' EXIT
    cargo init --quiet --lib --vcs none --name download "$download"
    (
        cd "$download"
        cargo add --quiet --no-default-features "rdkafka-sys@=$crate_version"
        cargo vendor --quiet
    )
    rm -rf "$tree"
    mkdir -p target
    mv "$download/vendor/rdkafka-sys/librdkafka" "$tree"
    chmod +x "$tree/configure" "$tree/lds-gen.py"
    (cd "$tree" && ./configure --no-download --disable-curl --disable-gssapi --disable-lz4-ext \
        --enable-zlib --enable-zstd --enable-ssl)
fi
make -C "$tree" -j "$(nproc)" libs
make -C "$tree/examples" rdkafka_performance

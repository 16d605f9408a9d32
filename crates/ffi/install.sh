#!/usr/bin/env bash
# Builds the C library, and installs it under PREFIX with its header and its pkg-config file. With
# BUILT, the script installs the libraries in that directory, and builds nothing.
# Usage: crates/ffi/install.sh PREFIX [BUILT]
set -euo pipefail
if (($# < 1 || $# > 2)); then
    echo "usage: $0 PREFIX [BUILT]" >&2
    exit 2
fi
prefix=$(realpath -m "$1")
crate=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
built=${2:-}
if [[ -z $built ]]; then
    target=${CARGO_TARGET_DIR:-$crate/../../target}
    cargo build --release --locked --manifest-path "$crate/Cargo.toml" --target-dir "$target"
    built=$target/release
fi
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$crate/../../Cargo.toml")

install -D -m 644 "$crate/include/embarcadero.h" "$prefix/include/embarcadero.h"
install -D -m 644 "$built/libembarcadero_c.a" "$prefix/lib/libembarcadero_c.a"
install -D -m 755 "$built/libembarcadero_c.so" "$prefix/lib/libembarcadero_c.so.1"
ln -sf libembarcadero_c.so.1 "$prefix/lib/libembarcadero_c.so"
mkdir -p "$prefix/lib/pkgconfig"
cat >"$prefix/lib/pkgconfig/embarcadero.pc" <<END
prefix=${prefix// /\\ }
includedir=\${prefix}/include
libdir=\${prefix}/lib

Name: embarcadero
Description: The client of Embarcadero, a log with one total order
Version: $version
Cflags: -I\${includedir}
Libs: -L\${libdir} -lembarcadero_c
Libs.private: -lpthread -lm -ldl
END

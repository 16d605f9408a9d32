#!/usr/bin/env bash
# Installs the Python package into a virtual environment, and checks and tests it there.
# Usage: crates/python/test.sh VENV EMBARCADERO
set -euo pipefail
if (($# != 2)); then
    echo "usage: $0 VENV EMBARCADERO" >&2
    exit 2
fi
bin=$(realpath -m "$1")/bin
EMBARCADERO=$(realpath "$(command -v "$2")")
export EMBARCADERO PYTHONDONTWRITEBYTECODE=1
crate=$(dirname "$(realpath "${BASH_SOURCE[0]}")")

[[ -x $bin/pip ]] || python3 -m venv "$1"
"$bin/pip" install --quiet mypy pytest pytest-timeout ruff
# The profile is that of `cargo test`, so that the build can share its dependencies.
MATURIN_PEP517_ARGS='--profile dev' "$bin/pip" install --quiet --force-reinstall "$crate"

# From another directory, only the installed package can be imported.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"$bin/ruff" check --no-cache "$crate"
"$bin/ruff" format --no-cache --check "$crate"
"$bin/mypy" --strict "$crate/embarcadero" "$crate/tests"
"$bin/stubtest" embarcadero._native
"$bin/pytest" --quiet --timeout 120 -p no:cacheprovider "$crate/tests"

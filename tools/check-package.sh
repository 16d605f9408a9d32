#!/usr/bin/env bash
# Installs the last commit from its git URL and from the output of `cargo package`, and runs the
# demo of each installation outside the checkout. Arguments are passed to `cargo install`. With
# --debug, the check takes half as long.
set -euo pipefail

checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$scratch/target}
cd "$scratch"

cargo install --locked --git "file://$checkout" --root from-git "$@" embarcadero

git clone --quiet "$checkout" clone
cargo package --manifest-path clone/Cargo.toml --no-verify --workspace \
    --exclude embarcadero-bench --exclude embarcadero-c --exclude embarcadero-python \
    --exclude embarcadero-test-skip
for crate in "$CARGO_TARGET_DIR"/package/*.crate; do tar -xzf "$crate"; done
rm -rf clone
# Until the crates are in a registry, cargo must be told where each of them is.
patches=()
for dir in "$scratch"/embarcadero-[a-z]*; do
    name=$(basename "$dir")
    patches+=(--config "patch.crates-io.${name%-*}.path='$dir'")
done
cargo install --path embarcadero-[0-9]* --root from-package "$@" "${patches[@]}"

for root in from-git from-package; do "$root/bin/embarcadero" demo; done

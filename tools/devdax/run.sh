#!/usr/bin/env bash
# Runs Embarcadero on /dev/dax0.0 in QEMU guests. First one guest runs the demo. Then two guests
# share the device as a committee, and the active member's guest is killed. The device is emulated,
# and its memory is coherent.
#
# The script needs Debian on x86-64, and does not need root. Packages are unpacked under
# target/devdax, and not installed.
# Usage: tools/devdax/run.sh [PROGRAM]   (default: a release build of this checkout)
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
work=$here/../../target/devdax
root=$work/packages
program=${1:-$here/../../target/release/embarcadero}
[ $# -gt 0 ] || cargo build --release --manifest-path "$here/../../Cargo.toml" --bin embarcadero

fetch() {
    local kernel needed
    kernel=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2; exit }')
    mapfile -t needed < <(apt-get --simulate --no-install-recommends install qemu-system-x86 | awk '$1 == "Inst" { print $2 }')
    rm -rf "$root" "$work/debs"
    mkdir -p "$root" "$work/debs"
    (cd "$work/debs" && apt-get download "$kernel" busybox-static qemu-system-x86 qemu-system-data seabios "${needed[@]}")
    for package in "$work"/debs/*.deb; do dpkg-deb -x "$package" "$root"; done
    rm -r "$work/debs"
    touch "$root/complete"
}

pack() {
    local tree=$scratch/tree busybox modules
    busybox=$(find "$root" -name busybox -type f -path '*bin/*')
    modules=$(find "$root" -maxdepth 4 -type d -path '*lib/modules/*' -prune)
    install -D "$busybox" "$tree/bin/busybox"
    install "$program" "$tree/bin/embarcadero"
    install "$here/guest.sh" "$tree/init"
    ldd "$program" | grep -o '/[^ ]*' | xargs -I LIBRARY install -D LIBRARY "$tree/LIBRARY"
    mkdir -p "$tree/lib/modules/${modules##*/}"
    find "$modules" -regextype egrep -regex '.*/(nvdimm|dax|nfit|e1000)/.*\.ko.*' -exec cp -t "$tree/lib/modules/${modules##*/}" {} +
    (cd "$tree" && find . | "$busybox" cpio -o -H newc 2>/dev/null) >"$scratch/initramfs"
}

# boot ROLE [QEMU ARGUMENT]...: starts a guest, whose process is then $!.
boot() {
    local role=$1
    shift
    : >"$scratch/$role.log"
    LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu QEMU_MODULE_DIR=$root/usr/lib/x86_64-linux-gnu/qemu \
        "$root/usr/bin/qemu-system-x86_64" -L "$root/usr/share/seabios" -L "$root/usr/share/qemu" \
        -accel tcg -cpu max -smp 2 -nodefaults -display none -serial "file:$scratch/$role.log" -no-reboot \
        -M q35,nvdimm=on -m 1G,slots=1,maxmem=2G -device nvdimm,memdev=shared \
        -object "memory-backend-file,id=shared,size=256M,mem-path=$scratch/device,share=on" \
        -kernel "$root"/boot/vmlinuz-* -initrd "$scratch/initramfs" -append "console=ttyS0 quiet panic=-1 role=$role" "$@" &
    guests+=($!)
}

# await ROLE WORD: waits until the guest ROLE prints a line that starts with WORD.
await() {
    local deadline=$((SECONDS + 300))
    until grep -q "^$2" "$scratch/$1.log"; do
        if grep -q '^FAILED' "$scratch"/*.log || ((SECONDS > deadline)) || [ -z "$(jobs -r)" ]; then
            tail -n 40 "$scratch"/*.log
            echo "error: the guest $1 has not come to $2" >&2
            exit 1
        fi
        sleep 0.2
    done
}

cable() {
    echo "-device e1000,netdev=net,romfile=,mac=52:54:00:00:00:0$1"
    echo "-netdev dgram,id=net,local.type=unix,local.path=$scratch/$1.socket,remote.type=unix,remote.path=$scratch/$2.socket"
}

guests=()
scratch=$(mktemp -d)
trap 'kill -9 "${guests[@]}" 2>/dev/null || true; rm -rf "$scratch"' EXIT
[ -e "$root/complete" ] || fetch
pack
truncate -s 256M "$scratch/device"

boot demo
await demo PASSED
wait
cat "$scratch/demo.log"

# The guests boot one after the other, because each writes the namespace's header as it sets up the
# device.
read -rd '' -a network < <(cable a b) || true
boot a "${network[@]}"
active=$!
await a BOOTED
read -rd '' -a network < <(cable b a) || true
boot b "${network[@]}"
await b PUBLISHING
echo "killing the guest of the active member"
kill -9 "$active"
wait "$active" 2>/dev/null || true
await b PASSED
cat "$scratch/b.log"

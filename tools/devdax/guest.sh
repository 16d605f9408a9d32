#!/bin/busybox sh
# shellcheck shell=sh
# The init process of a guest that run.sh starts. The kernel sets $role to demo, a or b.
: "${role:?}"
/bin/busybox mkdir -p /proc /sys /dev /tmp /sbin /usr/bin /usr/sbin
/bin/busybox --install -s
set -eu
trap 'cat /tmp/publisher.log || true; echo FAILED; poweroff -f' EXIT

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs tmpfs /tmp
depmod
for module in nfit dax_pmem device_dax e1000; do modprobe $module; done
ip link set lo up

# The first guest to see the device creates a namespace on it. Later guests find that namespace.
cd /sys/bus/nd/devices
until [ -e /dev/dax0.0 ] || [ -s region0/dax_seed ] && [ -e namespace0.0 ]; do sleep 0.1; done
sleep 1
if [ ! -e /dev/dax0.0 ]; then
    seed=$(cat region0/dax_seed)
    echo 11111111-2222-3333-4444-555555555555 >"$seed/uuid"
    echo ram >"$seed/mode"
    echo 2097152 >"$seed/align"
    echo namespace0.0 >"$seed/namespace"
    echo "$seed" >../drivers/dax_pmem/bind
fi
until [ -e /dev/dax0.0 ]; do sleep 0.1; done
cd /tmp
echo BOOTED

pass() {
    trap - EXIT
    echo PASSED
    poweroff -f
}

if [ "$role" = demo ]; then
    seq 20000 >input
    embarcadero demo input --set region.path=/dev/dax0.0 --set region.coherence=flush
    pass
fi

case $role in a) address=10.0.0.1 ;; *) address=10.0.0.2 ;; esac
ip address add $address/24 dev eth0
ip link set eth0 up
cat >committee.toml <<EOF
region = { path = "/dev/dax0.0", coherence = "flush" }
[committee]
members = { a = "10.0.0.1:7400", b = "10.0.0.2:7400" }
copies = 1
dead_after = "3s"
EOF
export EMBARCADERO_DIR=/tmp/log
embarcadero serve --member "$role" --config committee.toml --listen $address:7400 --insecure &
until embarcadero status >/dev/null 2>&1; do sleep 0.5; done

# Prints numbered lines until the file "stop" appears.
count() {
    number=0
    until [ -e stop ]; do
        number=$((number + 1))
        echo "$role $number"
        [ $((number % 50)) != 0 ] || sleep 0.1
    done
}
count | tee sent | embarcadero publish --timeout 2m 2>publisher.log &
publisher=$!
[ "$role" = b ] || wait

await_status() { until embarcadero status 2>/dev/null | grep -q "$1"; do sleep 0.5; done; }
await_lines() { until [ "$(embarcadero read | grep -c "^$1 ")" -ge "$2" ]; do sleep 0.5; done; }
for member in b a; do until embarcadero handover $member; do sleep 1; done; done
await_lines a 1000
await_lines b 1000
embarcadero status
embarcadero read >before
echo PUBLISHING

await_status '^active  *b,'
await_lines b $(($(wc -l <sent) + 1000))
touch stop
wait $publisher
embarcadero status
embarcadero read >after
head -c "$(wc -c <before)" after | cmp - before
grep '^b ' after | cmp - sent
survivors=$(grep -c '^a ' after)
seq "$survivors" | sed 's/^/a /' >expected
grep '^a ' after | cmp - expected
embarcadero verify
echo "all $(wc -l <sent) lines of this guest are in the log once and in order, and so are the first $survivors of the other's"
pass

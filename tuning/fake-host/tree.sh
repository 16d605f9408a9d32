# shellcheck shell=bash
# Builds a fake host for test.sh in $TUNE_ROOT, with eight cores on two nodes and every feature. The
# commands in bin/ simulate its kernel.

# put PATH TEXT
put() {
    [[ -d $TUNE_ROOT/${1%/*} ]] || mkdir -p "$TUNE_ROOT/${1%/*}"
    printf '%s\n' "$2" >"$TUNE_ROOT/$1"
}

# Resets /sys, /proc and /dev to their state after a boot, and keeps the files that are on disk.
boot() {
    local cpu=sys/devices/system/cpu node=sys/devices/system/node pool=hugepages/hugepages-2048kB i name
    rm -rf "${TUNE_ROOT:?}"/{sys,proc,dev}
    mkdir -p "$TUNE_ROOT"/{etc/security/limits.d,var/lib,sys/bus/dax/devices/dax0.0}
    put proc/sys/kernel/random/boot_id "$1"
    put proc/self/mounts 'tmpfs /dev/shm tmpfs rw 0 0'

    put $cpu/online 0-7
    put $cpu/isolated ''
    put $cpu/nohz_full '(null)'
    for i in {0..7}; do
        put "$cpu/cpu$i/cpufreq/scaling_available_governors" 'performance powersave schedutil '
        put "$cpu/cpu$i/cpufreq/scaling_governor" powersave
        put "$node/node$((i / 4))/cpu$i" ''
    done
    put $cpu/cpu3/cpufreq/scaling_governor schedutil
    put $cpu/cpu7/topology/thread_siblings_list 6-7
    for name in state1:2 state2:170; do
        put "$cpu/cpu7/cpuidle/${name%:*}/latency" "${name#*:}"
        put "$cpu/cpu7/cpuidle/${name%:*}/disable" 0
    done

    for name in {sys/kernel/mm,$node/node0,$node/node1}/$pool/{nr,free,resv,surplus}_hugepages; do put "$name" 0; done

    put proc/irq/default_smp_affinity ff
    put proc/irq/10/smp_affinity_list 0-7
    put proc/irq/11/smp_affinity_list 7
    put proc/irq/12/smp_affinity_list 1
    put proc/irq/13/smp_affinity_list 6-7
    put proc/irq/13/smp_affinity_list.refuses ''

    put proc/sys/kernel/numa_balancing 1
    put proc/sys/kernel/perf_event_paranoid 4
    put proc/sys/net/core/rmem_max 212992
    put proc/sys/net/core/wmem_max 67108864
    put proc/sys/net/core/somaxconn 128
    put proc/sys/net/ipv4/tcp_rmem '4096 131072 6291456'
    put proc/sys/net/ipv4/tcp_wmem $'4096\t16384\t33554432'
    put proc/sys/net/ipv4/tcp_max_syn_backlog 1024

    ln -s ../drivers/kmem "$TUNE_ROOT/sys/bus/dax/devices/dax0.0/driver"
    mkdir "$TUNE_ROOT/dev"
}

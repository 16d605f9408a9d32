#!/usr/bin/env bash
# Tests tune.sh and launch.sh against a fake host. When it runs as root and is given a server's
# binary, the script also tests the huge-page stage on this host, with 64 MiB that it frees
# afterwards.
#
# Usage: test.sh [EMBARCADERO]    (or set EMBARCADERO_BIN)
# shellcheck disable=SC2317 # the tests are called by name
set -euo pipefail
umask 022

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
server=${1:-${EMBARCADERO_BIN:-}}
unset EMBARCADERO_BIN EMBARCADERO_DIR TUNE_ROOT
# shellcheck source-path=SCRIPTDIR source=fake-host/tree.sh
source "$here/fake-host/tree.sh"

scratch=$(realpath "$(mktemp -d)")
trap 'rm -rf --one-file-system "$scratch"' EXIT
chmod 755 "$scratch"

CPU=sys/devices/system/cpu
NODE0=sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages
NODE1=${NODE0/node0/node1}
me=$(id -un)
LIMITS=etc/security/limits.d/90-embarcadero-$me.conf

wrong() {
    printf 'line %s: %s\n%s\n' "${BASH_LINENO[*]}" "$1" "${output:-}"
    exit 1
}

# run STATUS COMMAND... keeps what the command prints in `output`.
run() {
    local status=0
    output=$("${@:2}" 2>&1) || status=$?
    ((status == $1)) || wrong "exited $status, not $1: ${*:2}"
}

tune() { run "$1" "$here/tune.sh" --user "$me" "${@:2}"; }
launch() { run "$1" "$here/launch.sh" --user "$me" "${@:2}"; }
said() { [[ $output == *"$1"* ]] || wrong "did not say '$1'"; }
did_not_say() { [[ $output != *"$1"* ]] || wrong "said '$1'"; }
holds() { [[ $(<"$TUNE_ROOT/$1") == "$2" ]] || wrong "$1 holds '$(<"$TUNE_ROOT/$1")', not '$2'"; }

# Prints every name, mode, link and line of the fake host, except for the undo log and the fake
# kernel's marker files.
snapshot() (
    cd "$TUNE_ROOT"
    find . -path ./var -prune -o ! -name '*.kills' -printf '%p %m %l\n' | sort
    grep -r '' . --exclude-dir=var --exclude='*.kills' | sort
)
remember() { before=$(snapshot); }
unchanged() { diff <(echo "$before") <(snapshot) || wrong "the host has changed"; }

test_check_and_dry_run_change_nothing() {
    tune 1 check
    for stage in hugepages cpu irq numa memlock network perf; do said "$(printf '%-10s todo' "$stage")"; done
    tune 0 apply --dry-run
    said 'would 288 huge pages'
    unchanged
    [[ ! -e $TUNE_ROOT/var/lib/embarcadero-tune ]] || wrong "made the state directory"
    tune 0 apply
    remember
    tune 0 revert --dry-run
    said 'would restore'
    unchanged
}

test_apply_tunes_every_stage_and_lowers_no_limit() {
    put proc/77/comm irqbalance
    tune 0 apply --cores 5,7
    holds "$NODE1" 288
    holds "$NODE0" 0
    grep -q "/mnt/embarcadero hugetlbfs .*uid=$EUID," "$TUNE_ROOT/proc/self/mounts" || wrong "no mount for the user"
    holds "$CPU/cpu3/cpufreq/scaling_governor" performance
    holds "$CPU/cpu7/cpuidle/state1/disable" 0
    holds "$CPU/cpu7/cpuidle/state2/disable" 1
    holds proc/irq/default_smp_affinity 5f
    holds proc/irq/10/smp_affinity_list 0-4,6
    holds proc/irq/11/smp_affinity_list 0-4,6
    holds proc/irq/12/smp_affinity_list 1
    said 'will not move IRQ 13'
    said 'IRQBALANCE_BANNED_CPULIST=5,7'
    said 'isolcpus=managed_irq,domain,5,7 nohz_full=5,7 rcu_nocbs=5,7 irqaffinity=0-4,6'
    said 'core 6 shares hardware'
    holds proc/sys/kernel/numa_balancing 0
    holds "$LIMITS" "$me - memlock unlimited"
    holds proc/sys/net/core/rmem_max 16777216
    holds proc/sys/net/ipv4/tcp_rmem '4096 131072 16777216'
    holds proc/sys/net/core/wmem_max 67108864
    holds proc/sys/net/ipv4/tcp_wmem $'4096\t16384\t33554432'
    holds proc/sys/kernel/perf_event_paranoid 2
    did_not_say devdax
    tune 0 check --cores 5,7
}

test_second_apply_changes_nothing() {
    tune 0 apply
    remember
    local ledger=var/lib/embarcadero-tune/ledger first
    first=$(<"$TUNE_ROOT/$ledger")
    tune 0 apply
    did_not_say ' done '
    unchanged
    holds "$ledger" "$first"
}

test_revert_is_exact_after_applies_with_other_options() {
    put "$LIMITS" $'# Mine.\n\n'
    remember
    tune 0 apply
    tune 0 apply --cores 0-1 --region-size 1GiB --mount "$TUNE_ROOT/srv/huge pages"
    holds "$NODE0" 224
    holds proc/irq/10/smp_affinity_list 2-6
    tune 0 revert
    unchanged
    tune 0 revert
    did_not_say ' done '
}

test_stages_apply_and_revert_alone() {
    tune 0 apply numa perf
    holds "$NODE1" 0
    tune 0 revert perf
    holds proc/sys/kernel/perf_event_paranoid 4
    holds proc/sys/kernel/numa_balancing 0
    tune 0 revert
    unchanged
}

test_revert_is_exact_after_a_killed_apply() {
    for file in $NODE1 proc/irq/11/smp_affinity_list "$LIMITS"; do
        put "$file.kills" ''
        # shellcheck disable=SC2016 # for the inner shell
        run 137 bash -c 'echo $$ >"$TUNE_ROOT.pid" && exec "$@"' - "$here/tune.sh" apply --user "$me"
        printf 'half a li' >>"$TUNE_ROOT/var/lib/embarcadero-tune/ledger"
        tune 0 revert
        unchanged
    done
}

test_revert_after_a_reboot_restores_files_and_no_stale_values() {
    reboot_otherwise() {
        boot second
        put proc/irq/10/smp_affinity_list 4-7
        put proc/sys/net/core/somaxconn 256
    }
    reboot_otherwise
    remember
    for again in false true; do
        boot first
        tune 0 apply
        reboot_otherwise
        # Without the mount, its directory shows its own mode.
        chmod 755 "$TUNE_ROOT/mnt/embarcadero"
        if $again; then tune 0 apply; fi
        tune 0 revert
        unchanged
    done
}

test_failed_revert_can_be_tried_again() {
    tune 0 apply
    put mnt/embarcadero/region 'not yet durable'
    put proc/sys/kernel/numa_balancing.refuses ''
    tune 1 revert
    said 'it holds a region'
    holds "$NODE1" 288
    holds proc/sys/kernel/perf_event_paranoid 4
    rm "$TUNE_ROOT"/{mnt/embarcadero/region,proc/sys/kernel/numa_balancing.refuses}
    tune 0 revert
    unchanged
}

test_huge_pages_spill_to_another_node_and_a_shortfall_fails() {
    put "$NODE1.limit" 100
    put "$NODE0.limit" 50
    remember
    tune 1 apply hugepages
    said 'gave 150 of 288'
    [[ ! -e $TUNE_ROOT/mnt ]] || wrong "mounted a pool that is too small"
    tune 0 revert
    unchanged
    tune 0 apply hugepages --region-size 240MiB
    holds "$NODE1" 100
    holds "$NODE0" 20
}

test_huge_pages_of_others_are_left_to_them() {
    put "$NODE1" 500
    put sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages 100
    put sys/kernel/mm/hugepages/hugepages-2048kB/resv_hugepages 40
    tune 0 apply hugepages
    holds "$NODE1" 728
    tune 0 apply hugepages --region-size 32MiB
    holds "$NODE1" 728
    tune 1 apply hugepages --mount "$TUNE_ROOT/etc"
    said 'in use for something else'
}

test_masks_of_more_than_32_cores() {
    put "$CPU/online" 0-71
    put proc/irq/default_smp_affinity ff,ffffffff,ffffffff
    tune 0 apply irq --cores 31-33,71
    holds proc/irq/default_smp_affinity 7f,fffffffc,7fffffff
}

test_isolated_cores_are_recognised() {
    put "$CPU/isolated" 6-7
    put "$CPU/nohz_full" 4-7
    tune 0 check isolation --cores 6-7
    said 'core 6-7 is isolated'
    tune 0 check isolation --cores 5-7
    said isolcpus=
}

test_what_the_host_lacks_is_skipped() {
    rm -r "${TUNE_ROOT:?}"/{sys,proc,etc}
    put "$CPU/online" 0
    remember
    tune 0 apply
    for stage in hugepages cpu irq isolation numa memlock network perf; do said "$(printf '%-10s skip' "$stage")"; done
    tune 0 check
    unchanged
}

test_devdax_changes_mode_only_when_named_and_confirmed() {
    tune 2 apply --device dax0.0 --yes
    tune 2 apply devdax --yes
    said 'this host has dax0.0'
    tune 2 apply devdax --device dax9.0 --yes
    tune 2 apply numa devdax --device dax0.0
    said 'destroys its contents'
    tune 1 check devdax --device dax0.0
    tune 0 apply devdax --device dax0.0 --yes --dry-run
    unchanged

    tune 0 apply devdax --device /dev/dax0.0 --yes
    [[ $(stat -c %a "$TUNE_ROOT/dev/dax0.0") == 660 ]] || wrong "the group cannot use the device"
    tune 0 apply devdax --device dax0.0
    did_not_say ' done '
    tune 0 revert --yes
    said 'dax0.0 stays in devdax mode'
    tune 2 revert devdax --device dax0.0
    tune 0 check devdax --device dax0.0
    tune 0 revert devdax --device dax0.0 --yes
    unchanged
}

test_bad_arguments_are_refused() {
    local arguments
    for arguments in '' tweak 'apply turbo' 'apply --fast' 'apply --cores' 'apply --cores=' 'apply --cores 1,,2' \
        'apply --cores 5-3' 'apply --cores 8' 'apply --user no-such-user' 'apply --region-size 64' 'apply --yes=no'; do
        # shellcheck disable=SC2086 # several words
        tune 2 $arguments
        said 'error: '
    done
    tune 0 apply --help
    said Usage:
    unchanged
}

test_launcher_tunes_and_becomes_the_server() {
    # shellcheck disable=SC2016 # for the inner shell
    run 0 bash -c 'echo $$ >"$TUNE_ROOT.pid" && exec "$@"' - "$here/launch.sh" --user "$me" \
        --dir 'my log' --cores=2-3 --region-size 64MiB --set region.lanes=4
    said "pid $(<"$TUNE_ROOT.pid"), uid $EUID, arguments <serve><--set><profile=dedicated><--set><sequencer.cores=[2, 3]>"
    said '<--set><region.size=64MiB><--dir><my log><--set><region.lanes=4>'
    holds "$NODE0" 32
    holds proc/irq/10/smp_affinity_list 0-1,4-7
}

test_launcher_leaves_the_host_alone_when_told_to_or_mistaken() {
    launch 0 --dir log --no-tune
    said '<sequencer.cores=[7]>'
    launch 2 --dir log --set sequencer.cores=1
    launch 2 --listen 127.0.0.1:0
    EMBARCADERO_BIN=/no/such/server launch 2 --dir log
    unchanged
}

test_launcher_stops_if_tuning_fails() {
    put proc/sys/kernel/numa_balancing.refuses ''
    launch 1 --dir log
    said 'could not be tuned'
    did_not_say 'server:'
}

# This is the only test that changes the real host. launch.sh runs the server as the user `nobody`.
real_huge_pages() {
    local work=$scratch/real pools
    options=(--user nobody --region-size 64MiB --mount "$work/huge" --state-dir "$work/state")
    pool_sizes() { grep -s '' /sys/{kernel/mm,devices/system/node/node*}/hugepages/*/nr_hugepages || true; }
    pools=$(pool_sizes)
    install -D "$server" "$work/embarcadero"
    install -d -o nobody "$work/log"

    pid='' huge=$work/huge
    undo() {
        [[ -z $pid ]] || { kill -KILL "$pid" && wait "$pid"; } || true
        rm -f "$huge"/embarcadero-*
        "$here/tune.sh" revert hugepages "${options[@]}"
    }
    trap undo EXIT
    trap 'exit 1' INT TERM

    run 0 "$here/tune.sh" apply hugepages "${options[@]}"
    # The mount is named because the host may have others that the server would try first.
    EMBARCADERO_BIN=$work/embarcadero "$here/launch.sh" --no-tune "${options[@]}" --dir "$work/log" \
        --cores "$(awk -F '[-,\t]' '/^Cpus_allowed_list/ { print $NF }' /proc/self/status)" --set "region.path=$huge" &
    pid=$!
    until output=$("$server" status --dir "$work/log" --json 2>&1); do
        if ! kill -0 "$pid" || ((SECONDS > 60)); then wrong "the server did not start"; fi
        sleep 0.05
    done
    said '"hugetlbfs"'
    run 0 stat -c '%U %s' "$huge"/embarcadero-*
    said "nobody $((64 << 20))"
    run 0 "$server" publish --dir "$work/log" <<<'on huge pages'
    run 0 "$server" read --dir "$work/log"
    said 'on huge pages'

    run 0 "$here/tune.sh" apply hugepages "${options[@]}"
    did_not_say ' done '
    run 1 "$here/tune.sh" revert hugepages "${options[@]}"
    said 'it holds a region'

    kill "$pid"
    wait "$pid"
    pid=''
    run 0 "$here/tune.sh" revert hugepages "${options[@]}"
    [[ $(pool_sizes) == "$pools" && ! -e $huge ]] || wrong "the pages or the mount are still there"
}

on_fake_host() {
    export TUNE_ROOT=$scratch/$1 PATH=$here/fake-host/bin:$PATH
    cp -a "$scratch/template" "$TUNE_ROOT"
    remember
    "$1"
}

# try NAME COMMAND... runs a test in a subshell. The subshell must not be the condition of an `if`,
# which would disable `set -e`.
failures=0
try() {
    set +e
    (set -e && "${@:2}") >"$scratch/log" 2>&1
    local status=$?
    set -e
    if ((status == 0)); then
        echo "ok    $1"
    else
        echo "FAIL  $1"
        sed 's/^/      /' "$scratch/log"
        failures=$((failures + 1))
    fi
}

# skip TEST NEED: reports that a test cannot run, by the rule in tests/skip/lib.rs.
skip() {
    if [[ ! -v EMBARCADERO_ALLOWED_SKIPS || " $EMBARCADERO_ALLOWED_SKIPS " == *" $2 "* ]]; then
        echo "skip  $1, which needs $2"
    else
        echo "FAIL  $1 needs $2, which EMBARCADERO_ALLOWED_SKIPS does not list"
        failures=$((failures + 1))
    fi
}

TUNE_ROOT=$scratch/template boot first
for name in $(compgen -A function test_); do try "${name#test_}" on_fake_host "$name"; done

if ((EUID != 0)); then
    skip real_huge_pages root
elif [[ ! -w /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages ]]; then
    skip real_huge_pages huge-page-pool
elif [[ -z $server ]]; then
    skip real_huge_pages server-binary
else
    try real_huge_pages real_huge_pages
fi
exit $((failures > 0))

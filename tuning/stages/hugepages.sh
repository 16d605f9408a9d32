# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Provides enough 2 MiB pages for the region, and a hugetlbfs mount in which the server's user can
# create the region.

POOL=hugepages/hugepages-2048kB

stage_hugepages() {
    local wanted=$(((region_mib + 1) / 2))
    if [[ ! -d $ROOT/sys/kernel/mm/$POOL ]]; then
        report skip "this kernel has no 2 MiB huge pages; the region will be in /dev/shm"
    # The pages come first. If the server found a mount with too few pages, it would create a
    # smaller region.
    elif may_write "$ROOT/sys/kernel/mm/$POOL/nr_hugepages" && can_mount && provide_pages "$wanted"; then
        provide_mount
    fi
}

# Prints the type and options of the file system that is mounted at $1, if there is one.
mounted_at() {
    local point type options found=''
    while read -r _ point type options _; do
        [[ ${point//\\040/ } != "$1" ]] || found="$type $options"
    done <"$ROOT/proc/self/mounts"
    echo "$found"
}

is_empty() { [[ -z $(ls -A "$1" 2>/dev/null) ]]; }

can_mount() {
    case $(mounted_at "$mount_point") in
        hugetlbfs*pagesize=2M*) return ;;
        '') is_empty "$mount_point" && return ;;
    esac
    fail "$mount_point is in use for something else; choose another with --mount"
    return 1
}

# Counts the unclaimed pages, plus the pages of a region that already exists.
pages_available() {
    local pool=$ROOT/sys/kernel/mm/$POOL held_kib=0
    if [[ $(mounted_at "$mount_point") ]]; then
        read -r held_kib _ < <(du -sk "$mount_point" 2>/dev/null) || held_kib=0
    fi
    echo $(($(<"$pool/free_hugepages") - $(<"$pool/resv_hugepages") + held_kib / 2048))
}

# Lists the huge-page pools, starting with the node of the sequencer's highest core.
pools() {
    local node near=() far=()
    for node in "$ROOT"/sys/devices/system/node/node[0-9]*; do
        [[ -d $node/$POOL ]] || continue
        if [[ -e $node/cpu${cores##* } ]]; then near+=("$node/$POOL"); else far+=("$node/$POOL"); fi
    done
    ((${#near[@]} + ${#far[@]})) || near=("$ROOT/sys/kernel/mm/$POOL")
    printf '%s\n' "${near[@]}" "${far[@]}"
}

provide_pages() {
    local what="$1 huge pages for a region of $region_mib MiB" missing pool pools total
    missing=$(($1 - $(pages_available)))
    if ((missing <= 0)); then
        report ok "$what"
        return
    fi
    if [[ $command == check && -d $mount_point && ! -r $mount_point ]]; then
        report skip "cannot count the huge pages that $mount_point holds; check as root"
        return
    fi
    proceed "$what ($missing more)" || return 0
    mapfile -t pools < <(pools)
    for pool in "${pools[@]}"; do
        [[ $pool == "${pools[0]}" ]] || report note "the sequencer's node is short; asking another for $missing pages"
        total=$(<"$pool/nr_hugepages")
        # The value read from nr_hugepages includes surplus pages, but a value written to it does
        # not.
        record value "$pool/nr_hugepages" $((total - $(<"$pool/surplus_hugepages")))
        set_value "$pool/nr_hugepages" $((total + missing)) || report note "$why"
        # The write succeeds however few pages the kernel finds.
        missing=$(($1 - $(pages_available)))
        if ((missing <= 0)); then
            report "done" "$what"
            return
        fi
    done
    fail "the kernel gave $(($1 - missing)) of $1 huge pages; free some memory, or boot with hugepagesz=2M hugepages=$1"
    return 1
}

provide_mount() {
    local what="hugetlbfs on $mount_point, for $user"
    if [[ $(mounted_at "$mount_point") ]]; then
        want_owner "$mount_point" 750
    elif proceed "$what"; then
        if make_directory "$mount_point" && mount_huge_pages; then report "done" "$what"; else fail "$why"; fi
    fi
}

mount_huge_pages() {
    record mount "$mount_point" absent
    attempt mount -t hugetlbfs -o "pagesize=2M,uid=$uid,gid=$gid,mode=0750,nosuid,nodev,noexec" embarcadero "$mount_point"
}

undo_mount() {
    [[ $(mounted_at "$1") == hugetlbfs* ]] || return 0
    # After a crash, a region has entries that are not yet in the journal.
    if ! is_empty "$1"; then
        echo "it holds a region; stop the server cleanly, and after a crash start it first" >&2
        return 1
    fi
    umount "$1"
}

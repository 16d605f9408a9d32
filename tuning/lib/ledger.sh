# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# The undo log, in the file `ledger`, records the state of each target before its first change. A
# line is written before the change is made, and undoing a change that never happened does nothing,
# so both apply and revert can be killed at any point.
#
# A line has five tab-separated fields: BOOT STAGE KIND TARGET EARLIER. The function undo_KIND
# undoes the change. BOOT is the boot's id, or "any" for a change on disk. A reboot undoes all other
# changes, and may give an IRQ's number to another device, so the lines of an earlier boot are
# dropped.

ledger=()
declare -A recorded=()

load_ledger() {
    local line since kind target
    boot=$(value_of "$ROOT/proc/sys/kernel/random/boot_id")
    boot=${boot:-unknown}
    [[ -e $state_dir/ledger ]] || return 0
    while IFS= read -r line; do
        IFS=$'\t' read -r since _ kind target _ <<<"$line"
        [[ $since == any || $since == "$boot" ]] || continue
        ledger+=("$line")
        recorded[$kind $target]=1
    done <"$state_dir/ledger"
}

save_ledger() {
    if ((${#ledger[@]})); then
        printf '%s\n' "${ledger[@]}" >"$state_dir/ledger.new"
        sync "$state_dir/ledger.new"
        mv "$state_dir/ledger.new" "$state_dir/ledger"
    else
        rm -f "$state_dir/ledger"
    fi
}

is_recorded() { [[ ${recorded[$1 $2]:-} ]]; }

# record KIND TARGET EARLIER
# Only the first record of a target is kept.
record() {
    local since=$boot
    ! is_recorded "$1" "$2" || return 0
    [[ $1 != file && $1 != directory ]] || since=any
    # These writes exit explicitly on failure, because no change may go unrecorded. Callers test
    # this function's status, which turns `set -e` off.
    printf '%s\t%s\t%s\t%s\t%s\n' "$since" "$stage" "$1" "$2" "$3" >>"$state_dir/ledger" || exit 1
    [[ $since != any ]] || sync "$state_dir/ledger" "$state_dir" || exit 1
    recorded[$1 $2]=1
}

# Undoes the chosen stages, latest change first. A change that cannot be undone stays in the undo
# log for another attempt.
revert() {
    local i stage kind target earlier
    local -A seen=() failed=() stuck=()
    for ((i = ${#ledger[@]} - 1; i >= 0; i--)); do
        IFS=$'\t' read -r _ stage kind target earlier <<<"${ledger[i]}"
        [[ " ${stages[*]} " == *" $stage "* && -z ${stuck[$stage]:-} ]] || continue
        [[ $stage != devdax ]] || is_named_device "$target" || continue
        if ! changing; then
            [[ $kind == refusal ]] || report would "restore the $kind $target ($earlier)"
        elif attempt "undo_$kind" "$target" "$earlier"; then
            unset 'ledger[i]'
        else
            fail "cannot restore the $kind $target: $why"
            failed[$stage]=1
            # Values are independent of each other. Other changes depend on earlier ones, as a mount
            # depends on its huge pages, so a failure stops the stage's revert.
            [[ $kind == value ]] || stuck[$stage]=1
        fi
        seen[$stage]=1
    done
    changing && save_ledger
    for stage in "${stages[@]}"; do
        if [[ -z ${seen[$stage]:-} ]]; then
            report ok "nothing to revert"
        elif changing && [[ -z ${failed[$stage]:-} ]]; then
            report "done" "reverted"
        fi
    done
}

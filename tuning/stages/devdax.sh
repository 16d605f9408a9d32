# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Puts a CXL device in devdax mode, and gives it to the server's user. A change of mode destroys the
# device's contents, so both apply and revert need the stage's name, the device's name and --yes.

DAX=$ROOT/sys/bus/dax/devices

# Sets `device`. Any refusal happens here, before a stage has changed anything.
choose_device() {
    local known=("$DAX"/dax*) list
    device=${1#/dev/}
    known=("${known[@]##*/}")
    list="this host has ${known[*]:-no dax device}"
    if [[ " ${stages[*]} " != *" devdax "* ]]; then
        [[ -z $device ]] || usage_error "--device is only for the devdax stage" "name the stage: tune.sh $command devdax"
    elif [[ -z $device ]]; then
        [[ $command == check ]] || usage_error "the devdax stage needs --device" "$list"
    elif [[ ! $device =~ ^dax[0-9]+\.[0-9]+$ || ! -d $DAX/$device ]]; then
        usage_error "there is no device '$device'" "$list"
    elif changing && ! $confirmed && [[ $command == revert || $(mode_of "$device") != devdax ]]; then
        usage_error "changing the mode of $device destroys its contents" "add --yes to go on"
    fi
}

mode_of() {
    case $(readlink "$DAX/$1/driver") in
        */device_dax) echo devdax ;;
        */kmem) echo system-ram ;;
        *) echo unknown ;;
    esac
}

stage_devdax() {
    local mode what="$device in devdax mode"
    if [[ -z $device ]]; then
        report skip "no device was named with --device"
        return
    fi
    mode=$(mode_of "$device")
    if [[ $mode == devdax ]]; then
        report ok "$what"
    elif [[ $mode == unknown ]]; then
        fail "$device is disabled, or in a mode that could not be restored; see daxctl list --idle"
        return
    elif ! command -v daxctl >/dev/null; then
        fail "$device is in $mode mode, and changing that needs daxctl; install it"
        return
    else
        proceed "$what (from $mode), which destroys its contents" || return 0
        record mode "$device" "$mode"
        # With --force, daxctl first takes the memory offline.
        if ! attempt daxctl reconfigure-device --mode=devdax --force "$device"; then
            fail "$why"
            return
        elif [[ $(mode_of "$device") != devdax ]]; then
            fail "daxctl left $device in $(mode_of "$device") mode"
            return
        fi
        report "done" "$what"
    fi
    if [[ -e $ROOT/dev/$device ]]; then want_owner "$ROOT/dev/$device" 660; else fail "there is no /dev/$device"; fi
}

undo_mode() {
    [[ $(mode_of "$1") == "$2" ]] || daxctl reconfigure-device "--mode=$2" "$1"
}

# Succeeds if a devdax line of the undo log refers to the device that the user named.
is_named_device() { [[ ${1##*/} == "$device" ]]; }

# shellcheck disable=SC2034 # report reads the stage
mention_devices_left() {
    local line kind target stage=devdax
    for line in "${ledger[@]}"; do
        IFS=$'\t' read -r _ _ kind target _ <<<"$line"
        if [[ $kind == mode ]] && ! is_named_device "$target"; then
            report note "$target stays in devdax mode; to undo that: tune.sh revert devdax --device $target --yes"
        fi
    done
}

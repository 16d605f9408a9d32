#!/usr/bin/env bash
# Checks a host, tunes it for Embarcadero, or reverts the tuning. Each stage is a file in stages/.
set -euo pipefail
shopt -s nullglob
umask 022

help() {
    cat <<'END'
Check a host, tune it for Embarcadero, or put it back as it was

Usage: tune.sh check|apply|revert [OPTIONS] [STAGE...]

Commands:
  check    Say what apply would change, and exit 1 if there is anything
  apply    Make the changes, after recording what each replaces; needs root
  revert   Restore what was recorded; needs root

Stages (without any, all but devdax):
  hugepages  Huge pages for the region, and a mount that the user owns
  cpu        The performance governor, and no slow idle states
  irq        Interrupts away from the sequencer's cores
  isolation  Print the kernel parameters that isolate those cores; changes nothing
  numa       No automatic NUMA balancing
  memlock    No limit on the user's locked memory
  network    Larger socket buffers and accept queues
  perf       Let users profile their own processes
  devdax     Put the CXL device named by --device in devdax mode, and give it to the user

Options:
      --cores LIST        The sequencer's cores, such as 3 or 2,4-5 [default: the highest]
      --user NAME         Who runs the server [default: embarcadero if it exists, or else you]
      --region-size SIZE  The server's region.size [default: 576MiB]
      --mount DIR         Where to mount the huge pages [default: /mnt/embarcadero]
      --device NAME       The device for the devdax stage, such as dax0.0
      --yes               Confirm a change of that device's mode, which destroys its contents
      --state-dir DIR     Where the earlier values are kept [default: /var/lib/embarcadero-tune]
      --dry-run           Print the changes, and make none
  -h, --help              Print help

Example:
  sudo tune.sh apply --cores 2-3 --user embarcadero
END
}

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source-path=SCRIPTDIR source=lib/common.sh
source "$here/lib/common.sh"
for file in "$here"/lib/{changes,ledger}.sh "$here"/stages/*.sh; do
    # shellcheck source=/dev/null
    source "$file"
done

USUAL_STAGES=(hugepages cpu irq isolation numa memlock network perf)

# shellcheck disable=SC2034 # the stages read these
parse_arguments() {
    local -A option=([--cores]='' [--user]='' [--device]='' [--region-size]=576MiB
        [--mount]=$ROOT/mnt/embarcadero [--state-dir]=$ROOT/var/lib/embarcadero-tune)
    command='' stages=() dry_run=false confirmed=false
    while (($#)); do
        case $1 in
            -h | --help) help && exit ;;
            --dry-run) dry_run=true ;;
            --yes) confirmed=true ;;
            --*=*)
                set -- "${1%%=*}" "${1#*=}" "${@:2}"
                [[ ${option[$1]+known} ]] || usage_error "$1 is not an option that takes a value"
                continue
                ;;
            -*)
                [[ ${option[$1]+known} ]] || usage_error "there is no option $1"
                [[ ${2:-} && $2 != --* ]] || usage_error "$1 needs a value"
                [[ $2 != *[[:cntrl:]]* ]] || usage_error "the value of $1 has a control character"
                option[$1]=$2
                shift
                ;;
            *) parse_word "$1" ;;
        esac
        shift
    done
    [[ $command ]] || usage_error "say check, apply or revert"
    ((${#stages[@]})) || stages=("${USUAL_STAGES[@]}")

    choose_cores "${option[--cores]}"
    choose_user "${option[--user]}"
    choose_region_size "${option[--region-size]}"
    choose_device "${option[--device]}"
    mount_point=$(realpath -m -- "${option[--mount]}")
    state_dir=$(realpath -m -- "${option[--state-dir]}")
}

parse_word() {
    if [[ -z $command ]]; then
        [[ $1 =~ ^(check|apply|revert)$ ]] || usage_error "there is no command '$1'" "say check, apply or revert"
        command=$1
    elif [[ $(type -t "stage_$1") != function ]]; then
        usage_error "there is no stage '$1'" "the stages are ${USUAL_STAGES[*]} devdax"
    elif [[ " ${stages[*]} " != *" $1 "* ]]; then
        stages+=("$1")
    fi
}

take_lock() {
    if [[ -z $ROOT ]] && ((EUID != 0)); then
        printf 'error: %s needs root\nhelp: use sudo, or see the changes with --dry-run\n' "$command" >&2
        exit 1
    fi
    mkdir -p "$state_dir"
    # Only root may open the lock file. Otherwise any user could hold the lock and stall a boot.
    (umask 077 && : >>"$state_dir/lock")
    exec 9>>"$state_dir/lock"
    flock 9
}

parse_arguments "$@"
changing && take_lock
load_ledger
changing && save_ledger

if [[ $command == revert ]]; then
    revert
    mention_devices_left
else
    for stage in "${stages[@]}"; do "stage_$stage"; done
fi
# shellcheck disable=SC2154 # changes.sh keeps it
exit "$status"

# shellcheck shell=bash
# What tune.sh and launch.sh must agree on: the cores, the user and the region's size.

# The prefix of every host path. The tests point it at a fake tree.
ROOT=${TUNE_ROOT:-}
CPUS=$ROOT/sys/devices/system/cpu

usage_error() {
    printf 'error: %s\nhelp: %s\n' "$1" "${2:-see ${0##*/} --help}" >&2
    exit 2
}

# Prints a file's first line, with single spaces between its fields. The result is empty if the file
# does not exist.
value_of() {
    local fields=()
    [[ ! -r $1 ]] || read -ra fields <"$1" || true
    echo "${fields[*]}"
}

# Converts a list of cores to a set. A list has the kernel's form, "0,2-3", and a set is a sorted
# string of numbers, "0 2 3".
to_set() {
    local range core members=()
    for range in ${1//,/ }; do
        for ((core = 10#${range%-*}; core <= 10#${range#*-}; core++)); do members[core]=1; done
    done
    echo "${!members[*]}"
}

to_list() {
    local core list='' last=-2
    for core in $1; do
        if ((core != last + 1)); then
            list+=,$core
        elif [[ $list == *-$last ]]; then
            list=${list%-*}-$core
        else
            list+=-$core
        fi
        last=$core
    done
    echo "${list#,}"
}

# Prints the cores of the set $1 that are not in the set $2.
without() {
    local core rest=''
    for core in $1; do [[ " $2 " == *" $core "* ]] || rest+=" $core"; done
    echo "${rest# }"
}

# Sets `online`, `cores` (the sequencer's cores) and `other_cores` from a list. Without a list, the
# sequencer gets the highest core.
choose_cores() {
    local range absent number='[0-9]{1,4}'
    online=$(to_set "$(value_of "$CPUS/online")")
    [[ $online ]] || usage_error "cannot read $CPUS/online" "this needs Linux, with /sys mounted"
    local list=${1:-${online##* }}
    [[ $list =~ ^$number(-$number)?(,$number(-$number)?)*$ ]] ||
        usage_error "'$list' is not a list of cores" "write it as 3, 2-5 or 2,4-5"
    for range in ${list//,/ }; do
        ((10#${range%-*} <= 10#${range#*-})) || usage_error "the range $range runs backwards" "put the lower core first"
    done
    cores=$(to_set "$list")
    absent=$(without "$cores" "$online")
    [[ -z $absent ]] || usage_error "not online: core $(to_list "$absent")" "this host has $(to_list "$online")"
    # shellcheck disable=SC2034 # for the stages
    other_cores=$(without "$online" "$cores")
}

# Sets `user`, `uid` and `gid` from a name. The default is the service's user, or the caller if that
# user does not exist.
# shellcheck disable=SC2034 # for the stages
choose_user() {
    user=$(id -un -- "${1:-embarcadero}" 2>/dev/null) || {
        [[ -z $1 ]] || usage_error "there is no user '$1'" "create it first: see docs/deployment.md"
        user=${SUDO_USER:-$(id -un 2>/dev/null || id -u)}
    }
    uid=$(id -u -- "$user" 2>/dev/null || id -u)
    gid=$(id -g -- "$user" 2>/dev/null || id -g)
}

# Sets `region_mib`.
choose_region_size() {
    [[ ${1,,} =~ ^([1-9][0-9]{0,6})\ ?([mg])ib$ ]] || usage_error "'$1' is not a size" "write it as 576MiB or 2GiB"
    region_mib=${BASH_REMATCH[1]}
    [[ ${BASH_REMATCH[2]} == m ]] || region_mib=$((region_mib * 1024))
}

# shellcheck shell=bash disable=SC2034,SC2154 # tune.sh sets the options, and reads the status
# The kinds of change that stages make, each next to the function that undoes it. A stage states the
# result that it wants. Depending on the command, these functions check, describe or make the
# change.

status=0

report() { printf '%-10s %-5s %s\n' "$stage" "$1" "$2"; }

fail() {
    report FAIL "$1"
    status=1
}

changing() { [[ $command != check ]] && ! $dry_run; }

# Succeeds if the described change should be made now. Otherwise it reports the change and fails.
proceed() {
    changing && return
    if [[ $command == check ]]; then
        report todo "$1"
        status=1
    else
        report would "$1"
    fi
    return 1
}

# Runs a command, and stores its standard error in `why`.
attempt() { why=$("$@" 2>&1 >/dev/null); }

# Changes to a value in /sys or /proc.

write_value() { tee "$1" <<<"$2"; }

set_value() {
    record value "$1" "$(value_of "$1")"
    attempt write_value "$1" "$2"
}

# The file may be missing, because it disappears with its IRQ or its core.
undo_value() { [[ ! -e $1 || $(value_of "$1") == "$2" ]] || write_value "$1" "$2"; }

# Reports a skip and fails if the file is read-only, as it is in a container.
may_write() {
    ! changing || [[ -w $1 ]] || {
        report skip "$1 is read-only here; tune the host itself"
        return 1
    }
}

# want_value DESCRIPTION VALUE FILE...
want_value() {
    local what=$1 value=$2 file wrong=()
    for file in "${@:3}"; do [[ $(value_of "$file") == "$value" ]] || wrong+=("$file"); done
    if ((${#wrong[@]} == 0)); then
        report ok "$what"
        return
    fi
    what+=" (from $(value_of "${wrong[0]}"))"
    may_write "${wrong[0]}" && proceed "$what" || return 0
    for file in "${wrong[@]}"; do
        set_value "$file" "$value" || {
            fail "$why"
            return
        }
    done
    report "done" "$what"
}

# want_sysctl NAME at-least|at-most BOUND
# If the value has several fields, the bound applies to the last field.
want_sysctl() {
    local file=$ROOT/proc/sys/${1//.//} value last
    value=$(value_of "$file")
    last=${value##* }
    if [[ -z $value ]]; then
        report skip "this kernel has no $1"
        return
    fi
    case $2 in
        at-least) ((last >= $3)) || value=${value%"$last"}$3 ;;
        at-most) ((last <= $3)) || value=${value%"$last"}$3 ;;
    esac
    want_value "$1 = $value" "$value" "$file"
}

# Creation of a directory and its missing parents.

make_directory() {
    [[ ! -d $1 ]] || return 0
    make_directory "$(dirname "$1")" || return
    record directory "$1" absent
    attempt mkdir "$1"
}

undo_directory() { [[ ! -d $1 ]] || rmdir --ignore-fail-on-non-empty "$1"; }

# Changes to a file on disk.

# want_file DESCRIPTION FILE TEXT
want_file() {
    local earlier=absent
    if [[ -e $2 && $(<"$2") == "$3" ]]; then
        report ok "$1"
    elif may_write "${2%/*}" && proceed "$1"; then
        [[ ! -e $2 ]] || earlier=base64:$(base64 -w0 "$2")
        record file "$2" "$earlier"
        if attempt write_value "$2" "$3"; then report "done" "$1"; else fail "$why"; fi
    fi
}

undo_file() {
    if [[ $2 == absent ]]; then rm -f "$1"; else base64 -d <<<"${2#base64:}" >"$1"; fi
}

# Changes to the owner and mode of a mount or a device.

# want_owner PATH MODE
want_owner() {
    local now what="$1 belongs to $user, with mode $2"
    now=$(stat -c '%u:%g %a' "$1")
    if [[ $now == "$uid:$gid $2" ]]; then
        report ok "$what"
    elif proceed "$what"; then
        record owner "$1" "$now"
        if attempt set_owner "$1" "$uid:$gid $2"; then report "done" "$what"; else fail "$why"; fi
    fi
}

set_owner() { chown "${2% *}" "$1" && chmod "${2#* }" "$1"; }

undo_owner() { [[ ! -e $1 ]] || set_owner "$1" "$2"; }

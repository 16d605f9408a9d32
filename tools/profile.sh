#!/usr/bin/env bash
# Samples a running server, or a command, with perf, and draws a flame graph with one tower for each
# thread name.
set -euo pipefail
shopt -s nullglob

help() {
    cat <<'END'
Profile a running server or a command, and draw a flame graph

Usage: profile.sh [OPTIONS] --dir DIR
       profile.sh [OPTIONS] --pid PID
       profile.sh [OPTIONS] -- COMMAND...

Options:
      --dir DIR       Profile the server of this data directory
      --pid PID       Profile this process, such as a broker
      --seconds N     How long to sample a running process [default: 10]
      --frequency HZ  Samples a second, for each busy thread [default: 199]
      --output FILE   The SVG to write [default: flamegraph.svg]
      --folded FILE   Also write the stacks as text, for grep or inferno-diff-folded
      --no-inline     Leave out inlined functions, which is faster
  -h, --help          Print help

It needs perf (Debian's linux-perf) and inferno (cargo install inferno). Run it as the process's user, or as root to
see the kernel too. Ctrl-C ends the sampling early.

Examples:
  sudo profile.sh --dir /var/lib/embarcadero --seconds 5
  profile.sh -- embarcadero-bench run --duration 3s
END
}

# die STATUS WHAT HELP
die() {
    printf 'error: %s\nhelp: %s\n' "$2" "$3" >&2
    exit "$1"
}

usage_error() { die 2 "$1" "see profile.sh --help"; }

# Finds the server, which is the process that holds the directory's lock. Clients and brokers also
# have the directory open, but do not lock it.
server_of() {
    local type holder fd
    while read -r _ type _ _ holder _; do
        [[ $type == FLOCK ]] || continue
        for fd in "/proc/$holder"/fd/*; do
            if [[ $fd -ef $1 ]] && grep -qs '^lock:.*FLOCK.*WRITE' "${fd/\/fd\//\/fdinfo\/}"; then
                echo "$holder"
                return
            fi
        done
    done </proc/locks
    return 1
}

# Shortens perf's collapsed stacks. It removes hashes, type arguments, and the frames with which
# Rust starts a thread.
tidy() {
    LC_ALL=C sed -E 's/::h[0-9a-f]{16}\b|\.llvm\.[0-9]+| ?->//g
        :innermost
        s/([[:alnum:]_}])(::)?<[^<>;]*>/\1/g
        t innermost
        s/^([^;]*);.*__rust_begin_short_backtrace[^; ]*/\1/' |
        awk '{ count = $NF; sub(/ [0-9]+$/, ""); samples[$0] += count } END { for (s in samples) print s, samples[s] }' |
        sort
}

declare -A option=([--dir]='' [--pid]='' [--seconds]='' [--frequency]=199 [--output]=flamegraph.svg [--folded]='')
inline=--inline command=()
while (($#)); do
    case $1 in
        -h | --help) help && exit ;;
        --no-inline) inline=--no-inline ;;
        --)
            command=("${@:2}")
            break
            ;;
        --*=*)
            set -- "${1%%=*}" "${1#*=}" "${@:2}"
            continue
            ;;
        *)
            [[ $1 && ${option[$1]+known} ]] || usage_error "unexpected argument '$1'; a command goes after --"
            [[ ${2:-} && $2 != --* ]] || usage_error "$1 needs a value"
            option[$1]=$2
            shift
            ;;
    esac
    shift
done
dir=${option[--dir]} pid=${option[--pid]} seconds=${option[--seconds]:-10} output=${option[--output]}

targets=${dir:+x}${pid:+x}${command[0]:+x}
[[ $targets == x ]] || usage_error "give one of --dir, --pid and -- COMMAND"
[[ $dir$pid || -z ${option[--seconds]} ]] || usage_error "--seconds is for a running process; a command runs to its end"
for name in --pid --seconds --frequency; do
    [[ ${option[$name]} =~ ^([1-9][0-9]*)?$ ]] || usage_error "$name needs a whole number above 0, not '${option[$name]}'"
done
for file in "$output" "${option[--folded]:-$output}"; do
    [[ ! -d $file && (-w $file || ! -e $file && -w $(dirname -- "$file")) ]] ||
        die 1 "cannot write $file" "choose another place"
done

command -v perf >/dev/null ||
    die 1 "perf is not installed" "install it: Debian's linux-perf, or Ubuntu's linux-tools-generic"
for tool in inferno-collapse-perf inferno-flamegraph; do
    command -v $tool >/dev/null ||
        die 1 "$tool is not on the PATH" "run cargo install inferno; sudo has a PATH of its own"
done

if [[ $dir ]]; then
    pid=$(server_of "$dir") || die 1 "no server that you may profile is serving $dir" "run this as its user, or as root"
fi
if [[ $pid ]]; then
    [[ -d /proc/$pid ]] || die 1 "there is no process $pid" "name a server by its directory, with --dir"
    title="$(<"/proc/$pid/comm"), process $pid"
    target=(--pid "$pid" -- sleep "$seconds")
else
    command -v -- "${command[0]}" >/dev/null || die 1 "cannot find ${command[0]}" "give its path"
    title="${command[0]##*/} ${command[*]:1}"
    target=(-- "${command[@]}")
fi

# The samples hold copies of the stacks, and so may hold secrets. They are written to a private
# directory, which is removed on exit.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# cpu-clock is a software event, so it works in virtual machines. Release builds have no frame
# pointers, so stacks are unwound from their debug information.
record=(perf record --quiet --no-buildid-cache --event cpu-clock --freq "${option[--frequency]}"
    --call-graph 'dwarf,16384')
may_record() { "${record[@]}" --output "$scratch/probe" -- true 2>/dev/null; }
# An unprivileged user may not ask for the kernel's samples or stacks.
may_record || {
    record+=(--all-user --user-callchains)
    may_record
} || die 1 "perf cannot sample here (kernel.perf_event_paranoid is $(cat /proc/sys/kernel/perf_event_paranoid))" \
    "run tune.sh apply perf; a container must also allow perf_event_open"

status=0
trap : INT
"${record[@]}" --output "$scratch/samples" "${target[@]}" || status=$?
trap - INT
[[ -s $scratch/samples ]] || die 1 "perf could not sample $title" "run this as the process's user, or as root"

# The fields omit the period, so that each sample counts as one.
perf script --input "$scratch/samples" "$inline" --fields comm,tid,time,event,ip,sym,dso 2>"$scratch/errors" |
    inferno-collapse-perf --quiet --kernel | tidy >"$scratch/folded" ||
    die 1 "cannot read the samples: $(tail -n 1 "$scratch/errors")" "try --no-inline"
[[ -s $scratch/folded ]] || die 1 "there are no samples of $title" "it was idle, or too brief: give it load or time"

inferno-flamegraph --title "$title" --colors rust --deterministic --width 1600 <"$scratch/folded" >"$output"
[[ -z ${option[--folded]} ]] || cp -- "$scratch/folded" "${option[--folded]}"

awk '{ samples = $NF; sub(/;.*| [0-9]+$/, ""); by[$0] += samples; all += samples }
     END { for (name in by) printf "%5.1f%%  %s\n", 100 * by[name] / all, name }' "$scratch/folded" | sort -rn >&2
echo "wrote $output" >&2
exit "$status"

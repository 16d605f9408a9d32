#!/usr/bin/env bash
# Tunes the host, and then execs the server with its sequencer pinned to the tuned cores.
set -euo pipefail

help() {
    cat <<'END'
Tune this host, and then run the server pinned, with the dedicated profile

Usage: launch.sh [OPTIONS] [ARGUMENTS FOR `embarcadero serve`]

Options:
      --cores LIST        The sequencer's cores, such as 3 or 2,4-5 [default: the highest]
      --user NAME         Who runs the server, if root starts it [default: embarcadero if it exists, or else you]
      --region-size SIZE  The size of the region, and so the number of huge pages [default: 576MiB]
      --mount DIR         As for tune.sh
      --state-dir DIR     As for tune.sh
      --no-tune           Leave the host as it is
  -h, --help              Print help

Without root, it only reports what is not tuned. The tuning outlasts the server, until `tune.sh revert`.
EMBARCADERO_BIN names the server's binary, if that is not on the PATH.

Example:
  sudo launch.sh --cores 3 --dir /var/lib/embarcadero --listen 127.0.0.1:7400
END
}

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
# shellcheck source-path=SCRIPTDIR source=lib/common.sh
source "$here/lib/common.sh"

declare -A option=()
tune=true serve=()
while (($#)); do
    case $1 in
        -h | --help) help && exit ;;
        --no-tune) tune=false ;;
        --cores=* | --user=* | --region-size=* | --mount=* | --state-dir=*)
            set -- "${1%%=*}" "${1#*=}" "${@:2}"
            continue
            ;;
        --cores | --user | --region-size | --mount | --state-dir)
            [[ ${2:-} && $2 != --* ]] || usage_error "$1 needs a value"
            option[$1]=$2
            shift
            ;;
        sequencer.cores=* | --set=sequencer.cores=*)
            usage_error "sequencer.cores would differ from the cores that are tuned" "give them with --cores"
            ;;
        *) serve+=("$1") ;;
    esac
    shift
done

choose_cores "${option[--cores]:-}"
settings=(--set profile=dedicated --set "sequencer.cores=[${cores// /, }]")
if [[ ${option[--region-size]:-} ]]; then
    choose_region_size "${option[--region-size]}"
    settings+=(--set "region.size=${region_mib}MiB")
fi

become=()
if ((EUID == 0)); then
    choose_user "${option[--user]:-}"
    # Unlike su and sudo, setpriv keeps the resource limits, and leaves no parent process that would
    # intercept the server's signals.
    ((uid == 0)) || become=(setpriv --reuid "$uid" --regid "$gid" --init-groups --no-new-privs --)
else
    choose_user "${option[--user]:-$EUID}"
    ((uid == EUID)) || usage_error "only root can run the server as $user" "use sudo"
fi

server=$(command -v "${EMBARCADERO_BIN:-embarcadero}") ||
    usage_error "cannot find ${EMBARCADERO_BIN:-embarcadero}" "install it on the PATH, or set EMBARCADERO_BIN"
"${become[@]}" test -x "$server" || usage_error "$user may not run $server" "install it in /usr/local/bin"
[[ ${EMBARCADERO_DIR:-} || " ${serve[*]}" == *" --dir"[\ =]* ]] || usage_error "the server needs --dir"

if $tune; then
    option[--user]=$user tuning=()
    for name in "${!option[@]}"; do tuning+=("$name" "${option[$name]}"); done
    if ((EUID != 0)) && [[ -z $ROOT ]]; then
        "$here/tune.sh" check "${tuning[@]}" >&2 || echo "warning: only root can tune this host; going on" >&2
    elif ! "$here/tune.sh" apply "${tuning[@]}" >&2; then
        printf 'error: the host could not be tuned\nhelp: mend what failed, or start with --no-tune\n' >&2
        exit 1
    fi
fi

ulimit -l unlimited 2>/dev/null || ulimit -Sl "$(ulimit -Hl)"
exec "${become[@]}" "$server" serve "${settings[@]}" "${serve[@]}"

# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Lets the server lock a region in /dev/shm, which could otherwise be swapped out. Only a server
# that is started from a login needs this stage, because the systemd units and launch.sh raise the
# limit themselves.

stage_memlock() {
    local directory=$ROOT/etc/security/limits.d
    if [[ -d $directory ]]; then
        want_file "no limit on locked memory for $user, from the next login" \
            "$directory/90-embarcadero-$user.conf" "$user - memlock unlimited"
    else
        report skip "there is no $directory; raise the limit with ulimit -l where the server starts"
    fi
}

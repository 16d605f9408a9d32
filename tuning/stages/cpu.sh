# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Sets full clock speed and quick wake-ups on every core. The sequencer spins, but the journal, the
# brokers and the clients sleep on the other cores, and each wake-up adds to a record's latency.

SLOWEST_WAKE_US=10

stage_cpu() {
    set_governor
    limit_idle_states
}

set_governor() {
    local core policy files=()
    for core in $online; do
        policy=$CPUS/cpu$core/cpufreq
        [[ " $(value_of "$policy/scaling_available_governors") " != *" performance "* ]] ||
            files+=("$policy/scaling_governor")
    done
    if ((${#files[@]})); then
        want_value "the performance governor on ${#files[@]} cores" performance "${files[@]}"
    else
        report skip "no core offers the performance governor, as in most virtual machines"
    fi
}

limit_idle_states() {
    local core state files=()
    for core in $online; do
        for state in "$CPUS/cpu$core"/cpuidle/state*; do
            (($(<"$state/latency") <= SLOWEST_WAKE_US)) || files+=("$state/disable")
        done
    done
    if ((${#files[@]})); then
        want_value "${#files[@]} idle states disabled, which take over $SLOWEST_WAKE_US µs to leave" 1 "${files[@]}"
    else
        report skip "the kernel knows of no idle state that takes over $SLOWEST_WAKE_US µs to leave"
    fi
}

# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Prints the kernel parameters that keep other tasks and the timer tick off the sequencer's cores.
# The stage does not apply them, because a mistake in the boot loader cannot be reverted on a host
# that does not start.

stage_isolation() {
    local list others core siblings=''
    list=$(to_list "$cores") others=$(to_list "$other_cores")
    if [[ -z $other_cores ]]; then
        report skip "the sequencer has every core, and the kernel needs one"
        return
    fi
    if covers_cores "$CPUS/isolated" && { [[ ! -e $CPUS/nohz_full ]] || covers_cores "$CPUS/nohz_full"; }; then
        report ok "core $list is isolated"
    else
        report note "to isolate core $list, add this to the kernel's command line and reboot:"
        report note "  isolcpus=managed_irq,domain,$list nohz_full=$list rcu_nocbs=$list irqaffinity=$others"
        report note "then set sequencer.cores = \"$list\", since \"auto\" passes over isolated cores"
    fi
    for core in $cores; do siblings+=,$(value_of "$CPUS/cpu$core/topology/thread_siblings_list"); done
    siblings=$(without "$(to_set "$siblings")" "$cores")
    [[ -z $siblings ]] || report note "core $(to_list "$siblings") shares hardware with the sequencer; keep it idle"
}

# Succeeds if the list in a file has all of the sequencer's cores. Some kernels write an empty list
# as "(null)".
covers_cores() {
    local list
    list=$(value_of "$1")
    [[ $list == [0-9]* && -z $(without "$cores" "$(to_set "$list")") ]]
}

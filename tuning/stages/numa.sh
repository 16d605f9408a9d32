# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Automatic NUMA balancing unmaps pages to learn who uses them, and each of those faults stalls a thread.

stage_numa() {
    want_sysctl kernel.numa_balancing at-most 0
}

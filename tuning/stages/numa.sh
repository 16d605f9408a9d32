# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Turns off automatic NUMA balancing, which unmaps pages to learn who uses them. Each resulting page
# fault stalls a thread.

stage_numa() {
    want_sysctl kernel.numa_balancing at-most 0
}

# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Level 2 lets users sample their own processes outside the kernel, which is all that tools/profile.sh needs. Some
# distributions add higher levels, which refuse everything.

stage_perf() {
    want_sysctl kernel.perf_event_paranoid at-most 2
}

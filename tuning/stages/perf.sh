# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Lowers perf_event_paranoid to 2, which lets users sample their own processes outside the kernel.
# That is all that tools/profile.sh needs. Some distributions add higher levels, which forbid all
# sampling.

stage_perf() {
    want_sysctl kernel.perf_event_paranoid at-most 2
}

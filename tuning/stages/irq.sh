# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Moves interrupts off the sequencer's cores. Each interrupt keeps its other cores.

stage_irq() {
    if [[ ! -e $ROOT/proc/irq/default_smp_affinity ]]; then
        report skip "this kernel does not let interrupts be moved"
    elif [[ -z $other_cores ]]; then
        report skip "the sequencer has every core, so interrupts have nowhere to go"
    elif may_write "$ROOT/proc/irq/default_smp_affinity"; then
        steer_new_irqs
        move_irqs
        if grep -qsx irqbalance "$ROOT"/proc/[0-9]*/comm /dev/null; then
            report note "irqbalance will move them back: stop it, or set IRQBALANCE_BANNED_CPULIST=$(to_list "$cores")"
        fi
    fi
}

# Prints the set $1 without the sequencer's cores. If that leaves no online core, it prints all the
# other cores.
elsewhere() {
    local rest
    rest=$(without "$1" "$cores")
    if [[ $(without "$rest" "$online") == "$rest" ]]; then echo "$other_cores"; else echo "$rest"; fi
}

# Converts a mask to a set. A mask is hexadecimal, in comma-separated words of 32 bits, with the
# highest word first.
mask_to_set() {
    local digits=${1//,/} core members=()
    for ((core = 0; core < 4 * ${#digits}; core++)); do
        if ((16#${digits: -1-core/4:1} >> core % 4 & 1)); then members+=("$core"); fi
    done
    echo "${members[*]}"
}

set_to_mask() {
    local core i words=() mask=''
    for core in $1; do words[core / 32]=$((${words[core / 32]:-0} | 1 << core % 32)); done
    for ((i = ${1##* } / 32; i >= 0; i--)); do printf -v mask '%s,%x' "$mask" "${words[i]:-0}"; done
    echo "${mask#,}"
}

steer_new_irqs() {
    local file=$ROOT/proc/irq/default_smp_affinity mask now
    mask=$(<"$file")
    now=$(mask_to_set "$mask")
    # The kernel pads a mask with zeros, so a mask that is already correct keeps its spelling.
    [[ $(without "$now" "$cores") == "$now" ]] || mask=$(set_to_mask "$(elsewhere "$now")")
    want_value "new interrupts avoid core $(to_list "$cores")" "$mask" "$file"
}

move_irqs() {
    local file irq now what moved=0 refused=()
    for file in "$ROOT"/proc/irq/[0-9]*/smp_affinity_list; do
        irq=${file%/*} irq=${irq##*/}
        now=$(to_set "$(value_of "$file")")
        [[ $(without "$now" "$cores") != "$now" ]] || continue
        if changing && ! set_value "$file" "$(to_list "$(elsewhere "$now")")"; then
            # The refusal is recorded, so that `check` does not ask to move an interrupt that cannot
            # move.
            record refusal "$file" none
            refused+=("$irq")
        elif ! changing && is_recorded refusal "$file"; then
            refused+=("$irq")
        else
            moved=$((moved + 1))
        fi
    done
    what="moved off core $(to_list "$cores")"
    if ((moved == 0)); then
        report ok "no interrupt is left to be $what"
    elif proceed "$moved interrupts $what"; then
        report "done" "$moved interrupts $what"
    fi
    ((${#refused[@]} == 0)) || report note "the kernel will not move IRQ ${refused[*]}; the isolation stage can help"
}

undo_refusal() { :; }

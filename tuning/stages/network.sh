# shellcheck shell=bash disable=SC2154 # tune.sh sets the options
# Makes room in each socket for a few of the largest batches, and in the accept queue for clients
# that all reconnect at once. The settings are upper limits: a connection takes only the memory that
# it uses.

stage_network() {
    local name
    for name in net.core.{r,w}mem_max net.ipv4.tcp_{r,w}mem; do want_sysctl "$name" at-least $((16 << 20)); done
    for name in net.core.somaxconn net.ipv4.tcp_max_syn_backlog; do want_sysctl "$name" at-least 4096; done
}

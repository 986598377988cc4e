# shellcheck shell=sh disable=SC2034,SC2154
# Evidence that a daemon's gate reads this server's records: it holds the state folder open.
# The test compares device and inode, so it is right across bind mounts and containers.
#
# Reads: each daemon's trees, and ks_new_folder. Sets nothing that another file reads.

ks_holds_folder() {
    if [ "$ks_table" != proc ]; then
        ks_as '' lsof -a -p "$1" -d 0-1048576 -- "$ks_dir" >/dev/null 2>&1
        return
    fi
    for ks_file in "$ks_proc/$1/fd"/*; do
        # shellcheck disable=SC3013
        [ ! "$ks_file" -ef "$ks_dir" ] || return 0
    done
    return 1
}

# Every separate process tree of the current daemon must show it: two copies may differ.
ks_gate_reads_here() {
    [ -n "$trees" ] || return 1
    for ks_tree in $trees; do
        ks_members=${ks_tree#*/}/
        until ks_holds_folder "${ks_members%%/*}"; do
            ks_members=${ks_members#*/}
            [ -n "$ks_members" ] || return 1
        done
    done
}

# A lane holds one gated daemon, and its members if it is a set. All that run must show it.
ks_lane_is_gated() {
    ks_gates='' ks_gateless=''
    ks_each ks_count_gate
    [ -n "$ks_gates" ] && [ -z "$ks_gateless" ]
}

ks_count_gate() {
    ks_get members
    if [ -z "$pids" ]; then
        [ "$state" = down ] || [ -n "$ks_value" ] || ks_gateless=down
    elif ks_gate_reads_here; then
        ks_gates=1
    else
        : "${ks_gateless:=running}"
    fi
}

# Leaves the current daemon running if it may; otherwise holds it, and the halt goes on.
ks_spare_gated() {
    ks_now
    # No gate could have opened a folder that this halt has only now made.
    ks_until=$ks_clock ks_gated=$ks_open ks_gateless=''
    [ -z "$ks_new_folder" ] || ks_until=$((ks_clock + ks_settle))
    while ks_record_is_whole && ks_observe; do
        if ks_lane_is_gated; then
            ks_emit spared "$ks_gated"
            return 0
        fi
        ks_now
        [ "$ks_gateless" = running ] || break
        [ "$ks_clock" -lt "$ks_until" ] || break
        ks_sleep 5
    done
    ks_load "$ks_gated"
    [ "$ks_gateless" != running ] || ks_remark "no evidence that its gate reads $ks_dir"
    ks_claim
    return 1
}

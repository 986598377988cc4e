# shellcheck shell=sh disable=SC2034,SC2154
# One pass over the process table, for all daemons at once. scan.awk decides who owns what.

ks_blind=
ks_table=

# Patterns travel in the environment: on a command line they would match themselves.
ks_rule() {
    ks_class=d ks_only_uid=''
    ! ks_in "$id" "$ks_protected" || ks_class=p
    if [ -n "$m_match" ] && [ -n "$m_user" ]; then
        ks_get uid
        if [ -z "$ks_value" ] && ks_account "$m_user"; then ks_set uid "$ks_login_uid" && ks_get uid; fi
        ks_only_uid=$ks_value
        # With no such user a target matches nothing, and a protected daemon matches anyone's.
        [ -n "$ks_only_uid" ] || [ "$ks_class" = p ] || ks_only_uid=-2
    fi
    ks_rules=$ks_rules$id$ks_tab$ks_class$ks_tab$ks_only_uid$ks_tab$cgroup$ks_tab$roots$ks_tab$known$ks_tab$m_match$ks_nl
}

# mawk starts in half the time of gawk.
ks_choose_awk() {
    ks_awk='awk'
    ! ks_has mawk || ks_awk=mawk
}

ks_read_table() {
    if [ "$ks_table" = proc ]; then
        KS_RULES=$ks_rules LC_ALL=C exec "$ks_awk" "$ks_scan_awk" "$$" "$ks_proc" "$ks_proc"/[0-9]*
    fi
    KS_RULES=$ks_rules LC_ALL=C exec "$ks_awk" "$ks_scan_awk" "$$" ''
}

# Sets pids, trees and known for every daemon. On failure ks_blind says why nothing is known.
ks_scan() {
    ks_rules=
    for ks_next in $ks_daemons; do
        ks_load "$ks_next"
        ks_rule
    done
    if [ -z "$ks_table" ]; then
        ks_table='ps'
        [ ! -r "$ks_proc/$$/stat" ] || ks_table=proc
    fi
    [ -n "${ks_awk-}" ] || ks_choose_awk
    # mawk gives up when a process exits between an open and a read, hence the further tries.
    for ks_try in 1 2 3 4 5; do
        if [ -n "$ks_standby" ]; then ks_ask_standby; else ks_found=$(ks_read_table 2>/dev/null); fi
        case $ks_found in
            *"${ks_nl}ks_blind=")
                eval "$ks_found"
                return 0
                ;;
            hidden) break ;;
            '') [ "$ks_try" != 3 ] || ks_awk='awk' ;;
            mangled) if [ "$ks_awk" = mawk ]; then ks_awk='awk'; else ks_table='ps'; fi ;;
        esac
    done
    ks_blind='cannot read the process table: it takes a working awk, and /proc or ps'
    [ "$ks_found" != hidden ] || ks_blind="other users' processes are hidden from this login; set sudo: true"
    for ks_next in $ks_daemons; do eval "pids_$ks_next='' trees_$ks_next=''"; done
    return 1
}

# Sets ks_tops to the current daemon's processes that have no parent within it.
ks_tops() {
    ks_tops=
    for ks_tree in $trees; do ks_tops="$ks_tops ${ks_tree%%/*}"; done
    ks_tops=${ks_tops# }
}

# Sets ks_doubt if something matches the current daemon but may not be signalled, and so
# could be the daemon itself, still at work.
ks_doubt() {
    ks_doubt=
    ks_get above
    [ -z "$ks_value" ] || ks_doubt="pid $ks_value matches, but this command runs under it; halt from another login"
    ks_get guarded
    [ -n "$ks_value" ] || return 0
    ks_guard_pid=${ks_value%/*}
    ks_name_of "${ks_value#*/}" && ks_guard=$ks_value
    if [ -n "$pids$was" ] || ks_was_seen_running; then
        ks_remark "pid $ks_guard_pid matches too, but is protected as $ks_guard"
    else
        ks_doubt="its only match, pid $ks_guard_pid, is protected as $ks_guard and still runs; narrow one of the two"
    fi
}

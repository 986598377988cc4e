# shellcheck shell=sh disable=SC2034,SC2154
# What managers share: calling a client program, reading its answer, and noting and recalling facts.
# One daemon may have parts, such as the containers of a service or the instances of an app.
#
# Reads: ks_limit, and the current daemon's m_user and grace.
# Sets: ks_said, ks_code, ks_gist, ks_row, ks_recalled and ks_wanted, and the daemon's asked and asker.

# ks_call COMMAND... runs it as the daemon's user, and sets ks_said and ks_code.
ks_call() { ks_call_as "$m_user" "$@"; }

ks_call_as() {
    ks_now
    ks_lag=$ks_clock
    ks_said=$(ks_as "$@" 2>&1)
    ks_code=$?
    ks_now
    ks_lag=$((ks_clock - ks_lag))
    case $ks_code in 124 | 137) ks_said="$2 gave no answer in ${ks_limit}s" ;; esac
    return "$ks_code"
}

# Sets ks_gist to the last line that the client said: warnings come before the error.
ks_gist() {
    ks_gist=${ks_said##*"$ks_nl"}
    : "${ks_gist:=its client exited $ks_code}"
}

# ks_read_lines FUNCTION [TEXT] calls it with the words of each line of the text, or else of ks_said.
# The whole line is in ks_row.
ks_read_lines() {
    ks_reader=$1 ks_unread=${2-$ks_said}$ks_nl
    while [ -n "$ks_unread" ]; do
        ks_row=${ks_unread%%"$ks_nl"*} ks_unread=${ks_unread#*"$ks_nl"}
        set -f
        # shellcheck disable=SC2086
        set -- $ks_row
        set +f
        [ $# = 0 ] || "$ks_reader" "$@"
    done
}

# ks_state STATE [WHY]
ks_state() {
    ks_set state "$1"
    ks_put why "${2-}"
}

# Every probe starts here. Once a request has ended with the daemon still up, the driver asks again.
ks_begin_probe() {
    ks_put held 0
    ks_put roots ''
    ks_put unaware ''
    ks_state unknown
    ks_is_asking || [ -z "$ks_value" ] || { ks_put asker '' && ks_put asked ''; }
}

# Whether the grace is over, and the manager has not been seen to know of the request to stop.
ks_is_overdue() {
    ks_get unaware
    [ -n "$ks_value" ] && [ "${ks_clock:-0}" -ge "$due" ]
}

# Has the driver call `stop` again after the next probe.
ks_ask_again() { ks_put asked ''; }

ks_is_asking() {
    ks_get asker
    [ -n "$ks_value" ] && kill -0 "$ks_value" 2>/dev/null
}

# ks_ask COMMAND... is for a request to stop that returns only once the daemon has gone.
ks_ask() { ks_ask_as "$m_user" "$@"; }

ks_ask_as() {
    (
        ks_limit=$((grace / 100 + 60))
        ks_as "$@"
    ) >/dev/null 2>&1 &
    ks_note_asker "$!"
}

# ks_ask_for_all IDS COMMAND... is one such request for several daemons.
ks_ask_for_all() {
    ks_asked_for=$1
    shift
    ks_ask "$@"
    for ks_other in $ks_asked_for; do ks_load "$ks_other" && ks_note_asker "$!"; done
}

ks_note_asker() {
    ks_put asker "$1"
    # The grace is the daemon's, and this client will take as long to start as the last one did.
    ks_get lagged
    [ -n "$ks_value$phase" ] || { ks_put lagged 1 && ks_put due "$((due + ${ks_lag:-0}))"; }
}

# For a manager whose stop would wake a daemon that is to have no grace.
ks_kill_if_hurried() {
    ks_get killed
    [ -n "$hurried" ] && [ -n "$pids" ] && [ -z "$ks_value" ] || return 0
    ks_put killed "$pids"
    # shellcheck disable=SC2086
    kill -KILL $pids 2>/dev/null
}

# A manager shows 0 for "no process", and to kill that means our own group.
ks_add_root() {
    case $1 in '' | 0* | 1 | *[!0-9]*) return 0 ;; esac
    ks_put roots "${roots:+$roots }$1"
}

# ks_allow_cleanup PID COMMAND HUNDREDTHS keeps a clean-up command from the KILL for that long, or for the
# rest of the grace. With no arguments, none is at work.
ks_allow_cleanup() {
    ks_put cleanup ''
    [ $# = 3 ] || return 0
    ks_now
    ks_get cleanup_stage
    [ "$ks_value" = "$2" ] || { ks_put cleanup_stage "$2" && ks_put cleanup_until "$((ks_clock + $3))"; }
    ks_get cleanup_until
    if [ "$ks_clock" -lt "$ks_value" ] || { [ "$phase" != killed ] && [ "$ks_clock" -lt "$due" ]; }; then
        ks_put cleanup "$1"
    else
        ks_remark_once "its $2 was cut short; \`cleanup\` gives it more time"
    fi
}

# The manager will not start it again, but would not refuse to, so the driver waits out the settle.
ks_hold_loosely() {
    ks_put loose 1
    ! ks_is_held || ks_put held 1
}

# ks_fact_once NAME MEMBER VALUE... Note only what a halt would not leave behind, such as a count
# above zero. Then a second halt finds nothing to note, and the original stands.
ks_fact_once() {
    ks_get noted
    ! ks_in "$1=$2" "$ks_value" || return 0
    ks_put noted "$ks_value $1=$2"
    ks_fact "$@"
}

# ks_recall NAME [MEMBER] succeeds in a resume that has such a fact, and sets ks_recalled to the
# value of the oldest.
ks_recall() {
    ks_sought=${2-} ks_recalled='' ks_recalls=''
    ! ks_has "ks_facts_$id" || ks_each_fact "$1" ks_recall_fact
    [ -n "$ks_recalls" ]
}

ks_recall_fact() {
    [ -z "$ks_recalls" ] && [ "${ks_sought:-${1-}}" = "${1-}" ] || return 0
    ks_recalled=${2-} ks_recalls=1
}

# ks_was_noted NAME: whether any halt has noted such a fact on this server.
ks_was_noted() {
    for ks_file in "$ks_dir/undo/$key".*.*; do
        ks_is_ours "$ks_file" && grep -q "^$1$ks_tab" "$ks_file" && return
    done
    return 1
}

# ks_find_wanted MEMBERS sets ks_wanted to those that a halt saw running, or else to all.
ks_find_wanted() {
    ks_wanted=
    for ks_member in $1; do
        ! ks_recall ran "$ks_member" || ks_wanted="$ks_wanted $ks_member"
    done
    [ -n "$ks_wanted" ] || ks_wanted=$1
}

# ks_sum_up MEMBERS UP ALIVE sets the state. It is up only with all that a resume has to start.
ks_sum_up() {
    [ -n "$3" ] || { ks_state down && return; }
    ks_put state up
    ks_find_wanted "$1"
    for ks_member in $ks_wanted; do
        ks_in "$ks_member" "$2" || ks_put state flux
    done
}

# ks_refuse_if_protected TEST calls it on each protected daemon of this manager, to ask whether that
# one has a part of ours.
ks_refuse_if_protected() {
    ks_kind=$manager ks_overlaps=$1
    ks_find_protected ks_is_overlapping || return 0
    ks_put refused "protected $ks_guard is a part of it; declare the other parts one by one"
    return 1
}

ks_is_overlapping() { [ "$manager" = "$ks_kind" ] && "$ks_overlaps"; }

ks_is_protected() { ks_in "$id" "$ks_protected"; }

# ks_is_declared NAME: whether the inventory names it by itself, so that a set has to leave it out.
ks_is_declared() {
    ks_in "$1" "$declared" || return 1
    ks_get left_out
    ks_in "$1" "$ks_value" || ks_put left_out "$ks_value $1"
}

# Whether an earlier halt has held members of this set, which its manager may have forgotten since.
ks_had_members() { ks_findings member && [ -n "$ks_value" ]; }

# Whether it started, or is named by, a tmux or screen server that also runs other sessions.
ks_shares_server() { ks_get server && [ -n "$ks_value" ]; }

# Whether this job is a halt or a resume, and not a survey or a drill.
ks_is_acting() { [ -n "${ks_halt-}${ks_releasing-}" ]; }

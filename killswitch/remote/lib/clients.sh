# shellcheck shell=sh disable=SC2034,SC2154
# What the managers that work through a client program share. One of their daemons may have
# members: the containers of a service, the instances of an app.

# ks_call COMMAND... runs it as the daemon's user, and sets ks_said and ks_code.
ks_call() {
    ks_now
    ks_lag=$ks_clock
    ks_said=$(ks_as "$m_user" "$@" 2>&1)
    ks_code=$?
    ks_now
    ks_lag=$((ks_clock - ks_lag))
    case $ks_code in 124 | 137) ks_said="$1 gave no answer in ${ks_limit}s" ;; esac
    return "$ks_code"
}

# Sets ks_gist to the last line that the client said: warnings come before the error.
ks_gist() {
    ks_gist=${ks_said##*"$ks_nl"}
    : "${ks_gist:=its client exited $ks_code}"
}

# ks_read_lines FUNCTION calls it with the words of each line of ks_said, which is in ks_row.
ks_read_lines() {
    ks_reader=$1 ks_unread=$ks_said$ks_nl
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
    ks_set why "${2-}"
}

# Every probe starts here. Once a request has ended with the daemon still up, the driver asks again.
ks_begin_probe() {
    ks_set held 0
    ks_set roots ''
    ks_state unknown
    ks_is_asking || [ -z "$ks_value" ] || { ks_set asker '' && ks_set asked ''; }
}

ks_is_asking() {
    ks_get asker
    [ -n "$ks_value" ] && kill -0 "$ks_value" 2>/dev/null
}

# ks_ask COMMAND... is for a request to stop that returns only once the daemon has gone.
ks_ask() {
    (
        ks_limit=$((grace / 100 + 60))
        ks_as "$m_user" "$@"
    ) >/dev/null 2>&1 &
    ks_set asker "$!"
    # The grace is the daemon's, and this client will take as long to start as the last one did.
    ks_get lagged
    [ -n "$ks_value$phase" ] || { ks_set lagged 1 && ks_set due "$((due + ks_lag))"; }
}

# A manager shows 0 for "no process", and to kill that means our own group.
ks_add_root() {
    case $1 in '' | 0* | 1 | *[!0-9]*) return 0 ;; esac
    ks_set roots "${roots:+$roots }$1"
}

# ks_find_by_environment NAME=VALUE keeps a protected daemon from other daemons' patterns while its
# manager gives no answer. Children inherit the variable, and one of them may be a bot.
ks_find_by_environment() {
    ks_in "$id" "$ks_protected" || return 0
    ks_said=$(ks_list_carriers "$1" 2>/dev/null | awk '
        { parent[$1] = $2 }
        END { for (pid in parent) if (!(parent[pid] in parent)) print pid }
    ')
    for ks_pid in $ks_said; do ks_add_root "$ks_pid"; done
}

# Prints the pid and the parent of each process that has this in its environment.
ks_list_carriers() {
    if [ ! -d "$ks_proc/$$" ]; then
        ps axeww -o pid= -o ppid= -o command= | KS_SOUGHT=$1 awk 'index($0 " ", " " ENVIRON["KS_SOUGHT"] " ") { print $1, $2 }'
        return
    fi
    grep -lsxzF -- "$1" "$ks_proc"/[0-9]*/environ | while read -r ks_file; do
        read -r ks_stored <"${ks_file%/*}/stat" || continue
        ks_parent=${ks_stored##*) ? }
        echo "${ks_stored%% *} ${ks_parent%% *}"
    done
}

# The manager will not start it again, but would not refuse to, so the driver waits out the settle.
ks_hold_loosely() {
    ks_set loose 1
    ! ks_is_held || ks_set held 1
}

ks_remark_once() {
    case $remark in *"$1"*) ;; *) ks_remark "$1" ;; esac
}

# ks_fact_once NAME MEMBER VALUE... Note only what a halt would not leave behind, such as a count
# above zero. Then a second halt finds nothing to note, and the original stands.
ks_fact_once() {
    ks_get noted
    ! ks_in "$1=$2" "$ks_value" || return 0
    ks_set noted "$ks_value $1=$2"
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
    ks_set state up
    ks_find_wanted "$1"
    for ks_member in $ks_wanted; do
        ks_in "$ks_member" "$2" || ks_set state flux
    done
}

# ks_refuse_if_protected FUNCTION calls it on each protected daemon of this manager, to ask whether
# that one has a member of ours.
ks_refuse_if_protected() {
    ks_current=$id ks_kind=$manager ks_guard=''
    for ks_other in $ks_protected; do
        ks_load "$ks_other"
        if [ "$manager" = "$ks_kind" ] && "$1"; then ks_guard=$name; fi
    done
    ks_load "$ks_current"
    [ -z "$ks_guard" ] || ks_set refused "protected $ks_guard is a part of it; declare the other parts one by one"
    [ -z "$ks_guard" ]
}

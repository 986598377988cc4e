# shellcheck shell=sh disable=SC2034,SC2154
# The daemons and env files of one job, and what is known about each.
#
# The controller numbers them and defines ks_target_N, which sets name, key, manager, grace and
# the manager's fields as m_*. ks_load N makes one of them current.
#
# A manager is a file of functions named MANAGER_VERB. Those marked IDS get all the daemons of
# a lane, with the first one current; the others act on the current daemon.
#   probe IDS    ks_set state up|flux|down|missing|unknown, and why, held, roots and cgroup
#   note         ks_fact what undoing needs; ks_set refused WHY to leave the daemon alone
#   stop IDS     ask it to stop, without waiting
#   hold IDS     keep it from starting; ks_set fault WHY if that should have worked and did not
#   kill         after the grace; the driver has already killed the processes it could see
#   release IDS  undo the hold; ks_set fault WHY if that fails
#   start        start it, without waiting; ks_set fault WHY if it cannot
#   needs PIDS   for a protected daemon: succeed, with a remedy in ks_value, if it would stop with these
# Only probe is required. A daemon is down when its manager says so and no process of it is left.

ks_load() {
    id=$1 m_match='' m_user='' m_pidfile=''
    "ks_target_$1"
    "ks_state_$1"
}

# ks_declare IDS. An eval at every load would parse all this each time.
ks_declare() {
    for id; do
        eval "ks_state_$id() { state=\${state_$id-unknown} why=\$why_$id held=\${held_$id-0} roots=\$roots_$id \
            cgroup=\$cgroup_$id pids=\$pids_$id trees=\$trees_$id known=\$known_$id fault=\$fault_$id \
            refused=\$refused_$id remark=\$remark_$id was=\$was_$id phase=\$phase_$id due=\${due_$id-0}; }"
    done
}

ks_set() { eval "$1=\$2 $1_$id=\$2"; }

# ks_get FIELD sets ks_value, for the fields that ks_load leaves out.
ks_get() { eval "ks_value=\${$1_$id-}"; }

# ks_name_of ID sets ks_value, and leaves the current daemon current.
ks_name_of() {
    ks_current=$id
    ks_load "$1"
    ks_value=$name
    ks_load "$ks_current"
}

ks_remark() { ks_set remark "${remark:+$remark; }$1"; }

# ks_verb VERB [IDS]
ks_verb() {
    [ $# = 1 ] || ks_load "$2"
    ks_function=${manager}_$1
    shift
    if ks_has "$ks_function"; then "$ks_function" "$@"; fi
}

# ks_each FUNCTION calls it for every daemon of this lane that has no verdict yet.
ks_each() {
    for ks_next in $ks_open; do
        ks_load "$ks_next"
        "$1"
    done
}

ks_close() {
    ks_left=
    for ks_other in $ks_open; do
        [ "$ks_other" = "$id" ] || ks_left="$ks_left $ks_other"
    done
    ks_open=${ks_left# }
}

# ks_verdict STATUS [DETAIL]
ks_verdict() {
    ks_running=0
    ! ks_is_running || ks_running=1
    ks_emit step "$id" "$1" "$held" "${2-}${2:+${remark:+; }}$remark" "$ks_running"
    [ "$1" = already ] || ks_log "$1" "${2-}"
    ks_close
}

# Asks the manager, then reads the process table once for the whole lane.
ks_observe() {
    # shellcheck disable=SC2086
    ks_verb probe $ks_open
    ks_scan
}

ks_is_running() { [ -n "$pids" ] || [ "$state" = up ] || [ "$state" = flux ]; }

ks_is_gone() { [ "$state" = down ] && [ -z "$pids$ks_blind" ]; }

# ks_lanes FUNCTION LANE... runs FUNCTION on each lane (a list of ids) side by side, so that a
# manager that hangs delays only its own daemons. The first lane is spared the fork.
ks_lanes() {
    ks_lane_function=$1 ks_first_lane=$2 ks_lane_pids=''
    shift 2
    for ks_lane; do
        (
            trap : HUP PIPE
            ks_dismiss
            ks_owes_record='' ks_open=$ks_lane
            "$ks_lane_function"
        ) &
        ks_lane_pids="$ks_lane_pids $!"
    done
    ks_open=$ks_first_lane
    [ -z "$ks_open" ] || "$ks_lane_function"
    for ks_lane in $ks_lane_pids; do
        # A trapped signal ends a wait early.
        until wait "$ks_lane"; do kill -0 "$ks_lane" 2>/dev/null || break; done
    done
}

# Finds the processes of protected daemons that only their manager can name.
ks_locate() {
    ks_usual_limit=$ks_limit ks_limit=2
    for ks_lane; do
        # shellcheck disable=SC2086
        ks_load ${ks_lane%% *} && ks_verb probe $ks_lane
    done
    ks_limit=$ks_usual_limit
}

# Refuses the current daemon if a protected one would stop with it, and else lets its manager note it.
ks_note_or_refuse() {
    ks_get shared
    if [ -n "$ks_value" ]; then
        ks_name_of "$ks_value"
        ks_set refused "protected $ks_value would stop with it; run that apart from it"
        [ -z "$cgroup" ] || ks_set refused "protected $ks_value runs in its cgroup; give that its own unit"
    elif ks_is_needed; then
        ks_set refused "protected $ks_guard would stop with it; $ks_value"
    else
        ks_verb note
    fi
}

# Whether a protected daemon needs the current one's processes. Sets ks_guard, and the remedy in ks_value.
ks_is_needed() {
    [ -n "$pids" ] && [ -n "$ks_protected" ] || return 1
    ks_current=$id ks_needed=$pids ks_guard=''
    for ks_other in $ks_protected; do
        ks_load "$ks_other"
        if [ -n "$pids" ] && ks_has "${manager}_needs" && "${manager}_needs" "$ks_needed"; then
            ks_guard=$name
            break
        fi
    done
    ks_load "$ks_current"
    [ -n "$ks_guard" ]
}

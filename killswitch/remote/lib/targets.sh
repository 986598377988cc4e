# shellcheck shell=sh disable=SC2034,SC2154
# The daemons and env files of one job, what is known about each, and the calls into their managers.
#
# Reads: ks_target_N, which the controller defines for each. It sets name, key, manager, verbs, role and
# grace, and the manager's fields as m_*.
# Sets: with ks_load N, those and the daemon's state; and ks_open, the daemons that have no verdict yet.
#
# A manager is a file of functions named MANAGER_VERB; managers/template.sh explains each. A daemon is
# down when its manager says so and no process or container of it is left.

ks_watching=
ks_looking=
ks_signalled=
# The job of an exported script or of a helper has every target that a request could name. These are the numbers
# and keys of those that this one does not, and the members that it adds, each also in its set's ks_joined_ID.
ks_left_out=
ks_joined=

ks_is_left_out() { ks_in "$1" "$ks_left_out"; }

# ks_select IDS sets ks_value to those that were asked for.
ks_select() {
    ks_value=$1
    [ -n "$ks_left_out" ] || return 0
    ks_value=
    for ks_word in $1; do
        eval "ks_value=\$ks_value\${ks_joined_$ks_word-}"
        ks_is_left_out "$ks_word" || ks_value="$ks_value $ks_word"
    done
    ks_value=${ks_value# }
}

ks_load() {
    ks_me=$1 id=$1 m_match='' m_user='' m_pidfile='' m_leftovers='' m_no_process='' m_set='' m_parent=''
    set_id='' member_spec='' declared='' m_scheduled='' trigger='' whole_user=''
    "ks_target_$1"
    "ks_state_$1"
    [ -z "$hurried" ] || grace=0
}

# ks_declare IDS. An eval at every load would parse all this each time.
ks_declare() {
    for id; do
        eval "ks_state_$id() { state=\${state_$id-unknown} why=\$why_$id held=\${held_$id-0} roots=\$roots_$id \
            cgroup=\$cgroup_$id pids=\$pids_$id trees=\$trees_$id known=\$known_$id fault=\$fault_$id \
            refused=\$refused_$id remark=\$remark_$id was=\$was_$id phase=\$phase_$id due=\${due_$id-0} \
            hurried=\$hurried_$id; }"
    done
}

ks_declare_all() {
    # shellcheck disable=SC2086
    ks_declare "$@" $ks_joined
    ks_select "$ks_covered"
    ks_covered=$ks_value ks_daemons=$ks_daemons$ks_joined
}

# ks_put FIELD VALUE stores it for the daemon that was last loaded, whatever has become of `id`.
ks_put() { eval "$1=\$2 $1_$ks_me=\$2"; }

# ks_get FIELD sets ks_value, for the fields that ks_load leaves out.
ks_get() { eval "ks_value=\${$1_$ks_me-}"; }

# ks_set FIELD VALUE is a manager's ks_put. A misspelt field would hide a process, so it fails the step.
ks_set() {
    case $1:$2 in
        state:up | state:flux | state:down | state:missing | state:unknown | held:[01]) ;;
        why:* | roots:* | cgroup:* | fault:* | refused:* | doubt:* | members:* | parts:* | mark:* | run:*) ;;
        command:* | account:* | folder:* | detached:* | cleans:* | frozen:* | unaware:* | restarter:* | unnoted:* | unstarted:* | "$manager"_*) ;;
        *) ks_break "sets $1 to '$2', which no manager may" && return ;;
    esac
    ks_put "$1" "$2"
}

ks_break() {
    ks_put broken "the $manager manager $1; this is a bug in killswitch"
    ks_put fault "$broken"
}

# ks_name_of ID sets ks_value, and leaves the current daemon current.
ks_name_of() {
    set -- "$1" "$ks_me"
    ks_load "$1"
    ks_value=$name
    ks_load "$2"
}

ks_remark() { ks_put remark "${remark:+$remark; }$1"; }

ks_remark_once() {
    case $remark in *"$1"*) ;; *) ks_remark "$1" ;; esac
}

# ks_can VERB: whether the manager's class declares it.
ks_can() { ks_in "$1" "$verbs"; }

# ks_verb VERB [IDS] calls it for these daemons, with the first one current, or else for the current one.
ks_verb() {
    [ $# = 1 ] || ks_load "$2"
    ks_verb_on "$@"
}

# ks_verb_on VERB ARGUMENT... The reload discards whatever the manager did to the daemon's variables.
ks_verb_on() {
    set -- "$ks_me" "$@"
    ks_dispatch "$@"
    set -- "$1" "$?"
    ks_load "$1"
    return "$2"
}

ks_dispatch() {
    ks_function=${manager}_$2
    if ! ks_in "$2" 'probe note isolate stop hold kill finish release start check needs claims ahead rehearse'; then
        ks_break "was asked to $2, which is no verb"
    elif ! ks_can "$2"; then
        return 0
    elif ks_has "$ks_function"; then
        shift 2
        "$ks_function" "$@"
    else
        for ks_other in $1 $ks_open; do ks_load "$ks_other" && ks_break "has no function $ks_function"; done
    fi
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

# ks_verdict STATUS [DETAIL] [WORD]. The word is `seen` or `never` for a pattern that matched nothing. In a
# resume it is `down` for a daemon that was not started, `released` for one that has nothing to start,
# and `set` for one whose members have their own steps.
ks_verdict() {
    ks_running=0 ks_detail=${2-}${2:+${remark:+; }}$remark
    ks_get running_member
    ! ks_is_running && [ -z "$ks_value" ] || ks_running=1
    if [ -n "$set_id" ]; then
        [ "$ks_running" = 0 ] || eval "running_member_$set_id=1"
        ks_report_member "$1" "$ks_detail"
    else
        ks_get watched
        ks_emit step "$id" "$1" "$held" "$ks_detail" "$ks_running" "${3-}" "$ks_value"
    fi
    [ "$1" = already ] || ks_log "$1" "${2-}"
    ks_close
}

# Asks the manager, then reads the process table once for the whole lane.
ks_observe() {
    ks_probe
    ks_scan || return 0
    ! ks_adopt_marked || ks_scan
}

ks_probe() {
    # shellcheck disable=SC2086
    while ks_verb probe $ks_open; ks_add_members; do :; done
}

ks_is_running() {
    ks_get running_containers
    [ -n "$pids$ks_value" ] || [ "$state" = up ] || [ "$state" = flux ]
}

ks_is_gone() {
    ks_get engine_trouble
    [ "$state" = down ] && [ -z "$ks_blind$ks_value" ] && ! ks_is_running
}

# Sets why, for a daemon that is neither running nor gone.
ks_explain_unknown() {
    ks_get engine_trouble
    [ "$state" != down ] || why=${ks_blind:-$ks_value}
    [ "$state" != missing ] || : "${why:=not found on this server}"
}

# ks_lanes FUNCTION LANE... runs FUNCTION on each lane (a list of ids) side by side, so that a
# manager that hangs delays only its own daemons. The first lane is spared the fork.
ks_lanes() {
    ks_select "$2"
    ks_lane_function=$1 ks_first_lane=$ks_value ks_lane_pids=''
    shift 2
    for ks_lane; do
        ks_select "$ks_lane"
        [ -n "$ks_value" ] || continue
        (
            trap : HUP PIPE
            ks_dismiss
            ks_owes_record='' ks_open=$ks_value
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
    for ks_open; do ks_probe; done
    ks_limit=$ks_usual_limit
}

# ks_find_protected TEST calls it with each protected daemon current, and sets ks_guard to one that passes.
ks_find_protected() {
    set -- "$1" "$ks_me"
    ks_guard=
    for ks_candidate in $ks_protected; do
        ks_load "$ks_candidate"
        ! "$1" || { ks_guard=$name && break; }
    done
    ks_load "$2"
    [ -n "$ks_guard" ]
}

# Refuses the current daemon if a protected one would stop with it, and else lets its manager note it.
ks_note_or_refuse() {
    ks_needed=$pids
    ks_check_containers
    ks_get shared
    if [ -n "$ks_value" ]; then
        ks_name_of "$ks_value"
        ks_put refused "protected $ks_value would stop with it; run that apart from it"
        [ -z "$cgroup" ] || ks_put refused "protected $ks_value runs in its cgroup; give that its own unit"
    elif [ -n "$pids" ] && ks_find_protected ks_needs_those; then
        ks_put refused "protected $ks_guard would stop with it; $ks_remedy"
    elif [ -z "$refused" ]; then
        ks_verb note
    fi
}

# One that is down during a look-ahead may be up by the time of the halt.
ks_needs_those() {
    [ -n "$pids$ks_looking" ] && ks_can needs && ks_remedy=$(ks_verb_on needs "$ks_needed")
}

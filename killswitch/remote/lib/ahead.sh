# shellcheck shell=sh disable=SC2034,SC2154
# The look-ahead and a halt's first pass, on a connection that `serve` keeps.
#
# A look admits each daemon as a halt would, but writes nothing. It leaves three functions for each in the
# session's shell. ks_check_KEY tells with no fork that nothing about it has changed. ks_store_KEY writes what a
# halt writes before a signal, so that a retry and a resume need nothing more. The first pass signals only daemons
# for which both succeed. ks_replay_KEY tells the rest of the job, which looks afresh and gives the verdicts.
#
# Descriptor 8 brings a look to the session's shell, and 7 wakes a job for its second pass.
#
# Reads: each daemon's state. Sets: ks_ahead (a word ENTRY-KEY:KEY for each daemon), ks_ahead_of
# (the inventory that it is of), ks_ahead_lacks, ks_ahead_protected, ks_signalled and ks_were_alive.

# These three run in the session's own shell.
ks_open_look() {
    ks_pipes=$(mktemp -d 2>/dev/null) || return 0
    # shellcheck disable=SC2094
    { mkfifo "$ks_pipes/8" && command exec 9<>"$ks_pipes/8" 8<"$ks_pipes/8" 9>&-; } 2>/dev/null
    rm -rf -- "$ks_pipes"
}

ks_take_look() {
    ks_ahead_of=
    { command eval "$(cat <&8)" && command exec 7<&8 8<&-; } 2>/dev/null || ks_ahead_of=
}

ks_second_pass() { [ ! -p "$ks_proc/self/fd/7" ] || echo >"$ks_proc/self/fd/7"; }

# ks_check_ahead INVENTORY says `stale` if a look would be of use.
ks_check_ahead() {
    if [ ! -r "$ks_proc/$$/task/$$/children" ]; then
        return
    elif [ "${ks_ahead_of-}" != "$1" ] || [ -n "$ks_ahead_lacks" ] || ! ks_is_all_unchanged; then
        ks_emit stale
    fi
    ks_report_cost
}

ks_is_all_unchanged() {
    for ks_word in $ks_ahead; do
        "ks_check_${ks_word#*:}" || return 1
    done
}

# The processor time of this job, in hundredths of a second.
ks_report_cost() {
    read -r ks_stored <"$ks_proc/self/stat"
    # shellcheck disable=SC2086
    set -- ${ks_stored##*) }
    ks_emit cost "$((${12} + ${13} + ${14} + ${15}))"
}

# ks_look_ahead INVENTORY LANE...
ks_look_ahead() {
    ks_ahead_of=$1 ks_looking=1 ks_functions='' ks_ahead='' ks_ahead_lacks='' ks_ahead_protected=''
    shift
    for ks_open; do ks_look_lane; done
    for ks_next in $ks_protected; do
        ks_load "$ks_next"
        [ -z "$pids" ] || ks_ahead_protected="$ks_ahead_protected $key:${pids%% *}"
    done
    for ks_field in ks_ahead ks_ahead_lacks ks_ahead_protected ks_ahead_of; do
        eval "ks_quote \"\$$ks_field\""
        ks_functions="$ks_functions$ks_field=$ks_value$ks_nl"
    done
    ks_report_cost
    # The pipe may take less than all of it, and is read only once this job has ended.
    [ -p "$ks_proc/self/fd/8" ] || return 0
    exec 9>"$ks_proc/self/fd/8" 8<&-
    printf %s "$ks_functions" >&9 2>/dev/null &
}

# The second scan shows that the fingerprints are of the processes that the first one judged.
ks_look_lane() {
    ks_observe
    ks_each ks_take_fingerprint
    ks_scan
    ks_now
    ks_admitted=
    ks_each ks_look_at
}

ks_take_fingerprint() {
    ks_put first_known "$known"
    # shellcheck disable=SC2086
    ks_fingerprint $pids && ks_put fingerprint "$ks_print"
}

# ks_fingerprint PID... sets ks_print, which changes if one of them ends, moves, runs another program, takes
# another title or user, or has other children. A new child would be lost with its parent.
ks_fingerprint() {
    ks_print=
    for ks_pid; do
        ks_folder=$ks_proc/$ks_pid
        read -r ks_stored <"$ks_folder/stat" || return 1
        # shellcheck disable=SC2086
        set -- ${ks_stored##*) }
        case $1 in [TtZX]) return 1 ;; esac
        # Its parent, its session, its start, and the address of its stack.
        ks_print="$ks_print $ks_pid $2 $4 ${20} ${26} "
        # shellcheck disable=SC3067
        [ -O "$ks_folder" ] || ks_print=$ks_print-
        while IFS= read -r ks_stored; do ks_print=$ks_print$ks_stored; done <"$ks_folder/cmdline"
        ks_print=$ks_print$ks_stored
        for ks_file in "$ks_folder/task"/*/children; do
            ks_stored=
            read -r ks_stored <"$ks_file"
            ks_print=$ks_print${ks_stored:+ $ks_stored}
        done
    done
} 2>/dev/null

ks_look_at() {
    [ -z "$m_set" ] || return 0
    ks_checks='' ks_deferred='' ks_storing='' ks_facts=''
    if ! ks_can_go_first; then
        ks_ahead_lacks=1
        return
    fi
    ks_weigh_restarters
    ks_keep_ahead known cgroup hint
    ks_plan_storing
    ks_get fingerprint && ks_quote "$ks_value"
    ks_functions="${ks_functions}ks_check_$key() { ks_pids='$pids' ks_asked_of='' ks_request=''
        ks_fingerprint $pids && [ \"\$ks_print\" = $ks_value ]$ks_checks; }
        ks_store_$key() { $ks_storing; }
        ks_replay_$key() { $ks_deferred:; }$ks_nl"
    ks_ahead="$ks_ahead ${m_parent:-$key}:$key"
    ks_emit ahead
}

# Completes ks_storing, whose commands need none of the job's data.
ks_plan_storing() {
    ks_environment=$ks_storing ks_storing=:
    if [ -n "$set_id" ]; then
        ks_new=$id ks_member=$member
        ks_load "$set_id"
        ks_plan_note ks_share_note ''
        ks_then ks_create_finding member "$ks_member"
        ks_load "$ks_new"
    fi
    ks_plan_note ks_store_note "$ks_facts"
    ks_storing=$ks_storing$ks_environment
    ks_boot
    ks_then ks_append "$ks_dir/undo/$key.procs" "$ks_boot $known ."
    ks_join_description && ks_then ks_replace "$ks_dir/history/$key.seen" "$ks_description"
    for ks_kind in parent restarter cron; do
        ks_findings "$ks_kind"
        for ks_word in $ks_value; do ks_then ks_create_finding "$ks_kind" "$ks_word"; done
    done
    ks_then ks_create_up
}

ks_then() { ks_quote_all "$@" && ks_storing="$ks_storing &&$ks_quoted"; }

# ks_plan_note FUNCTION FACTS. Only the halt knows the level that goes into the note's first line.
ks_plan_note() { ks_then "$1" "$key" "${spec%%\"level\":*}" "${spec#*\"level\":?}$2"; }

# ks_store_note KEY BEFORE-THE-LEVEL AFTER-IT. Adding to a note that this halt has already is left to the scan.
ks_store_note() {
    key=$1
    ks_note_path
    [ ! -s "$ks_note" ] && ks_append "$ks_note" "$2\"level\":$ks_level$3"
}

# The first of a set's members writes the set's.
ks_share_note() { ks_store_note "$@" || { ks_is_ours "$ks_note" && [ -s "$ks_note" ]; }; }

ks_can_go_first() {
    ks_get first_known && [ -n "$known" ] && [ "$known" = "$ks_value" ] || return 1
    ks_get fingerprint && [ -n "$ks_value" ] && ! ks_uses_containers || return 1
    # A member of a single unit is one only while that unit says so.
    [ -z "$set_id" ] || (ks_load "$set_id" && [ -n "$m_set" ]) || return 1
    ks_admit
    # That its work is out of sight shows only while it runs, and the first pass does not store that.
    ks_findings hidden
    ks_in "$id" "$ks_admitted" && [ -z "$hurried$fault$ks_value" ] && ks_verb ahead
}

ks_quote_all() {
    ks_quoted=
    for ks_argument; do ks_quote "$ks_argument" && ks_quoted="$ks_quoted $ks_value"; done
}

# ks_require COMMAND... has to succeed now, and again before the first pass signals the current daemon.
ks_require() {
    ks_quote_all "$@"
    ks_checks="$ks_checks &&$ks_quoted"
    "$@"
}

# ks_stop_through WORD has the first pass send no signal, but call the manager's `first` with all such words.
ks_stop_through() {
    ks_quote "$1"
    ks_checks="$ks_checks && ks_asked_of=$manager ks_request=$ks_value"
}

# ks_defer COMMAND... runs it in the halt, once the first pass has signalled the current daemon.
ks_defer() {
    ks_quote_all "$@"
    ks_deferred=$ks_deferred$ks_quoted$ks_nl
}

# ks_store_environment TEXT-FOR-PRINTF
ks_store_environment() {
    ks_is_first_to_save || return 0
    ks_write_environment printf %b "$1" && ks_append "$ks_note" "environment$ks_tab$ks_halt$ks_tab." || return 1
    ks_environments="$ks_environments $key"
}

ks_replay_environment() { ! ks_in "$key" "$ks_environments" || ks_put unchecked "$ks_dir/saved/$key.$ks_halt.env"; }

# ks_keep_ahead FIELD... gives the halt these fields of the current daemon.
ks_keep_ahead() {
    for ks_field; do
        ks_get "$ks_field"
        [ -z "$ks_value" ] || ks_defer ks_put "$ks_field" "$ks_value"
    done
}

# ks_first_pass KEYS signals what it may of these entries of the inventory. The record comes before it.
ks_first_pass() {
    ks_terming='' ks_requests='' ks_managers='' ks_were_alive='' ks_environments=''
    for ks_word in $ks_ahead_protected; do [ ! -e "$ks_proc/${ks_word#*:}" ] || ks_were_alive="$ks_were_alive ${ks_word%:*}"; done
    for ks_word in $ks_ahead; do
        ks_key=${ks_word#*:}
        ks_in "${ks_word%%:*}" "$1" || continue
        ! ks_is_left_out "${ks_word%%:*}" || continue
        { "ks_check_$ks_key" && "ks_store_$ks_key"; } || continue
        ks_signalled="$ks_signalled $ks_key"
        if [ -n "$ks_hurry" ] || [ -z "$ks_request" ]; then
            ks_terming="$ks_terming $ks_pids"
        else
            ks_requests="$ks_requests $ks_asked_of:$ks_request"
            ks_in "$ks_asked_of" "$ks_managers" || ks_managers="$ks_managers $ks_asked_of"
        fi
    done
    # shellcheck disable=SC2086
    case ${ks_terming:+some}:$ks_hurry in
        some:) kill -TERM $ks_terming ;;
        some:*) kill -STOP $ks_terming ;;
    esac 2>/dev/null
    for ks_kind in $ks_managers; do
        set --
        for ks_word in $ks_requests; do [ "${ks_word%%:*}" != "$ks_kind" ] || set -- "$@" "${ks_word#*:}"; done
        "${ks_kind}_first" "$@"
    done
}

# A set's members are replayed once its probe has made daemons of them.
ks_replay() {
    ks_in "$key" "$ks_signalled" || return 0
    ks_claim_member
    "ks_replay_$key"
    ks_mark_running
    [ -z "$ks_hurry" ] && ! ks_can first || return 0
    # A second TERM makes many a daemon give up its clean exit.
    ks_termed=-
    for ks_word in $known; do case $ks_word in *:*) ks_termed="$ks_termed ${ks_word%:*}" ;; esac done
    ks_put termed "$ks_termed"
    ks_put swept 1
}

# Servers may share processors, and one's scan must not delay another's signal. So the job waits for the
# controller's word that the others have signalled too. If that word is lost, the sleep's end does as well.
ks_await_second_pass() {
    [ -p "$ks_proc/self/fd/7" ] || return 0
    ks_emit signalled
    exec 9>"$ks_proc/self/fd/7"
    sleep 1 >&9 2>&- 3>&- 5>&- &
    exec 9>&-
    read -r _ <&7 || :
}

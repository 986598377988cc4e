# shellcheck shell=sh disable=SC2034,SC2154
# The sequence of a halt: record, note, signal, hold, wait, kill, read back.
# Managers supply the acts; only this file gives a verdict.
#
# Reads: the halt (ks_halt, ks_level, ks_record, ks_hurry), the times (ks_settle, ks_patience) and each daemon's state.
# Sets: each daemon's was, phase, due and hurried, and what it has been sent (asked, termed, killed).

# ks_begin INVENTORY KEYS writes the record, and signals those of these daemons that a look-ahead of this inventory
# has found (lib/ahead.sh). It fails only if this id was released here. The job's data comes after it.
ks_begin() {
    ks_new_folder=
    [ -d "$ks_dir" ] || ks_new_folder=1
    ks_make_folders
    ks_take_turn halting
    if ks_is_released "$ks_halt"; then
        ks_emit refused
        return 1
    fi
    ks_record_status='done'
    [ ! -s "$ks_dir/halts/$ks_level-$ks_halt.json" ] || ks_record_status=already
    ks_write_record
    ks_owes_record=1
    [ "${ks_ahead_of-}" != "$1" ] || ks_first_pass "$2"
    [ -z "$ks_signalled" ] || ks_await_second_pass
}

# ks_claim_all IDS writes the holds, and takes over what the first pass has signalled.
ks_claim_all() {
    ks_select "$*"
    ks_open=$ks_value ks_covered=$ks_value
    ks_each ks_claim
    [ -z "$ks_signalled" ] || ks_each ks_replay
}

# Reading the record back can wait until the first signals are out.
ks_report_record() {
    [ -n "${ks_owes_record-}" ] || return 0
    ks_owes_record=
    if ks_record_is_whole && [ -z "$ks_unsaved" ]; then
        ks_emit step record "$ks_record_status" 1 ''
    elif [ -e "$ks_record_file" ] && [ -w "$ks_dir/undo" ]; then
        ks_emit step record failed 0 "$ks_dir is full; free some space and halt again"
    else
        ks_emit step record failed 0 "cannot write $ks_dir, so gates do not see the halt; set sudo: true or a writable dir"
    fi
}

# ks_stage LANE... stops the daemons of these lanes, and returns when each has its verdict.
ks_stage() {
    ks_lanes ks_halt_lane "$@"
    ks_report_record
}

ks_finish() {
    ks_report_record
    ks_note_login "$ks_halt" halt
    # So that the halt outlives a power cut. Some systems sync every disk, so nothing waits for it.
    ({ sync "$ks_record_file" "$ks_dir/halts" "$ks_dir/undo"/*."$ks_halt".*; ks_trim_log; } >/dev/null 2>&1 &)
}

ks_halt_lane() {
    [ -n "$ks_open" ] || return 0
    ks_load "${ks_open%% *}"
    # Other managers start clients, which would keep a waiting scanner's input open.
    [ "$manager" = process ] || ks_dismiss
    if [ -n "$spare" ]; then
        ks_report_record
        ks_spare_gated && return
    fi
    [ "$manager" = process ] || ks_report_record
    ks_each ks_recall_earlier
    ks_observe
    [ -z "$ks_watching" ] || ks_each ks_close_unless_running
    ks_count_protected
    ks_now
    ks_admitted='' ks_freezing='' ks_holding=1
    ks_signal_first
    ks_each ks_remember
    ks_report_record
    # shellcheck disable=SC2086
    [ -z "$ks_open" ] || ks_verb hold $ks_open
    ks_pause=0
    ks_each ks_expect_delay
    while [ -n "$ks_open" ]; do
        ks_rest
        ks_observe
        ks_each ks_follow_containers
        ks_doomed=
        ks_each ks_advance
        [ -z "$ks_doomed" ] || ks_kill
        ks_signal
    done
    # shellcheck disable=SC2086
    [ -z "$ks_admitted" ] || ks_verb finish $ks_admitted
    ks_check_protected
}

# An engine can be slow to answer, so the daemons that have containers do not hold up the others.
ks_signal_first() {
    ks_slow=
    ks_each ks_admit_unless_slow
    ks_signal
    [ -n "$ks_slow" ] || return 0
    ks_quick=$ks_open ks_open=${ks_slow# }
    ks_each ks_follow_containers
    ks_now
    ks_each ks_admit
    ks_signal
    ks_open=$ks_quick${ks_quick:+${ks_open:+ }}$ks_open
}

ks_admit_unless_slow() {
    if ks_uses_containers; then ks_slow="$ks_slow $id" && ks_close; else ks_admit; fi
}

# Notes how to bring the current daemon back, before anything is done to it.
ks_admit() {
    ks_put unheard ''
    ks_claim_member
    # A member that is gone was a transient one.
    [ "$state:${set_id:+member}" != missing:member ] || ks_put state down
    if [ "$state" = missing ] && [ -z "$pids" ]; then
        ks_verdict failed "${why:-not found on this server}"
        return
    fi
    ks_describe
    ks_note_or_refuse
    if [ -n "$refused" ]; then
        ks_verdict failed "left running: $refused"
        return
    fi
    ks_verb isolate
    ks_find_hidden_work
    [ -n "$ks_looking" ] || ks_store_findings
    if ks_is_running; then ks_mark_running; elif [ "$state" = unknown ]; then ks_put unheard 1; fi
    ks_choose_pace
    ks_put due "$((ks_clock + grace))"
    ks_admitted="$ks_admitted $id"
}

# Whoever froze a daemon did not want it to act again, so it gets no grace either.
ks_choose_pace() {
    ks_get suspended && ks_text=$ks_value
    ks_get frozen
    [ -n "${ks_hurry-}$ks_text$ks_value" ] || return 0
    [ -n "${ks_hurry-}" ] || ks_remark_once 'it was frozen, so it was killed with no grace'
    ks_put hurried 1
    grace=0 ks_freezing="$ks_freezing $pids"
}

# Once it has ended, no other halt could learn these.
ks_store_findings() {
    ks_remember_processes
    ks_remember_description
    ks_weigh_cron
    ks_each_parent ks_keep_parent
}

ks_remember() {
    ks_remember_processes
    ks_remember_description
    ks_weigh_restarters
}

# Asks each manager once, and sends TERM to processes that no manager is going to stop.
ks_signal() {
    ks_asking='' ks_terming=''
    # shellcheck disable=SC2086
    case $ks_freezing in *[0-9]*) kill -STOP $ks_freezing 2>/dev/null ;; esac
    ks_freezing=
    ks_each ks_choose_signal
    # shellcheck disable=SC2086
    [ -z "$ks_terming" ] || kill -TERM $ks_terming 2>/dev/null
    # shellcheck disable=SC2086
    [ -z "$ks_asking" ] || ks_verb stop $ks_asking
}

ks_choose_signal() {
    ks_get unaware
    [ -n "$ks_value" ] || ks_stop_containers
    if [ "$state" != down ]; then
        ks_get asked
        [ -n "$ks_value" ] || { ks_put asked 1 && ks_asking="$ks_asking $id"; }
        # The manager will not signal what lies outside it, unless it has only the user's own commands.
        ks_get termed
        [ -z "$ks_value$hurried" ] && [ "$manager" != command ] || return 0
        ks_get outside
        ks_terming="$ks_terming${ks_value:+ }$ks_value"
        ks_put termed "- $ks_value"
        return
    fi
    [ -n "$pids" ] && [ "$phase" != killed ] && [ -z "$hurried" ] || return 0
    # Children made during the grace may be the daemon's own clean-up, so after the first
    # round only those whose parent has gone are signalled.
    ks_tops
    ks_get swept
    [ -n "$ks_value" ] || ks_tops=$pids
    ks_put swept 1
    ks_get termed
    ks_termed=-
    for ks_pid in $pids; do
        ks_in "$ks_pid" "$ks_value" || { ks_in "$ks_pid" "$ks_tops" && ks_terming="$ks_terming $ks_pid"; } || continue
        ks_termed="$ks_termed $ks_pid"
    done
    ks_put termed "$ks_termed"
}

# What has died at the signal can be read back at once.
ks_expect_delay() {
    [ -z "$hurried" ] || [ "$state" != down ] || return 0
    [ "$state" = down ] || ks_pause=1
    for ks_pid in $pids; do
        ! kill -0 "$ks_pid" || ks_pause=1
    done 2>/dev/null
}

# Sleeps until the next look: briefly while something is stopping, else until a settle ends.
ks_rest() {
    ks_now
    ks_wait=10000
    ks_each ks_shorten_wait
    [ "$ks_wait" -le 0 ] || ks_sleep "$ks_wait"
    [ "$ks_pause" -ge 8 ] || ks_pause=$((ks_pause ? ks_pause * 2 : 1))
    ks_now
    ks_report_progress
}

# The controller gives up on silence. On a starved server, the rounds before a verdict can outlast that.
ks_report_progress() {
    [ "$ks_clock" -ge "${ks_progress_due:=$((ks_clock + 100))}" ] || return 0
    ks_progress_due=$((ks_clock + 200))
    ks_emit working
}

ks_shorten_wait() {
    ks_need=$((due - ks_clock))
    if [ "$phase" = staying ]; then
        # One that exits and is restarted by its manager would look well at the end.
        [ "$ks_need" -le 50 ] || ks_need=50
    elif [ "$phase" = expecting ]; then
        ks_need=$((ks_pause * 3))
    elif [ "$phase" != settling ] && { [ "$ks_need" -gt "$ks_pause" ] || [ "$ks_need" -le 0 ]; }; then
        ks_need=$ks_pause
    fi
    [ "$ks_wait" -le "$ks_need" ] || ks_wait=$ks_need
}

# A member is new, or the manager's first answer has come late. So nothing is checked, noted or held yet.
ks_admit_late() {
    ks_get unheard
    case $ks_value:$state in :* | 1:unknown) return 1 ;; esac
    ks_put phase ''
    ks_admit
    ! ks_in "$id" "$ks_open" || ks_verb hold "$id"
    return 0
}

ks_advance() {
    ks_remember
    ! ks_admit_late || return 0
    # A transient unit or a container run with --rm vanishes once it has stopped.
    [ "$state" != missing ] || ks_put state down
    # The time to give up runs from the end of its clean-up.
    ks_get cleanup
    [ -z "$ks_value" ] || [ "$phase" != killed ] || ks_put due "$ks_clock"
    [ -n "$was" ] || ! ks_is_running || { ks_describe && ks_verb note; ks_mark_running; }
    if ks_is_gone; then
        ks_advance_gone
    elif ks_is_running && ks_came_back; then
        ks_stop_again
    elif [ "$ks_clock" -lt "$due" ] && ! ks_keeps_returning; then
        return
    elif ks_is_unaware; then
        # shellcheck disable=SC2086
        kill -STOP $pids 2>/dev/null
        ks_kill_containers
    elif [ "$phase" != killed ] || [ "$ks_clock" -lt "$((due + ks_patience))" ] || ks_has_unkilled; then
        ks_doomed="$ks_doomed $id"
    else
        ks_give_up
    fi
}

# A manager that has yet to hear the request would answer a kill with a new copy, so until then it is frozen.
ks_is_unaware() {
    ks_get unaware
    [ -n "$ks_value" ] && [ -n "$pids" ] && [ "$phase" != killed ] && [ "$ks_clock" -lt "$((due + ks_patience))" ] && ks_is_asking
}

ks_advance_gone() {
    # A loose hold would not refuse a start by someone else, so it does not spare the settle.
    ks_get loose
    if [ "$held:$ks_value" != 1: ] && [ "$phase" != settling ]; then
        ks_put phase settling
        ks_put due "$((ks_clock + ks_settle))"
    elif [ "$phase" = settling ] && [ "$ks_clock" -lt "$due" ]; then
        return
    elif ks_has_open_members || ks_catch_up; then
        ks_put due "$((ks_clock + 8))"
    elif ks_learn_orphans; then
        ks_put phase ''
        ks_put due "$((ks_clock + grace))"
    else
        ks_conclude
    fi
}

# Nothing of the daemon is left, and it has stayed so.
ks_conclude() {
    ks_watch
    ks_doubt
    ks_get doubted
    # What is only named gets a second look: it may be on its way out.
    if [ "${ks_doubt:+$ks_doubt_status}:$ks_value" = unknown: ]; then
        ks_put doubted 1
        ks_put phase settling
        ks_put due "$((ks_clock + ks_settle))"
        return
    fi
    ks_remark_left_out
    ks_report_parts failed already
    ks_get unheld_member && ks_text=$ks_value
    ks_get restarts
    [ -z "$ks_text$ks_value" ] || ks_put held 0
    if ks_worst_member failed unknown; then
        ks_verdict "$ks_worst" "$ks_value"
    elif [ -n "$ks_doubt" ]; then
        ks_verdict "$ks_doubt_status" "$ks_doubt"
    elif [ -n "$fault" ]; then
        ks_verdict failed "stopped, but $fault"
    elif [ -n "$was" ] || ks_worst_member 'done'; then
        ks_verdict 'done'
    elif [ "$manager" != process ] || ks_was_seen_running; then
        ks_verdict already
    elif ks_was_ever_seen; then
        ks_verdict already 'nothing matched; an earlier halt has seen it here' seen
    else
        ks_verdict already "nothing matched, and no halt has ever seen it here; check its \`match\`" never
    fi
}

ks_came_back() {
    [ "$phase" != settling ] || return 0
    [ "$phase" = killed ] && [ "$state" = down ] || return 1
    ks_get killed
    ks_tops
    for ks_pid in $ks_tops; do
        ks_in "$ks_pid" "$ks_value" || return 0
    done
    return 1
}

# A loop that restarts it at once is never seen empty. After three new starts, its grace is over.
ks_keeps_returning() {
    ks_get swept
    [ -n "$ks_value" ] && [ -n "$pids" ] || return 1
    ks_get termed
    for ks_pid in $pids; do
        ! ks_in "$ks_pid" "$ks_value" || return 1
    done
    ks_get returns
    ks_put returns "x$ks_value"
    [ "$returns" = xxx ]
}

# On a busy server, the manager may start it again before the request to stop arrives, and one round may
# use up all our patience. So a process that has had no KILL earns another round, three times at most.
ks_has_unkilled() {
    ks_get extra_rounds
    [ "$ks_value" != xxx ] && [ "$state" != unknown ] || return 1
    ks_put extra_rounds "x$ks_value"
    ks_get running_containers
    [ -z "$ks_value" ] || return 0
    ks_get killed
    for ks_pid in $pids; do
        ks_in "$ks_pid" "$ks_value" || return 0
    done
    [ "$state" = flux ]
}

# Its return may have shown which loop to pause, or be a rare one that the watcher can deal with. One that
# is back for the third time is running, whoever stops it.
ks_stop_again() {
    ks_get comebacks && ks_put comebacks "x$ks_value"
    ks_get paused_loop
    if [ "$comebacks" != xxx ] && { [ -n "$ks_value" ] || ks_will_watch; }; then
        for ks_field in phase asked killed; do ks_put "$ks_field" ''; done
        ks_put hurried 1
        ks_doomed="$ks_doomed $id"
        return
    fi
    # shellcheck disable=SC2086
    if [ "$state" = down ]; then kill -KILL $pids 2>/dev/null; else ks_verb stop "$id"; fi
    ks_stop_containers
    ks_watch
    ks_get parent
    ks_put held 0
    ks_verdict failed "came back after kill${ks_value:+ (parent: $ks_value)}"
}

# A process that forks faster than we scan would outrun KILL, so first STOP until no more appear.
ks_kill() {
    ks_frozen='' ks_rounds=0
    while ks_collect_doomed && [ -n "$ks_fresh" ] && [ "$ks_rounds" -lt 20 ]; do
        # shellcheck disable=SC2086
        kill -STOP $ks_fresh 2>/dev/null
        ks_frozen="$ks_frozen$ks_fresh" ks_rounds=$((ks_rounds + 1))
        [ "$ks_rounds" -lt 3 ] || ks_frozen="$ks_frozen$(ks_freeze_newest)"
        # Only the manager can tell a clean-up command that has just begun from the daemon.
        [ -z "$ks_cleans" ] || ks_probe
        ks_scan
    done
    # One that changed its pid before it could be noted stands still now.
    for ks_next in $ks_doomed; do
        ks_load "$ks_next"
        ks_get unnoted
        [ -z "$ks_value" ] || ks_verb note
    done
    # CONT frees any that turned out to be another daemon's, or a clean-up command.
    # shellcheck disable=SC2086
    [ -z "$ks_frozen" ] || { kill -KILL $ks_victims; kill -CONT $ks_frozen; } 2>/dev/null
    for ks_next in $ks_doomed; do
        ks_load "$ks_next"
        ks_put killed "$pids"
        ks_kill_containers
        [ "$phase" != killed ] || continue
        ks_put phase killed
        ks_put due "$ks_clock"
        [ "$state" = down ] || ks_verb kill
    done
    ks_pause=1
    [ "$ks_rounds" -gt 0 ] || ks_pause=8
}

# One that takes a new pid faster than the whole table is judged is caught among the newest pids. So
# short a scan can be wrong about an owner, so it only freezes, and a whole scan chooses what to kill.
ks_freeze_newest() {
    ks_standby='' ks_only_newest=1
    ks_scan && ks_collect_doomed
    # shellcheck disable=SC2086
    [ -z "$ks_fresh" ] || kill -STOP $ks_fresh 2>/dev/null
    printf %s "$ks_fresh"
}

ks_collect_doomed() {
    ks_victims='' ks_fresh='' ks_cleans=''
    for ks_next in $ks_doomed; do
        ks_load "$ks_next"
        ks_victims="$ks_victims $pids"
        ks_get cleans && ks_cleans=$ks_cleans$ks_value
        for ks_pid in $pids; do
            ks_in "$ks_pid" "$ks_frozen" || ks_fresh="$ks_fresh $ks_pid"
        done
    done
}

ks_give_up() {
    ks_watch
    ks_put held 0
    [ "$state" = unknown ] || ks_report_parts failed already
    if ! ks_is_running; then
        ks_explain_unknown
        ks_verdict unknown "${why:-its manager gave no answer}"
    elif [ -n "$pids" ] && ! kill -0 "${pids%% *}" 2>/dev/null && ! ks_is_root; then
        ks_verdict failed "still running: this login may not signal it; set sudo: true"
    else
        ks_verdict failed "still running${pids:+ (pid ${pids%% *})}${why:+: $why}${fault:+; $fault}"
    fi
}

ks_count_protected() {
    ks_alive=
    for ks_next in $ks_protected; do
        ks_load "$ks_next"
        [ -z "$pids" ] && ! ks_in "$key" "${ks_were_alive-}" || ks_alive="$ks_alive $id"
    done
}

# We never signal a protected daemon, but one that we stop can take it along.
ks_check_protected() {
    for ks_next in $ks_alive; do
        ks_load "$ks_next"
        [ -n "$pids$ks_blind" ] || ks_emit lost "$name"
    done
}

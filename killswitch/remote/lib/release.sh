# shellcheck shell=sh disable=SC2034,SC2154
# The sequence of a resume.
#
# Reads: ks_releasing, ks_release, the times (ks_start_limit, ks_stay_up, ks_loop_limit), and what the
# controller made of each target's notes: `wanted` (one saw it running), `forget` (--leave-down),
# `notes` (their file names) and ks_facts_N.
# Sets: each daemon's was, phase and due.

# ks_each_fact NAME FUNCTION calls it with the values of each such fact, oldest first.
ks_each_fact() {
    ks_fact_name=$1 ks_fact_function=$2
    "ks_facts_$id" ks_offer_fact
}

ks_skip_missed=

ks_offer_fact() {
    [ "$1" = "$ks_fact_name" ] || return 0
    shift
    "$ks_fact_function" "$@"
}

# The ids are released first: from then on no run of those halts can begin here.
ks_begin_release() {
    ks_login_umask=$(umask)
    ks_make_folders
    ks_await_resumes
    for ks_id in $ks_releasing; do
        ! ks_is_released "$ks_id" || continue
        ks_create "$ks_dir/released/$ks_id.json" "$ks_release$ks_nl"
        ks_note_login "$ks_id" resume "${ks_approvers-}"
    done
    ks_await_halts "$ks_start_limit" && return
    ks_emit busy
    return 1
}

# Opens the gates. While a record stands, no daemon is started.
ks_remove_records() {
    ks_record_status=already ks_standing=''
    for ks_id in $ks_releasing; do
        for ks_file in "$ks_dir/halts"/?-"$ks_id".json; do
            [ -e "$ks_file" ] || [ -L "$ks_file" ] || continue
            ks_record_status='done'
            { mv -f -- "$ks_file" "$ks_dir/history/" || rm -f -- "$ks_file"; } 2>/dev/null
            if [ -e "$ks_file" ] || [ -L "$ks_file" ]; then ks_standing=$ks_file; fi
        done
        [ -n "$ks_standing" ] || rm -f -- "$ks_dir/undo/record.$ks_id".* 2>/dev/null
    done
    ks_umask=$ks_login_umask
    umask "$ks_umask"
    if [ -z "$ks_standing" ]; then
        ks_emit step record "$ks_record_status" 0 ''
    else
        ks_emit step record failed 1 "cannot remove $ks_standing; set sudo: true or make it writable"
    fi
}

# ks_undone STATUS [DETAIL] [down] drops the current target's notes, now that its undo is verified.
ks_undone() {
    for ks_file in $notes; do
        rm -f -- "$ks_dir/undo/$ks_file" "$ks_dir/undo/$ks_file".* "$ks_dir/undo/$key.procs" "$ks_dir/undo/$key.starts" \
            "$ks_dir/saved/$key".* "$ks_dir/watch/$key".* 2>/dev/null
        [ -e "$ks_dir/undo/$ks_file" ] || continue
        ks_verdict failed "undone, but cannot remove its note from $ks_dir/undo; make that writable"
        return
    done
    ks_emit undone "$id"
    ks_verdict "$@"
}

# Its notes stay, so that whoever releases the last hold knows that it was running.
ks_skip_if_held() {
    ks_is_held || return 0
    ks_put held 1
    ks_verdict already 'another halt still holds it' down
}

ks_release_lane() {
    ks_each ks_skip_if_held
    [ -z "$ks_standing" ] || ks_each ks_fail_standing
    [ -n "$ks_open" ] || return 0
    ks_overtaken=
    # shellcheck disable=SC2086
    ks_verb release $ks_open
    ks_each ks_recall_findings
    ks_each ks_recall_description
    ks_observe_start
    ks_now
    ks_each ks_start
    ks_pause=1
    while [ -n "$ks_open" ]; do
        ks_rest
        ks_observe_start
        ks_each ks_await_start
    done
    ks_open=${ks_overtaken# }
    [ -z "$ks_open" ] || ks_stop_overtaken
}

ks_fail_standing() { ks_verdict failed 'not started, because the halt record still stands'; }

ks_observe_start() {
    ks_observe
    ks_each ks_follow_if_down
}

# A unit whose command is `docker start` ends at once, and only its container shows that it is up.
ks_follow_if_down() { [ "$state" != down ] || [ -z "$wanted" ] || ks_follow_containers; }

ks_is_up() {
    ks_get running_containers
    [ "$manager" != process ] || ks_value=$pids
    [ "$state" = up ] || { [ "$state" = down ] && [ -n "$ks_value" ]; }
}

ks_start() {
    ks_is_held || ks_each_parent ks_release_loop
    if ks_is_held; then
        ks_overtake
    elif [ -n "$forget" ] && [ -n "$fault" ] && ks_findings paused && [ -n "$ks_value" ]; then
        ks_verdict failed "$fault"
    elif [ -n "$forget" ] && { [ "$state" = missing ] || [ "$held" = 0 ]; }; then
        ks_undone 'done' 'left as it is' down
    elif [ "$state" = missing ] && [ -z "$wanted" ]; then
        ks_undone already '' down
    elif [ "$state" = missing ]; then
        ks_verdict failed "${why:-not found on this server}; if it is gone for good, use --leave-down"
    elif [ "$held" = 1 ] || [ -n "$fault" ]; then
        ks_verdict failed "${fault:-its hold is still in place}"
    elif [ -z "$wanted" ]; then
        ks_start_nothing
    elif [ "$state" = unknown ] || { [ -n "$ks_blind" ] && [ "$manager" = process ]; }; then
        ks_verdict unknown "not started, as it may be running: ${why:-$ks_blind}"
    else
        ks_start_wanted
    fi
}

ks_start_nothing() {
    if [ "$state" = unknown ] && ks_can hold; then
        ks_verdict unknown "cannot tell whether its hold is gone: $why"
    elif [ -n "$m_set" ]; then
        ks_undone already '' set
    elif ks_is_running; then
        ks_undone already
    else
        ks_undone already 'not started: the halt did not find it running' down
    fi
}

# One that is up already is watched too: it may be about to exit.
ks_start_wanted() {
    ks_put due "$((ks_clock + ks_start_limit))"
    if ks_is_up; then
        ks_put was up
        return
    fi
    ks_doubt=
    ks_doubt_hidden
    if [ -n "$ks_doubt" ]; then
        ks_verdict failed 'the halt never found what it runs, so this could start a second copy; start it by hand, then resume again'
        return
    fi
    ks_get parents
    case $manager:$ks_value in
        process:?* | command:?*) ks_put phase expecting && ks_put expected_since "$ks_clock" ;;
        *) ks_start_it ;;
    esac
}

ks_start_it() {
    ks_put phase ''
    ks_findings cron
    case $m_scheduled:$manager:$ks_value in
        1:*) ks_undone already 'left to its schedule' down && return ;;
        :process:?* | :command:?*) ks_undone already 'left to cron' down && return ;;
    esac
    ks_put launched 1
    # To cut a start short could leave half a daemon, so it has the whole deadline.
    ks_usual_limit=$ks_limit ks_limit=$((ks_limit * 3))
    ks_verb start
    ks_limit=$ks_usual_limit
    ks_emit working
    # Its time runs from its own start, however long those before it took.
    ks_now
    ks_put due "$((ks_clock + ks_start_limit))"
    ks_get unstarted
    if [ -n "$fault" ]; then
        ks_verdict failed "$fault"
    elif [ -n "$ks_value" ]; then
        ks_undone 'done' '' released
    fi
}

# A parent that is still there may start it, and a start of our own would then be a second copy. A loop at
# a prompt looks idle between two commands, so that takes more than one look.
ks_await_parent() {
    ks_expect_restart
    ks_get expected_since && ks_waited=$((ks_clock - ks_value))
    ks_get last_expected
    ks_put last_expected "$ks_expected"
    if [ "$ks_expected" = surely ]; then
        [ "$ks_waited" -lt "$ks_loop_limit" ] ||
            ks_verdict unknown "$ks_expected_from has yet to start it, and a start of ours could be a second copy; resume again once it runs"
    elif [ "$ks_expected:$ks_value" = no:no ] || { [ "$ks_waited" -ge "$ks_stay_up" ] && [ "${ks_value:-surely}" != surely ]; }; then
        ks_start_it
    fi
}

ks_await_start() {
    if ks_is_held && { ks_is_running || [ "$ks_clock" -ge "$due" ] || [ "$phase" = expecting ]; }; then
        ks_overtake
    elif ! ks_is_up; then
        if [ "$phase" = expecting ]; then
            ks_await_parent
        elif [ "$phase" = staying ]; then
            ks_verdict failed "started, then exited${why:+: $why}"
        elif [ "$ks_clock" -ge "$due" ]; then
            ks_verdict failed "did not start${why:+: $why}"
        fi
    elif ks_verb check; [ -n "$fault" ]; then
        ks_verdict failed "$fault"
    elif [ "$phase" != staying ]; then
        ks_emit working
        ks_put phase staying
        ks_put first_roots "$roots"
        ks_put due "$((ks_clock + ks_stay_up))"
    elif ks_was_restarted; then
        ks_verdict failed "started, then exited, and $manager has started it again; see its log, then resume again"
    elif [ "$ks_clock" -lt "$due" ]; then
        return
    elif ks_is_doubled; then
        ks_verdict failed "its parent has started it too, so two copies run; end the one that it did not start, then resume again"
    elif [ -n "$was" ]; then
        ks_undone already
    else
        ks_undone 'done'
    fi
}

# None is left of the processes that its manager named when it first was up.
ks_was_restarted() {
    ks_get first_roots
    [ -n "$ks_value" ] || { ks_put first_roots "$roots" && return 1; }
    [ -n "$roots" ] || return 1
    for ks_pid in $ks_value; do
        ! ks_in "$ks_pid" "$roots $pids" || return 1
    done
}

ks_is_doubled() {
    ks_get launched && ks_text=$ks_value
    ks_get again
    [ -n "$ks_text" ] && [ -n "$ks_value" ] && [ "$trees" != "${trees%% *}" ]
}

ks_overtake() {
    ks_overtaken="$ks_overtaken $id"
    ks_put phase ''
    ks_put fault ''
    ks_close
}

# A halt arrived while this resume was lifting holds, so put back what that halt wants.
ks_stop_overtaken() {
    ks_each ks_announce_overtaken
    ks_halt_lane
}

ks_announce_overtaken() { ks_emit overtaken "$id"; }

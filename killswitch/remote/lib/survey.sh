# shellcheck shell=sh disable=SC2034,SC2154
# Reports the state folder and the daemons as they are. It changes nothing.
#
# Reads: the state folder, and each daemon's state. Sets nothing that another file reads.

# ks_send_file EVENT PATH emits the name, then the lines. The controller checks both.
ks_send_file() {
    ks_event=$1 ks_path=$2
    set --
    if [ -f "$ks_path" ] && [ -r "$ks_path" ]; then
        while [ $# -lt 5000 ] && IFS= read -r ks_stored; do set -- "$@" "$ks_stored"; done <"$ks_path"
    fi
    ks_emit "$ks_event" "${ks_path##*/}" "$@"
}

# A folder that cannot be listed must not read as one with no halts.
ks_is_listable() {
    ks_path=$1
    while [ ! -e "$ks_path" ]; do
        case $ks_path in ?*/*) ks_path=${ks_path%/*} ;; *) return 0 ;; esac
    done
    [ ! -d "$ks_path" ] || { [ -x "$ks_path" ] && { [ "$ks_path" != "$1" ] || [ -r "$1" ]; }; }
}

# ks_survey_records [ID...] lists the records, the latest releases, and these ids if released.
ks_survey_records() {
    for ks_folder in halts released; do
        ks_is_listable "$ks_dir/$ks_folder" || ks_emit unreadable "$ks_dir/$ks_folder"
    done
    for ks_file in "$ks_dir/halts"/*.json; do
        [ -e "$ks_file" ] || [ -L "$ks_file" ] || continue
        # A node keeps the gates closed with this until it has heard of the active halts.
        [ "${ks_file##*/}" != 4-.waiting.json ] || continue
        ks_send_file record "$ks_file"
        ks_id=${ks_file##*/?-}
        set -- "$@" "${ks_id%.json}"
    done
    for ks_file in "$ks_dir/halts"/*.stop; do
        [ ! -e "$ks_file" ] || ks_send_file agents "$ks_file"
    done
    for ks_file in "$ks_dir/undo"/record.*; do
        [ ! -e "$ks_file" ] || ks_emit note "${ks_file##*/}"
    done
    for ks_id; do
        ! ks_is_released "$ks_id" || ks_emit released "$ks_id"
    done
    set -- "$ks_dir/released"/*.json
    [ $# -le 50 ] || shift $(($# - 50))
    for ks_file; do
        shift
        [ ! -e "$ks_file" ] || set -- "$@" "${ks_file##*/}"
    done
    # As one event, since each costs a packet, and every job of every server ends with these.
    [ $# = 0 ] || ks_emit released "$@"
}

# The time since the boot, which records are stamped with, and the time of day, which timers go by.
ks_survey_clock() {
    ks_boot
    ks_now
    ks_emit clock "$ks_boot" "$ks_clock" "$(date +%s)"
}

ks_survey_notes() {
    ks_is_listable "$ks_dir/undo" || ks_emit unreadable "$ks_dir/undo"
    for ks_file in "$ks_dir/undo"/*.*.*; do
        [ -e "$ks_file" ] || continue
        # What another user wrote could make root start anything.
        if ks_is_ours "$ks_file"; then ks_send_file note "$ks_file"; else ks_emit foreign "${ks_file##*/}"; fi
        ks_id=${ks_file##*/} && ks_id=${ks_id#*.} && ks_id=${ks_id%%.*}
        ! ks_is_released "$ks_id" || ks_emit released "$ks_id"
    done
}

ks_survey_approvals() {
    for ks_file in "$ks_dir/approvals"/*; do
        [ ! -e "$ks_file" ] || ks_send_file approval "$ks_file"
    done
}

ks_survey_lane() {
    ks_open_members
    ks_each ks_recall_earlier
    ks_observe
    ks_each ks_catch_up
    ks_each ks_follow_containers
    ks_each ks_report_state
}

# For serve, which asks each second. A watched daemon needs no look, and a held one no scan.
ks_enforce_lane() {
    ks_each ks_close_if_watched
    [ -n "$ks_open" ] || return 0
    ks_probe
    ks_unheld=
    ks_each ks_count_unheld
    if [ -n "$ks_unheld" ]; then ks_survey_lane; else ks_each ks_report_held; fi
}

ks_close_if_watched() {
    ks_is_watched || return 0
    ks_read_starts
    ks_emit watched "$id" "$ks_value"
    ks_close
}

ks_count_unheld() {
    ks_get loose
    [ "$state:$ks_value$m_match" = down: ] && [ "$held$m_set" != 0 ] || ks_unheld=1
}

ks_report_held() { [ -n "$set_id" ] || ks_emit state "$id" stopped "$held" 0 ''; }

ks_report_state() {
    ks_gate=0 ks_doubt=''
    ks_is_watched
    ! ks_is_held || ks_weigh_restarters
    if ks_is_running; then
        ks_seen=running
        if [ -n "$spare" ] && ks_gate_reads_here; then ks_gate=1; fi
    elif ks_is_gone; then
        ks_find_hidden_work
        ks_doubt
        ks_seen=${ks_doubt:+unknown} why=${ks_doubt:-$why}
        : "${ks_seen:=stopped}"
    else
        ks_seen=unknown
        ks_explain_unknown
        [ "$state:${set_id:+member}" != missing:member ] || ks_seen=stopped why=''
    fi
    if [ -n "$set_id" ]; then
        [ "$ks_seen:$ks_gate" = running:1 ] || [ "$ks_seen" = stopped ] || eval "ungated_member_$set_id=1"
        ks_report_member "$ks_seen" "$why"
        return
    fi
    [ "$state" = unknown ] || ks_report_parts running stopped
    ks_add_up_members
    ks_read_starts && ks_starts=$ks_value
    ks_get watched
    ks_emit state "$id" "$ks_seen" "$held" "$ks_gate" "$why" "$pids" "$ks_value" "$ks_starts"
}

ks_add_up_members() {
    ks_get unheld_member
    [ -z "$ks_value" ] || held=0
    ks_worst_member running unknown || return 0
    [ "$ks_seen" = running ] || why=$ks_value ks_seen=$ks_worst
    [ -z "$spare" ] || [ -n "$pids" ] || ks_gate=1
    ks_get ungated_member
    [ -z "$ks_value" ] || ks_gate=0
}

# ks_survey_history [ID]
ks_survey_history() {
    ks_is_listable "$ks_dir/history" || ks_emit unreadable "$ks_dir/history"
    for ks_file in "$ks_dir/halts"/*"$1".json "$ks_dir/history"/*"$1".json; do
        [ ! -e "$ks_file" ] || ks_send_file record "$ks_file"
    done
    for ks_file in "$ks_dir/released"/*"$1".json; do
        [ ! -e "$ks_file" ] || ks_send_file release "$ks_file"
    done
    for ks_file in "$ks_dir/history"/*"$1".log; do
        [ ! -e "$ks_file" ] || ks_send_file log "$ks_file"
    done
    for ks_file in "$ks_dir/history"/*"$1".logins; do
        [ ! -e "$ks_file" ] || ks_send_file logins "$ks_file"
    done
}

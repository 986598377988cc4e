# shellcheck shell=sh disable=SC2034,SC2154
# A drill: finds out whether a halt would work here. It writes no file and signals no process.
#
# After a daemon's probe and note, its manager's optional `rehearse` verb says what else stands
# in the way, with ks_flaw (a halt would fail) and ks_caution. Each takes "cause; remedy".
#
# Reads: each daemon's state, and the state folder's permissions. Sets: ks_obstacle.

ks_flaw() { ks_emit flaw "${set_id:-$id}" "${set_id:+$member: }$1"; }

ks_caution() { ks_emit caution "${set_id:-$id}" "${set_id:+$member: }$1"; }

# ks_find_obstacle PATH [USER] sets ks_obstacle to why no file can be made under PATH, or to nothing.
ks_find_obstacle() {
    ks_nearest=$1 ks_obstacle=''
    while [ ! -e "$ks_nearest" ] && [ ! -L "$ks_nearest" ] && [ "$ks_nearest" != / ]; do
        case $ks_nearest in ?*/*) ks_nearest=${ks_nearest%/*} ;; *) ks_nearest=/ ;; esac
    done
    # shellcheck disable=SC2016
    if [ ! -d "$ks_nearest" ]; then
        ks_obstacle="$ks_nearest is not a folder; move it away"
    elif ks_is_read_only "$ks_nearest"; then
        ks_obstacle="$ks_nearest is on a read-only file system; remount it"
    elif ! ks_as "${2-}" sh -c '[ -w "$1" ] && [ -x "$1" ]' sh "$ks_nearest" 2>/dev/null; then
        ks_obstacle="${2:-this login} may not write in $ks_nearest; set sudo: true, or make it writable"
    elif ks_is_full "$ks_nearest"; then
        ks_obstacle="the disk of $ks_nearest is full; free some space"
    fi
}

# busybox's test says that root may write anywhere, so the mount table is asked.
ks_is_read_only() {
    ks_place=$(cd -P -- "$1" 2>/dev/null && pwd) || return 1
    KS_PLACE=$ks_place/ awk '
        { point = $2 == "/" ? "/" : $2 "/"; gsub(/\\040/, " ", point) }
        index(ENVIRON["KS_PLACE"], point) == 1 && length(point) >= longest { longest = length(point); flags = $4 }
        END { exit flags !~ /^ro(,|$)/ }
    ' "$ks_proc/mounts" 2>/dev/null
}

# Out of blocks or of inodes. A file system that has no limit gives a size of 0.
ks_is_full() {
    { ks_as '' df -Pk -- "$1" && ks_as '' df -Pi -- "$1"; } 2>/dev/null |
        awk '$2 > 0 && $4 == "0" { full = 1 } END { exit !full }'
}

ks_rehearse_folder() {
    id=folder set_id=''
    ks_is_root
    ks_emit login "$(id -un 2>/dev/null || echo "uid $ks_uid")"
    for ks_folder in halts undo released history; do
        ks_find_obstacle "$ks_dir/$ks_folder"
        [ -z "$ks_obstacle" ] || { ks_flaw "cannot record a halt: $ks_obstacle" && break; }
    done
    ks_check_open_to_all "$ks_dir/halts" 005
    ks_check_open_to_all "$ks_dir" 001
    ks_emit checked folder
}

ks_check_open_to_all() {
    [ -d "$1" ] && [ -n "$(find "$1/." -prune ! -perm "-$2" 2>/dev/null)" ] || return 0
    ks_caution "other users' gates cannot read $1, and take that for a full stop; chmod 755 it"
}

ks_rehearse_lane() {
    ks_open_members
    ks_each ks_recall_earlier
    ks_observe
    # The second scan looks for what a halt would doubt once the daemon is gone.
    ks_each ks_describe
    ks_thorough=1
    ks_scan
    ks_each ks_follow_containers
    ks_each ks_rehearse_daemon
}

ks_rehearse_daemon() {
    ks_list_matches
    if ks_rehearse_presence && ! ks_in "$id" "$ks_protected"; then
        ks_rehearse_company
        ks_rehearse_signals
        ks_rehearse_hold
        ks_verb rehearse
        [ -z "$spare" ] || ks_rehearse_gate
    fi
    ks_seen=stopped
    ! ks_is_running || ks_seen=running
    [ -z "$set_id" ] || { ks_report_member "$ks_seen" '' && return; }
    ! ks_worst_member running || ks_seen=running
    ks_report_parts running stopped
    ks_remark_left_out
    ks_emit checked "$id" "$ks_seen" "$remark"
}

# The top process of each tree: its pid, its user, the tree's members and its command line.
ks_list_matches() {
    [ -n "$m_match" ] || return 0
    for ks_tree in $trees; do
        ks_pid=${ks_tree%%/*}
        if [ "$ks_table" = proc ]; then
            ks_who=$(awk '/^Uid:/ { print $2 }' "$ks_proc/$ks_pid/status")
        else
            ks_who=$(ps -o uid= -p "$ks_pid" | tr -d ' ')
        fi 2>/dev/null
        ks_command_of "$ks_pid" && ks_command=$(printf '%.2000s' "$ks_value")
        [ -z "$ks_who" ] || ! ks_account "$ks_who" || ks_who=${ks_login:-$ks_who}
        ks_emit match "$id" "$ks_pid" "$ks_who" "${ks_tree#*/}" "$ks_command"
    done
}

# Fails unless the current daemon is on this server, and can be seen.
ks_rehearse_presence() {
    ks_in "$id" "$ks_protected" || ks_find_hidden_work
    ks_doubt
    ks_get engine_trouble
    if [ -n "$ks_blind$ks_value" ]; then
        ks_flaw "${ks_blind:-$ks_value}"
    elif [ "$state:${set_id:+member}" = missing:member ]; then
        return 1
    elif [ "$state" = missing ]; then
        ks_flaw "${why:-not found on this server}; correct its name or its servers"
    elif [ "$state" = unknown ]; then
        ks_flaw "cannot read its state: ${why:-its manager gave no answer}; make that work for this login"
    elif [ -n "$ks_doubt" ]; then
        ks_flaw "$ks_doubt"
    elif [ -z "$pids" ] && ks_is_held && ks_was_seen_running; then
        ks_remark 'a halt holds it'
        return 0
    elif [ -z "$pids" ] && [ -n "$m_scheduled" ]; then
        ks_remark 'it is between two runs'
        return 0
    elif [ -z "$pids" ] && [ -n "$m_match" ] && { [ "$manager" = process ] || [ "$state" = up ]; }; then
        ks_flaw "its pattern matches no process${m_user:+ of $m_user}; start it, correct \`match\`, or set \`scheduled: true\`"
    else
        ! ks_in "$id" "$ks_protected" || ks_rehearse_protection
        return 0
    fi
    return 1
}

ks_rehearse_protection() {
    if ! ks_is_running && ! ks_worst_member running; then
        ks_caution 'it is protected, but not running; start it'
    elif [ -z "$pids" ] && [ -z "$m_set" ] && ks_has_patterns; then
        ks_caution 'none of its processes is known, so a pattern could reach those that run here; protect them with a match'
    fi
}

ks_has_patterns() {
    ks_current=$id ks_patterns=''
    for ks_other in $ks_daemons; do
        ks_load "$ks_other"
        ks_in "$id" "$ks_protected" || ks_patterns=$ks_patterns$m_match
    done
    ks_load "$ks_current"
    [ -n "$ks_patterns" ]
}

ks_rehearse_company() {
    ks_note_or_refuse
    [ -z "$refused" ] || ks_flaw "a halt would leave it running: $refused"
    ks_get guarded
    if [ -n "$ks_value" ]; then
        ks_name_of "${ks_value#*/}"
        ks_caution "its pattern also matches protected $ks_value, which is spared; narrow it"
    fi
    for ks_guard in $ks_protected; do
        ks_name_of "$ks_guard" && ks_guard_name=$ks_value
        ! ks_descends "$id" "$ks_guard" ||
            ks_caution "it is a child of protected $ks_guard_name, which may restart it; make that ask the gate"
        ! ks_descends "$ks_guard" "$id" ||
            ks_caution "protected $ks_guard_name is its child, and may end with it; start that apart"
    done
}

# ks_descends ID ID: whether a process of the first daemon has its parent in the second.
ks_descends() {
    eval "set -- \"\${trees_$1-}\" \"\${pids_$2-}\""
    [ -n "$2" ] || return 1
    for ks_tree in $1; do
        ks_parent_of "${ks_tree%%/*}"
        [ -z "$ks_value" ] || ! ks_in "$ks_value" "$2" || return 0
    done
    return 1
}

# Signal 0 only asks. It also fails for a process that has ended since the scan.
ks_rehearse_signals() {
    ! ks_is_root || return 0
    for ks_pid in $pids; do
        ! kill -0 "$ks_pid" 2>/dev/null || continue
        [ -d "$ks_proc/$ks_pid" ] || ps -p "$ks_pid" >/dev/null 2>&1 || continue
        if [ "$manager" = process ]; then
            ks_flaw "this login may not signal pid $ks_pid; set sudo: true"
        else
            ks_caution "this login may not kill pid $ks_pid, should its manager leave it; set sudo: true"
        fi
        return
    done
}

# Says what would start it again, and what a halt would do about that.
ks_rehearse_hold() {
    [ -z "$set_id" ] || return 0
    ks_weigh_restarters
    ks_remedy='run it under systemd, or start it through killswitch-gate' ks_pausable=''
    ks_each_parent ks_rehearse_parent
    if [ -n "$ks_pausable" ]; then
        ks_remark "a halt pauses its restart loop, $ks_pausable"
    elif { ks_can hold && ks_put held 1; ks_name_restarter; }; then
        case $ks_restarter in cron | 'its schedule') ks_remedy="give it a user of its own, and declare that under \`account\`" ;; esac
        if [ -n "$trigger" ]; then
            ks_caution "can restart: $ks_restarter starts it, so a halt can only watch it; $ks_remedy"
        else
            ks_flaw "$ks_restarter would start it again, and nothing would hold or watch it; turn \`watch\` on, or $ks_remedy"
        fi
    elif ! ks_can hold; then
        ks_caution "can restart: nothing holds it down${trigger:+, so a halt can only watch it}; $ks_remedy"
    fi
}

ks_rehearse_parent() {
    if ! ks_is_restarter; then
        [ "$ks_parent_kind" != prompt ] || ks_remark_once "it runs in an interactive shell, pid $ks_parent_pid, where a loop could not be held"
    elif [ "$ks_parent_kind" = shell ]; then
        ks_pausable="pid $ks_parent_pid ($ks_parent_name)"
    else
        ks_remedy='give it a restart loop of its own, in a script'
    fi
}

ks_rehearse_gate() {
    ks_get members
    [ -n "$pids" ] || [ -z "$ks_value" ] || return 0
    if [ -z "$pids" ]; then
        ks_caution 'no process of it is here to show that its gate works; drill again while it runs'
    elif ks_gate_reads_here; then
        ks_remark "its gate reads $ks_dir"
    elif [ ! -d "$ks_dir" ]; then
        ks_flaw "it is gated, but there is no $ks_dir for its gate to read; create that, with mode 755"
    else
        ks_flaw "no evidence that its gate reads $ks_dir; call check_trading(asset) with that KILLSWITCH_DIR, or drop \`gated\`"
    fi
}

ks_rehearse_lock() {
    ks_load "$1"
    ks_each_match ks_rehearse_file
    [ -n "$ks_matched$fault" ] || ks_trouble 'matches no file on this server; check the path'
    [ -z "$fault" ] || ks_flaw "$fault"
    ks_emit checked "$id" '' "$remark"
}

ks_rehearse_file() {
    ks_emit file "$id" "$1"
    if ks_resolve "$1" && ks_is_placeholder "$ks_real"; then
        ks_remark "$1 is locked now"
        return
    fi
    ks_approach "$1" || { fault="$fault; correct the path" && return; }
    [ "$ks_links" = 1 ] || ks_caution "$1 has other hard links, which would stay readable; remove them"
    # shellcheck disable=SC3067
    if ks_is_read_only . || [ ! -w . ] || { ks_is_root && [ ! -w "./$ks_base" ]; } ||
        { ! ks_is_root && [ -k . ] && [ ! -O . ] && [ ! -O "./$ks_base" ]; }; then
        ks_trouble "cannot move $1 away; set sudo: true, or make it and its folder writable"
    elif grep -Fq " $ks_real " "$ks_proc/mounts" 2>/dev/null; then
        ks_trouble "cannot move $1 away: it is a mount point; list the file that is mounted there"
    fi
}

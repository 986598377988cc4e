# shellcheck shell=sh disable=SC2034,SC2154
# The state folder. A full disk still takes empty files, so names carry the meaning:
#
#   halts/LEVEL-ID.json        the record that gates read
#   undo/record.ID.OWNER       whose inventory that record is, and how the controller's own steps ended
#   undo/record.*.fact.began*  when the record arrived, by a clock that nobody can set
#   undo/KEY.ID.OWNER          a hold on the target KEY, and how to undo it
#   undo/KEY.ID.OWNER.up       the halt found it running
#   undo/KEY.ID.OWNER.fact.*   a line that the note had no room for, or a finding
#   undo/KEY.procs             its processes, so that a later run knows the orphans
#   undo/KEY.starts            how many new starts of it the watcher has stopped
#   saved/KEY.*                what must never reach the controller: an environment, a crontab
#   watch/                     who watches what (lib/watcher.sh)
#   undo/halting-*, resuming-* who is at work (lib/turns.sh)
#   released/ID.json           this id is never applied again
#   history/                   released records, ID.log with what happened, ID.logins, and KEY.seen (lib/signs.sh)
#   approvals/, audit/         what controllers leave for each other (lib/completion.sh)
#
# Reads: ks_dir, ks_halt and ks_owner, and the current target's key and spec.
# Sets: ks_unsaved, and the target's unsaved, was and known.
#
# `: >file` would exit the shell when it fails, so every write redirects printf.

ks_unsaved=

ks_is_ours() {
    # shellcheck disable=SC3067
    [ -O "$1" ] && [ ! -L "$1" ]
}

# ks_create PATH TEXT never follows a link or replaces a file.
ks_create() {
    set -C
    { printf '%s' "$2" >"$1"; } 2>/dev/null
    ks_status=$?
    set +C
    return "$ks_status"
}

# ks_append PATH LINE, to a file that only we can read.
ks_append() {
    if [ -e "$1" ] || [ -L "$1" ]; then
        ks_is_ours "$1" && { printf '%s\n' "$2" >>"$1"; } 2>/dev/null
        return
    fi
    umask 077
    ks_create "$1" "$2$ks_nl"
    umask "${ks_umask:-022}"
    return "$ks_status"
}

# ks_replace PATH TEXT, in a file that only we can read.
ks_replace() {
    if ks_is_ours "$1"; then { printf '%s\n' "${2%"$ks_nl"}" >"$1"; } 2>/dev/null; else ks_append "$1" "${2%"$ks_nl"}"; fi
}

# ks_add_line PATH LINE. A halt may be applied again for days, so no line is stored twice.
ks_add_line() {
    if ks_is_ours "$1"; then
        while IFS= read -r ks_stored; do [ "$ks_stored" != "$2" ] || return 0; done <"$1"
    fi
    ks_append "$1" "$2"
}

ks_make_folders() {
    umask 022
    set -- "$ks_dir/halts" "$ks_dir/undo" "$ks_dir/released" "$ks_dir/history" "$ks_dir/saved" "$ks_dir/watch"
    [ -d "$1" ] && [ -d "$2" ] && [ -d "$3" ] && [ -d "$4" ] && [ -d "$5" ] && [ -d "$6" ] && return
    mkdir -p -- "$@" 2>/dev/null
}

ks_is_released() { [ -e "$ks_dir/released/$1.json" ]; }

ks_write_record() {
    ks_record_file=$ks_dir/halts/$ks_level-$ks_halt.json
    ks_create "$ks_dir/undo/record.$ks_halt.$ks_owner" ''
    [ ! -s "$ks_record_file" ] || return 0
    [ -e "$ks_record_file" ] || ks_stamp_record
    # A gate takes a half-written record for a halt of every asset, so an asset halt is moved into
    # place. So is a retry over the empty record that a full disk left.
    if [ "$ks_level" = 1 ] || [ -e "$ks_record_file" ]; then
        ks_draft=$ks_dir/history/.$ks_nonce
        ks_create "$ks_draft" "$ks_record$ks_nl" && mv -f -- "$ks_draft" "$ks_record_file" 2>/dev/null && return
        rm -f -- "$ks_draft" 2>/dev/null
    fi
    ks_create "$ks_record_file" "$ks_record$ks_nl"
}

ks_stamp_record() {
    ks_boot
    ks_now
    ks_create "$ks_dir/undo/record.$ks_halt.$ks_owner.fact.began$ks_tab$ks_boot$ks_tab$ks_clock$ks_tab." ''
}

ks_record_is_whole() {
    { IFS= read -r ks_stored <"$ks_record_file"; } 2>/dev/null || return 1
    # Two runs of one halt, by serve and by the command, may differ in their start time.
    case $ks_stored in *"\"$ks_halt\""*\}) return 0 ;; esac
    return 1
}

ks_note_path() { ks_note=$ks_dir/undo/$key.$ks_halt.$ks_owner; }

# Holds the current target. This comes before its probe, so a resume under way sees it.
ks_claim() {
    ks_note_path
    ks_is_ours "$ks_note" && [ -s "$ks_note" ] && return
    ks_append "$ks_note" "$spec" || { ks_unsaved=1 && ks_put unsaved 1 && ks_emit unsaved "$id"; }
}

# What a note will not take goes to the controller, and for other controllers into a file's name.
ks_keep() {
    ks_get unsaved
    ks_encode "$@"
    [ -z "$ks_value" ] && ks_add_line "$ks_note" "$ks_line." && return
    while case $ks_line in */*) ;; *) false ;; esac do
        ks_line=${ks_line%%/*}%2F${ks_line#*/}
    done
    ks_create "$ks_note.fact.$ks_line." ''
    ks_put unsaved 1
    ks_emit unsaved "$id" "$@"
}

# ks_fact NAME VALUE... notes something that undoing the current target will need.
ks_fact() {
    [ -z "$ks_looking" ] || { ks_encode "$@" && ks_facts=$ks_facts$ks_nl$ks_line.; }
    [ -n "${ks_halt-}" ] || return 0
    ks_note_path
    ks_keep "$@"
}

# ks_keep_finding KIND WORD remembers what a later halt or survey could no longer find out. It is an empty
# file, so a full disk takes it, and it goes with the note.
ks_keep_finding() {
    ks_get "found_$1"
    ! ks_in "$2" "$ks_value" || return 0
    ks_put "found_$1" "$ks_value $2"
    if [ -n "${ks_halt-}" ]; then
        ks_note_path
    elif [ -n "${ks_releasing-}" ]; then
        ks_note=$ks_dir/undo/${notes%% *}
    else
        return 0
    fi
    ks_create_finding "$@"
}

ks_create_finding() {
    set -- "$ks_note.fact.$1$ks_tab$2$ks_tab."
    ks_create "$1" '' || ks_is_ours "$1"
}

# ks_findings KIND sets ks_value to the current target's.
ks_findings() { ks_get "found_$1"; }

# What earlier halts have left about the current daemon.
ks_recall_earlier() {
    ks_recall_findings
    ks_recall_description
    ks_recall_processes
}

# Another halt may have stopped the daemon since we first looked. It stores what it finds before it signals.
# This succeeds if that calls for another look.
ks_catch_up() {
    ks_list_leads && set -- "$ks_leads"
    ks_recall_findings
    ks_get new_description
    [ -n "$ks_value" ] || ks_recall_description
    ks_list_leads
    # On a read-only disk, a parent that we have forgotten is recalled each time.
    ks_get leads
    [ "$ks_leads" != "$1" ] && [ "$ks_leads" != "$ks_value" ] && ks_put leads "$ks_leads"
}

ks_list_leads() {
    ks_leads=
    for ks_field in found_container found_member found_parent found_restarter account prints run; do
        ks_get "$ks_field" && ks_leads=$ks_leads$ks_value/
    done
}

# Succeeds if another halt has noted a live process that we have not judged, whose parent it may have ended.
ks_learn_orphans() {
    ks_get judged && ks_judged="$ks_value $known" ks_orphans=''
    ks_recall_processes
    for ks_process in $known; do
        ks_in "$ks_process" "$ks_judged $ks_orphans" || ! ks_is_alive "${ks_process%:*}-${ks_process#*:}" || ks_orphans="$ks_orphans $ks_process"
    done
    ks_get judged && ks_put judged "$ks_value$ks_orphans"
    [ -n "$ks_orphans" ]
}

ks_recall_findings() {
    for ks_file in "$ks_dir/undo/$key".*.fact.*; do
        ks_is_ours "$ks_file" || continue
        ks_text=${ks_file##*/} && ks_text=${ks_text#*.fact.} && ks_text=${ks_text%"$ks_tab."}
        case ${ks_text#*"$ks_tab"} in *[!A-Za-z0-9:_.@\\=+,-]*) continue ;; esac
        case ${ks_text%%"$ks_tab"*} in member | container | hidden | seen | parent | restarter | paused | cron | started)
            ks_field=found_${ks_text%%"$ks_tab"*}
            ks_get "$ks_field"
            ks_in "${ks_text#*"$ks_tab"}" "$ks_value" || ks_put "$ks_field" "$ks_value ${ks_text#*"$ks_tab"}"
            ;;
        esac
    done
}

ks_mark_running() {
    [ -z "$ks_watching" ] || [ -n "$was" ] || ks_count_start
    ks_put was up
    [ -n "${ks_halt-}" ] || return 0
    ks_note_path
    ks_create_up || ks_put unsaved 1
    ks_get unsaved
    [ -z "$ks_value" ] || ks_emit unsaved "$id" up
}

ks_create_up() { ks_is_ours "$ks_note.up" || ks_create "$ks_note.up" ''; }

ks_was_seen_running() {
    for ks_file in "$ks_dir/undo/$key".*.up; do
        ! ks_is_ours "$ks_file" || return 0
    done
    return 1
}

# Whether a halt that is not released, of any inventory, holds the current target or its set.
ks_is_held() {
    for ks_file in "$ks_dir/undo/$key".*.* "$ks_dir/undo/${m_parent:-$key}".*.*; do
        [ -e "$ks_file" ] || continue
        ks_holder=${ks_file##*/} && ks_holder=${ks_holder#*.} && ks_holder=${ks_holder%%.*}
        ks_in "$ks_holder" "${ks_releasing-}" || ks_is_released "$ks_holder" || return 0
    done
    return 1
}

# Start times count from the boot, so a list of processes holds for one boot only.
ks_boot() {
    [ -n "${ks_boot-}" ] || { read -r ks_boot <"$ks_proc/sys/kernel/random/boot_id"; } 2>/dev/null || ks_boot=-
}

ks_remember_processes() {
    ks_get remembered
    [ -n "$known" ] && [ "$known" != "$ks_value" ] || return 0
    ks_put remembered "$known"
    ks_boot
    # Each line lists all that lived then. A few are kept, as two halts may be at work.
    ks_get lines && ks_put lines "$((${ks_value:-0} + 1))"
    if [ "$lines" -le 4 ]; then
        ks_append "$ks_dir/undo/$key.procs" "$ks_boot $known ."
    else
        ks_put lines 1
        ks_replace "$ks_dir/undo/$key.procs" "$ks_boot $known ."
    fi
}

# A session's number may have been reused since, so only single processes are taken over.
ks_recall_processes() {
    ks_is_ours "$ks_dir/undo/$key.procs" || return 0
    ks_boot
    set --
    ks_count=0
    while read -r ks_stored_boot ks_stored; do
        ks_count=$((ks_count + 1))
        case $ks_stored_boot:$ks_stored in "$ks_boot":*[!0-9A-Za-z:.\ ]*) ;; "$ks_boot":*) set -- "$@" "$ks_stored" ;; esac
        [ $# -le 4 ] || shift
    done <"$ks_dir/undo/$key.procs"
    ks_put lines "$ks_count"
    # shellcheck disable=SC2048
    for ks_process in $*; do
        case $ks_process in *:*) known="$known $ks_process" ;; esac
    done
    ks_put known "$known"
}

# ks_log STATUS DETAIL keeps the current target's verdict for the post-mortem.
ks_log() {
    ks_now
    [ -n "${ks_epoch-}" ] || ks_epoch=$(($(date +%s) - ks_clock / 100))
    ks_action=${ks_releasing:+resume}${ks_watching:+catch}
    ks_encode 1 "$((ks_epoch + ks_clock / 100))" "${ks_action:-halt}" "$name" "$1" "$2"
    set -- "$ks_line."
    for ks_id in ${ks_releasing:-$ks_halt}; do
        # Of the halts that one resume releases, only some held this target.
        case ${ks_releasing:+$notes} in '' | *".$ks_id."*) ks_append "$ks_dir/history/$ks_id.log" "$1" ;; esac
    done
}

# ks_note_login ID ACTION [SIGNERS] notes who has really logged in. Only root's SUDO_USER comes from sudo.
ks_note_login() {
    [ -n "${ks_real_login-}" ] || ks_real_login=$(id -un 2>/dev/null || id -u)
    [ "$ks_real_login" != root ] || ks_real_login=${SUDO_USER:-root}
    ks_encode "$2" "$ks_real_login" "${3-}"
    ks_add_line "$ks_dir/history/$1.logins" "$ks_line."
}

# A daemon that keeps coming back adds a line each time. The first and the latest tell the story.
ks_trim_log() {
    set -- "$ks_dir/history/$ks_halt.log"
    ks_is_ours "$1" && [ "$(wc -l <"$1")" -gt 4000 ] || return 0
    ks_text=$(head -n 1000 "$1" && tail -n 1000 "$1") && ks_replace "$1" "$ks_text"
}

# shellcheck shell=sh disable=SC2034,SC2154
# The state folder. A full disk still takes empty files, so names carry the meaning:
#
#   halts/LEVEL-ID.json        the record that gates read
#   undo/record.ID.OWNER       whose inventory that record is
#   undo/KEY.ID.OWNER          a hold on the target KEY, and how to undo it
#   undo/KEY.ID.OWNER.up       the halt found it running
#   undo/KEY.ID.OWNER.fact.*   a line that the note had no room for
#   undo/KEY.procs             its processes, so that a later run knows the orphans
#   undo/halting-*, resuming-* who is at work (lib/turns.sh)
#   released/ID.json           this id is never applied again
#   history/                   released records, and ID.log with what happened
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

ks_make_folders() {
    umask 022
    set -- "$ks_dir/halts" "$ks_dir/undo" "$ks_dir/released" "$ks_dir/history"
    [ -d "$1" ] && [ -d "$2" ] && [ -d "$3" ] && [ -d "$4" ] && return
    mkdir -p -- "$@" 2>/dev/null
}

ks_is_released() { [ -e "$ks_dir/released/$1.json" ]; }

ks_write_record() {
    ks_record_file=$ks_dir/halts/$ks_level-$ks_halt.json
    ks_create "$ks_dir/undo/record.$ks_halt.$ks_owner" ''
    [ ! -s "$ks_record_file" ] || return 0
    # A gate takes a half-written record for a halt of every asset, so an asset halt is moved into
    # place. So is a retry over the empty record that a full disk left.
    if [ "$ks_level" = 1 ] || [ -e "$ks_record_file" ]; then
        ks_draft=$ks_dir/history/.$ks_nonce
        ks_create "$ks_draft" "$ks_record$ks_nl" && mv -f -- "$ks_draft" "$ks_record_file" 2>/dev/null && return
        rm -f -- "$ks_draft" 2>/dev/null
    fi
    ks_create "$ks_record_file" "$ks_record$ks_nl"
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
    ks_append "$ks_note" "$spec" || { ks_unsaved=1 && ks_set unsaved 1 && ks_emit unsaved "$id"; }
}

# What a note will not take goes to the controller, and for other controllers into a file's name.
ks_keep() {
    ks_get unsaved
    ks_encode "$@"
    [ -z "$ks_value" ] && ks_append "$ks_note" "$ks_line." && return
    while case $ks_line in */*) ;; *) false ;; esac do
        ks_line=${ks_line%%/*}%2F${ks_line#*/}
    done
    ks_create "$ks_note.fact.$ks_line." ''
    ks_set unsaved 1
    ks_emit unsaved "$id" "$@"
}

# ks_fact NAME VALUE... notes something that undoing the current target will need.
ks_fact() {
    [ -n "${ks_halt-}" ] || return 0
    ks_note_path
    ks_keep "$@"
}

ks_mark_running() {
    ks_set was up
    [ -n "${ks_halt-}" ] || return 0
    ks_note_path
    ks_is_ours "$ks_note.up" || ks_create "$ks_note.up" '' || ks_set unsaved 1
    ks_get unsaved
    [ -z "$ks_value" ] || ks_emit unsaved "$id" up
}

ks_was_seen_running() {
    for ks_file in "$ks_dir/undo/$key".*.up; do
        ! ks_is_ours "$ks_file" || return 0
    done
    return 1
}

# Whether a halt that is not released, of any inventory, holds the current target.
ks_is_held() {
    for ks_file in "$ks_dir/undo/$key".*.*; do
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
    ks_set remembered "$known"
    ks_boot
    ks_append "$ks_dir/undo/$key.procs" "$ks_boot $known ."
}

# A session's number may have been reused since, so only single processes are taken over.
ks_recall_processes() {
    ks_is_ours "$ks_dir/undo/$key.procs" || return 0
    ks_boot
    while read -r ks_stored_boot ks_stored; do
        [ "$ks_stored_boot" = "$ks_boot" ] || continue
        case $ks_stored in *[!0-9A-Za-z:.\ ]*) continue ;; esac
        for ks_process in $ks_stored; do
            case $ks_process in *:*) ks_in "$ks_process" "$known" || known="$known $ks_process" ;; esac
        done
    done <"$ks_dir/undo/$key.procs"
    ks_set known "$known"
}

# ks_log STATUS DETAIL keeps the current target's verdict for the post-mortem.
ks_log() {
    ks_now
    [ -n "${ks_epoch-}" ] || ks_epoch=$(($(date +%s) - ks_clock / 100))
    ks_action=${ks_releasing:+resume}
    ks_encode 1 "$((ks_epoch + ks_clock / 100))" "${ks_action:-halt}" "$name" "$1" "$2"
    set -- "$ks_line."
    for ks_id in ${ks_releasing:-$ks_halt}; do
        # Of the halts that one resume releases, only some held this target.
        case ${ks_releasing:+$notes} in '' | *".$ks_id."*) ks_append "$ks_dir/history/$ks_id.log" "$1" ;; esac
    done
}

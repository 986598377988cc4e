# shellcheck shell=sh disable=SC2034,SC2154
# Env files. Root reads a file whatever its mode, so a lock moves the file away and leaves an
# empty one of mode 000. Folders may belong to a daemon's user, so each move is made from
# inside the folder, and nothing here follows a link or changes an existing file's mode.
#
# Reads: the current target's m_path and facts. Sets: its fault, held and was.

ks_beside=.killswitch-locked

# ks_stat PATH sets ks_mode, ks_links and ks_file_uid, of a link itself.
ks_stat() {
    ks_listing=$(ls -ldn -- "$1" 2>/dev/null) || return 1
    set -f
    # shellcheck disable=SC2086
    set -- $ks_listing
    set +f
    ks_mode=$1 ks_links=$2 ks_file_uid=$3
}

ks_is_placeholder() {
    [ -f "$1" ] && [ ! -s "$1" ] && ks_stat "$1" && case $ks_mode in ----------*) ;; *) false ;; esac
}

# Sets ks_real to the path with no links, and ks_linkers to the users who control those links.
ks_resolve() {
    ks_way=$1 ks_real='' ks_linkers='' ks_hops=0
    case $1 in /*) ;; *) ks_way=$ks_start_folder/$1 ;; esac
    while [ -n "$ks_way" ]; do
        ks_part=${ks_way%%/*}
        case $ks_way in */*) ks_way=${ks_way#*/} ;; *) ks_way= ;; esac
        case $ks_part in
            '' | .) continue ;;
            ..) ks_real=${ks_real%/*} && continue ;;
        esac
        if [ -L "$ks_real/$ks_part" ]; then
            [ $((ks_hops += 1)) -le 40 ] || return 1
            ks_stat "$ks_real/$ks_part" && ks_linkers="$ks_linkers $ks_file_uid"
            ks_stat "${ks_real:-/}" && ks_linkers="$ks_linkers $ks_file_uid"
            ks_part=$(readlink -- "$ks_real/$ks_part" && echo x) || return 1
            case $ks_part in /*) ks_real= ;; esac
            ks_way=${ks_part%"$ks_nl"x}/$ks_way
        else
            ks_real=$ks_real/$ks_part
        fi
    done
}

# Enters the folder of ks_real, unless a link has been put in the way. Sets ks_here and ks_base.
ks_enter() {
    ks_here=${ks_real%/*} ks_base=${ks_real##*/}
    cd -P -- "${ks_here:-/}" 2>/dev/null && [ "$PWD" = "${ks_here:-/}" ]
}

# ks_each_match FUNCTION calls it for each path that the current entry names.
ks_each_match() {
    ks_match_function=$1 ks_matched=''
    : "${ks_start_folder:=$PWD}"
    cd -- "$ks_start_folder" 2>/dev/null || :
    ks_expand "$m_path" ks_visit_match
    ks_check_folders
}

ks_expand() {
    ks_visitor=$2
    if [ -e "$1" ]; then
        set -- "$1"
    else
        ks_ifs=$IFS IFS=''
        # shellcheck disable=SC2086
        set -- $1
        IFS=$ks_ifs
    fi
    for ks_match; do "$ks_visitor" "$ks_match"; done
}

ks_visit_match() {
    [ -e "$1" ] || return 0
    case $1 in */"$ks_beside" | */"$ks_beside"/*) return 0 ;; esac
    ks_matched=1
    "$ks_match_function" "$1"
}

# A pattern passes silently over the folders that this login cannot see into.
ks_check_folders() {
    ks_is_root && return
    ks_prefix=$m_path
    while case $ks_prefix in ?*/*) ;; *) false ;; esac do
        ks_needs_listing=
        case ${ks_prefix##*/} in *[*?[]*) ks_needs_listing=1 ;; esac
        ks_prefix=${ks_prefix%/*}
        ks_expand "$ks_prefix" ks_check_folder
    done
}

ks_check_folder() {
    [ -d "$1" ] || return 0
    [ -x "$1" ] && { [ -z "$ks_needs_listing" ] || [ -r "$1" ]; } && return
    ks_trouble "cannot look into $1; set sudo: true"
}

ks_trouble() { ks_put fault "${fault:+$fault; }$1"; }

ks_lock() {
    ks_load "$1"
    ks_open=$1
    ks_each_match ks_lock_file
    [ -n "$ks_matched$fault" ] || ks_trouble 'matches no file on this server; check the path'
    if [ -n "$fault" ]; then
        ks_verdict failed "$fault"
        return
    fi
    ks_put held 1
    if [ -n "$was" ]; then ks_verdict 'done'; else ks_verdict already; fi
}

# Enters the file's folder, and fails with the reason if we must not touch the file.
ks_approach() {
    if ! ks_resolve "$1" || ! ks_enter || [ -L "./$ks_base" ] || [ ! -f "./$ks_base" ] || ! ks_stat "./$ks_base"; then
        ks_trouble "$1 is not a regular file"
        return 1
    fi
    ks_is_root || return 0
    for ks_linker in $ks_linkers; do
        ! ks_in "$ks_linker" "0 $ks_file_uid" || continue
        ks_trouble "$1 is a link of uid $ks_linker to another user's file; if that is right, list $ks_real itself"
        return 1
    done
}

ks_lock_file() {
    # A placeholder is root's, so the owner test would take a link to it for an attack.
    if ks_resolve "$1" && ks_is_placeholder "$ks_real"; then return; fi
    ks_approach "$1" || return 0
    [ "$ks_links" = 1 ] || ks_remark "$1 has other hard links, which stay readable"
    ks_mark_running
    if ! ks_move_to_vault && ! ks_move_beside; then
        ks_trouble "cannot move $1 away; set sudo: true, or make its folder writable"
        return
    fi
    ks_enter && ks_put_placeholder
    ks_is_placeholder "$ks_real" || ks_trouble "$1 was moved away, but its empty stand-in is not in place"
}

ks_put_placeholder() {
    umask 777
    ks_create "./$ks_base" ''
    umask 022
}

ks_private_folder() {
    [ -d "$1" ] || mkdir -m 700 -- "$1" 2>/dev/null
    ks_is_ours "$1" && ks_stat "$1" && case $ks_mode in d???------*) ;; *) false ;; esac
}

# The note comes before the move, so that a crash between them loses nothing.
ks_move_to_vault() {
    ks_get unsaved
    [ -z "$ks_value" ] && ks_private_folder "$ks_dir/locked" || return 1
    ks_saved=$ks_dir/locked/$key.$ks_halt.$ks_nonce.$((ks_moves = ${ks_moves-0} + 1))
    ks_fact file "$ks_real" "$ks_saved"
    ks_get unsaved
    [ -z "$ks_value" ] || return 1
    mv -- "./$ks_base" "$ks_saved" 2>/dev/null && return
    # Across file systems mv copies first, and a copy may be left.
    [ ! -e "./$ks_base" ] || rm -f -- "$ks_saved"
    return 1
}

# With no room in the state folder, a rename still works, and the name alone leads back.
ks_move_beside() {
    ks_private_folder "./$ks_beside" && cd -P "./$ks_beside" && [ "$PWD" = "$ks_here/$ks_beside" ] || return 1
    ks_saved=$PWD/$ks_base.$ks_halt.$ks_nonce
    ks_fact file "$ks_real" "$ks_saved"
    mv -- "../$ks_base" "./${ks_saved##*/}" 2>/dev/null && return
    ks_enter && rmdir "./$ks_beside" 2>/dev/null
    return 1
}

ks_unlock() {
    ks_load "$1"
    ks_open=$1
    ks_skip_if_held
    [ -n "$ks_open" ] || return 0
    ks_noted=
    ks_each_fact file ks_restore_file
    ks_each_match ks_restore_from_beside
    ks_each_fact file ks_check_restored
    [ -n "$ks_noted" ] || [ -z "$wanted" ] || ks_each_match ks_check_restored
    cd -- "$ks_start_folder" 2>/dev/null || :
    if [ -n "$fault" ]; then
        ks_verdict failed "$fault"
    elif ks_is_held; then
        # A halt that arrived meanwhile found the stand-ins and moved nothing. Lock under its name.
        ks_emit overtaken "$id"
        ks_halt=$ks_holder
        ks_claim
        ks_lock "$id"
        ks_halt=
    elif [ -n "$was" ]; then
        ks_undone 'done'
    else
        ks_undone already
    fi
}

ks_restore_from_beside() {
    ks_resolve "$1" && ks_is_ours "${ks_real%/*}/$ks_beside" || return 0
    for ks_saved in "${ks_real%/*}/$ks_beside/${ks_real##*/}".*.*; do
        ks_rest=${ks_saved#"${ks_real%/*}/$ks_beside/${ks_real##*/}".}
        case $ks_rest in *.*.*) continue ;; esac
        case $fault in *"$ks_saved"*) continue ;; esac
        ! ks_in "${ks_rest%.*}" "$ks_releasing" || ks_restore_file "$ks_real" "$ks_saved"
    done
}

# ks_restore_file PATH SAVED
ks_restore_file() {
    ks_noted=1 ks_real=$1
    [ -f "$2" ] || return 0
    if ! ks_is_ours "${2%/*}"; then
        ks_trouble "${2%/*} has changed hands; check $2 and move it back by hand"
    elif ks_is_placeholder "$2"; then
        # Of two halts at once, the slower may have moved away the faster one's stand-in.
        rm -f -- "$2"
    elif ! ks_enter; then
        ks_trouble "the folder of $1 is gone or is now a link; the locked copy is $2"
    elif { [ -e "./$ks_base" ] || [ -L "./$ks_base" ]; } && ! ks_is_placeholder "./$ks_base"; then
        # A deploy has put a file there. If it says the same, ours is not needed.
        if [ -f "./$ks_base" ] && cmp -s -- "./$ks_base" "$2"; then
            rm -f -- "$2"
        else
            ks_trouble "$1 was replaced during the halt; the locked copy is $2: delete one of the two, then resume"
        fi
    else
        ks_move_back "$2"
    fi
    case $2 in */"$ks_beside"/*) rmdir -- "${2%/*}" 2>/dev/null ;; esac
}

ks_move_back() {
    rm -f -- "./$ks_base" 2>/dev/null
    # Without -T, a folder put there just now would receive the file. Not every mv has it.
    if mv --help 2>&1 | grep -q -e '-T'; then
        mv -n -T -- "$1" "./$ks_base"
    else
        mv -n -- "$1" "./$ks_base"
    fi 2>/dev/null
    if [ ! -e "$1" ] && [ -f "./$ks_base" ]; then
        ks_put was up
        return
    fi
    # A copy cut short by a full disk would pass for someone else's file next time.
    if [ -f "./$ks_base" ] && head -c "$(($(wc -c <"./$ks_base")))" "$1" | cmp -s - "./$ks_base"; then
        rm -f -- "./$ks_base"
    fi 2>/dev/null
    # It is still locked, and the next halt must find it so.
    ks_put_placeholder
    ks_trouble "cannot move $1 back to $ks_real"
}

ks_check_restored() {
    case $fault in *"$1"*) return 0 ;; esac
    if [ ! -e "$1" ] || { ks_resolve "$1" && ks_is_placeholder "$ks_real"; }; then
        ks_trouble "the locked copy of $1 is gone; put the file back by hand, then resume"
    fi
}

ks_survey_lock() {
    ks_load "$1"
    ks_seen=stopped
    ks_each_match ks_see_file
    [ -n "$ks_matched" ] || ks_trouble 'matches no file on this server'
    [ -z "$fault" ] || ks_seen=unknown
    ks_emit state "$id" "$ks_seen" 0 0 "$fault" ''
}

ks_see_file() { ks_resolve "$1" && ks_is_placeholder "$ks_real" || ks_seen=running; }

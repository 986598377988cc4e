# shellcheck shell=sh disable=SC2034,SC2154
# One pass over the process table, for all daemons at once. scan.awk decides who owns what.
#
# Reads: ks_daemons, ks_protected, ks_covered, and each daemon's pattern, roots, cgroup and mark.
# Sets: each daemon's pids, trees and known, the other fields that the scanner writes, and ks_blind.

ks_blind=
ks_table=
ks_thorough=
ks_only_newest=

# Rules travel on the scanner's input: on a command line the patterns would match themselves.
ks_rule() {
    ks_class=d ks_only_uid='' ks_signs="$ks_tab$ks_tab$ks_tab$ks_tab"
    if ! ks_in "$id" "$ks_protected"; then
        ! ks_in "${set_id:-$id}" "$ks_covered" || ks_class=c
        ! ks_in "$id" "$ks_open" || ks_ask_for_signs
    else
        ks_class=p
        [ "$state" != unknown ] || { ks_get mark && ks_signs=$ks_signs$ks_value; }
    fi
    if [ -n "$m_match$whole_user" ] && [ -n "$m_user" ]; then
        ks_get uid
        if [ -z "$ks_value" ] && ks_account "$m_user"; then ks_put uid "$ks_login_uid" && ks_get uid; fi
        ks_only_uid=$ks_value
        # With no such user a target matches nothing, and a protected daemon matches anyone's.
        [ -n "$ks_only_uid" ] || [ "$ks_class$whole_user" = p ] || ks_only_uid=-2
    fi
    ks_rules="${ks_rules}rule$ks_tab$id$ks_tab$ks_class$whole_user$ks_tab$ks_only_uid$ks_tab$cgroup$ks_tab$roots$ks_tab$known"
    ks_rules=$ks_rules$ks_tab$ks_signs$ks_tab$m_match$ks_nl
}

# mawk starts in half the time of gawk.
ks_choose_awk() {
    ks_awk='awk'
    ! ks_has mawk || ks_awk=mawk
}

# The newest pid is read before the folders are listed, so that the scanner can read those after it.
ks_send_request() {
    ks_newest=0
    set --
    if [ "$ks_table" = proc ]; then
        read -r _ _ _ _ ks_newest <"$ks_proc/loadavg"
        if [ -z "$ks_only_newest" ]; then
            set -- "$ks_proc"/[0-9]*
        else
            ks_newest=$((ks_newest > 200 ? ks_newest - 200 : 1))
            set -- "$ks_proc/1" "$ks_proc/$$"
        fi
    fi
    printf '%s %s\n%s' "${ks_newest:-0}" "$*" "$ks_rules"
}

ks_read_table() {
    ks_folder=
    [ "$ks_table" != proc ] || ks_folder=$ks_proc
    ks_send_request | LC_ALL=C "$ks_awk" "$ks_scan_awk$ks_signs_awk$ks_parents_awk" "$$" "$ks_folder" -
}

# On failure ks_blind says why nothing is known.
ks_scan() {
    ks_rules=${ks_watching:+watching$ks_nl}
    for ks_next in $ks_daemons; do
        ks_load "$ks_next"
        ks_rule
    done
    if [ -z "$ks_table" ]; then
        ks_table='ps'
        [ ! -r "$ks_proc/$$/stat" ] || ks_table=proc
    fi
    [ -n "${ks_awk-}" ] || ks_choose_awk
    # mawk gives up when a process exits between an open and a read, hence the further tries.
    for ks_try in 1 2 3 4 5; do
        if [ -n "$ks_standby" ]; then ks_ask_standby; else ks_found=$(ks_read_table 2>/dev/null); fi
        case $ks_found in
            *"${ks_nl}ks_blind=")
                eval "$ks_found"
                return 0
                ;;
            hidden) break ;;
            '') [ "$ks_try" != 3 ] || ks_awk='awk' ;;
            mangled) if [ "$ks_awk" = mawk ]; then ks_awk='awk'; else ks_table='ps'; fi ;;
        esac
    done
    case $ks_found in
        hidden) ks_blind="other users' processes are hidden from this login; set sudo: true" ;;
        restless) ks_blind='processes start and end here faster than they can be read; halt again' ;;
        *) ks_blind='cannot read the process table: it takes a working awk, and /proc or ps' ;;
    esac
    for ks_next in $ks_daemons; do eval "pids_$ks_next='' trees_$ks_next='' carriers_$ks_next=''"; done
    return 1
}

# Sets ks_tops to the current daemon's processes that have no parent within it.
ks_tops() {
    ks_tops=
    for ks_tree in $trees; do ks_tops="$ks_tops ${ks_tree%%/*}"; done
    ks_tops=${ks_tops# }
}

# ks_variable PID NAME sets ks_value to that variable of a process's environment.
ks_variable() {
    if [ "$ks_table" = proc ]; then
        ks_value=$(tr '\0' '\n' <"$ks_proc/$1/environ" | sed -n "s/^$2=//p")
    else
        ks_value=$(ps eww -o command= -p "$1" | tr ' ' '\n' | sed -n "s/^$2=//p")
    fi 2>/dev/null
}

# ks_command_of PID sets ks_value to its command line, or to nothing once it has ended.
ks_command_of() {
    if [ "$ks_table" = proc ]; then
        ks_value=$(tr '\0\n' '  ' <"$ks_proc/$1/cmdline")
    else
        ks_value=$(ps -ww -o args= -p "$1")
    fi 2>/dev/null || ks_value=
}

# ks_folder_of PID sets ks_value to its working folder.
ks_folder_of() {
    ks_value='' ks_was_in=$PWD
    if [ "$ks_table" != proc ]; then
        ks_value=$(ks_as '' lsof -a -p "$1" -d cwd -Fn 2>/dev/null | sed -n 's/^n//p')
    elif cd -P "$ks_proc/$1/cwd" 2>/dev/null; then
        ks_value=$PWD
        cd "$ks_was_in" 2>/dev/null || cd / || :
    fi
    case $ks_value in "$ks_proc"/*) ks_value= ;; esac
}

# ks_start_of PID sets ks_value to its start, in hundredths of a second since the boot, or to nothing.
ks_start_of() {
    ks_value=
    [ "$ks_table" = proc ] && ks_identify "$1" || return 0
    ks_value=${ks_identity#*-}
}

# ks_parent_of PID sets ks_value.
ks_parent_of() {
    if { read -r ks_value <"$ks_proc/$1/stat"; } 2>/dev/null; then
        ks_value=${ks_value##*) ? } && ks_value=${ks_value%% *}
    else
        ks_value=$(ps -o ppid= -p "$1" 2>/dev/null | tr -d ' ')
    fi
}

# ks_is_same_path PID THEIRS OURS: whether a path of that process, which may be in a container, is ours.
# Only the folders are compared as files, since a socket goes with its server.
ks_is_same_path() {
    ks_text=
    [ "$ks_table" != proc ] || ks_text=$ks_proc/$1/root
    # shellcheck disable=SC3013
    [ "${2##*/}" = "${3##*/}" ] && [ "$ks_text${2%/*}/" -ef "${3%/*}/" ]
}

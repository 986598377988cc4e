# shellcheck shell=sh disable=SC2034,SC2154
# supervisord programs. There is no hold: whenever supervisord starts or reloads, it starts every
# program with autostart, and only the user's own configuration could say otherwise.
#
# supervisorctl is slow to start, so a lane holds all the programs of one supervisord.

# supervisor_ctl ks_call|ks_ask ACTION [NAME]
supervisor_ctl() { "$1" supervisorctl ${m_config:+-c} ${m_config:+"$m_config"} "$2" ${3:+"$3"}; }

supervisor_probe() {
    supervisor_needs_news "$@" || return 0
    for supervisor_id; do ks_load "$supervisor_id" && ks_begin_probe; done
    supervisor_ctl ks_call status
    supervisor_listing=$ks_said supervisor_code=$ks_code
    for supervisor_id; do
        ks_load "$supervisor_id"
        ks_said=$supervisor_listing ks_code=$supervisor_code
        supervisor_read_listing
    done
}

# There is nothing to learn while each has been asked to stop and still has a process.
supervisor_needs_news() {
    for supervisor_id; do
        ks_load "$supervisor_id"
        [ -n "$pids" ] && [ -n "${ks_halt-}" ] && ks_is_asking || return 0
        # The scanner knows its processes by now, and a pid that has ended may be reused.
        ks_set roots ''
    done
    return 1
}

# The exit code is 4 for no socket and for an unknown name alike, so only the words count.
supervisor_read_listing() {
    ks_has supervisorctl || { ks_state missing 'no supervisorctl on this server' && return; }
    supervisor_answered=
    [ "$ks_code:$ks_said" != 0: ] || supervisor_answered=1
    ks_read_lines supervisor_read_status
    case $state:$supervisor_answered:$ks_code in
        unknown:1:[03]) [ -n "$why" ] || ks_state missing "$m_program not found in supervisord; a group's program is GROUP:NAME" ;;
        unknown:*) supervisor_explain ;;
        up:* | flux:*) [ -n "$roots" ] || supervisor_find_pid ;;
    esac
}

supervisor_read_status() {
    ks_in "${2-}" 'RUNNING STARTING STOPPING BACKOFF STOPPED EXITED FATAL UNKNOWN' || return 0
    supervisor_answered=1
    [ "$m_program" = "$1" ] || [ "$m_program" = "$1:$1" ] || return 0
    case $2 in
        RUNNING) ks_state up 'supervisord says RUNNING' && ks_add_root "${4%,}" ;;
        STARTING) ks_state up 'supervisord says STARTING' ;;
        STOPPING | BACKOFF) ks_state flux "supervisord says $2" ;;
        STOPPED | EXITED) ks_state down ;;
        FATAL) ks_state down 'supervisord says FATAL' ;;
        *) ks_state unknown "supervisord says $2" ;;
    esac
}

# Only RUNNING comes with a pid. Ask for it only if the last scan saw no process.
supervisor_find_pid() {
    [ -z "$pids" ] || return 0
    supervisor_ctl ks_call pid "$m_program"
    ks_gist
    ks_add_root "$ks_gist"
}

supervisor_explain() {
    ks_gist
    case $ks_said in
        *'Permission denied'* | *PermissionError*) ks_state unknown "this login may not use supervisord's socket; set sudo: true" ;;
        *) ks_state unknown "cannot ask supervisord: $ks_gist" ;;
    esac
    ks_find_by_environment "SUPERVISOR_PROCESS_NAME=${m_program#*:}"
}

# One client each, because it stops the names that it is given one after the other.
supervisor_stop() {
    for supervisor_id; do
        ks_load "$supervisor_id"
        # supervisorctl splits a name at spaces, and would stop every program for "bot all".
        case $m_program in *[\ "$ks_tab$ks_nl"]*) ;; *) supervisor_ctl ks_ask stop "$m_program" ;; esac
    done
}

# `start` returns only after the program's startsecs, which may be longer than a resume waits.
supervisor_start() { supervisor_ctl ks_ask start "$m_program"; }

# shellcheck shell=sh disable=SC2034,SC2154
# supervisord programs. There is no hold: whenever supervisord starts or reloads, it starts every
# program with autostart, and only the user's own configuration could say otherwise.
#
# supervisorctl is slow to start, so a lane holds all the programs of one supervisord.
#
# Reads: m_program and m_config. Sets: state, why, roots, mark, unaware and members.

# supervisor_ctl ks_call|ks_ask ACTION [NAME]
supervisor_ctl() { "$1" supervisorctl ${m_config:+-c} ${m_config:+"$m_config"} "$2" ${3:+"$3"}; }

supervisor_probe() {
    supervisor_needs_news "$@" || return 0
    for supervisor_id; do ks_load "$supervisor_id" && ks_begin_probe; done
    supervisor_ctl ks_call status
    ks_gist
    supervisor_listing=$ks_said supervisor_code=$ks_code supervisor_gist=$ks_gist
    supervisor_ids='' supervisor_names=''
    for supervisor_id; do
        ks_load "$supervisor_id"
        supervisor_read_listing
    done
    [ -z "$supervisor_ids" ] || supervisor_find_pids
}

# There is nothing to learn while each has been asked to stop and still has a process.
supervisor_needs_news() {
    for supervisor_id; do
        ks_load "$supervisor_id"
        [ -z "$m_set" ] || [ "$state" != down ] || [ $# = 1 ] || continue
        [ -n "$pids" ] && [ -z "$wanted" ] && ks_is_asking && ! ks_is_overdue || return 0
        # The scanner knows its processes by now, and a pid that has ended may be reused.
        ks_set roots ''
    done
    return 1
}

# The exit code is 4 for no socket and for an unknown name alike, so only the words count.
supervisor_read_listing() {
    ks_has supervisorctl || { ks_state missing 'no supervisorctl on this server' && return; }
    supervisor_answered='' supervisor_members=''
    [ -n "$m_set" ] || ks_set mark "SUPERVISOR_PROCESS_NAME=${m_program#*:}"
    [ "$supervisor_code:$supervisor_listing" != 0: ] || supervisor_answered=1
    ks_read_lines supervisor_read_status "$supervisor_listing"
    [ -z "$supervisor_members" ] || { ks_set members "$supervisor_members" && ks_state down; }
    case $state:$supervisor_answered:$supervisor_code in
        unknown:1:[03]) [ -n "$why" ] || ks_state missing "$m_program not found in supervisord; a group's program is GROUP:NAME" ;;
        unknown:*) supervisor_explain ;;
        up:* | flux:*) [ -n "$roots$pids" ] || supervisor_ids="$supervisor_ids$id " supervisor_names="$supervisor_names $m_program" ;;
    esac
    [ "$state" != up ] || ks_set unaware 1
}

supervisor_read_status() {
    ks_in "${2-}" 'RUNNING STARTING STOPPING BACKOFF STOPPED EXITED FATAL UNKNOWN' || return 0
    supervisor_answered=1
    # A program that is alone in a group of its own name is listed without the group.
    case $m_program in "${1%%:*}:*") supervisor_members="$supervisor_members $1" ;; esac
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

# Only RUNNING comes with a pid, so this asks for those of which the last scan saw no process. The answer
# has a line for each, and is used only if all are there. The client splits the names itself.
supervisor_find_pids() {
    supervisor_ctl ks_call pid "${supervisor_names# }"
    supervisor_roots='' supervisor_unanswered=$supervisor_ids
    ks_read_lines supervisor_read_pid
    [ -z "$supervisor_unanswered" ] || return 0
    for supervisor_root in $supervisor_roots; do
        ks_load "${supervisor_root%:*}" && ks_add_root "${supervisor_root#*:}"
    done
}

supervisor_read_pid() {
    case $supervisor_unanswered:$ks_row in :* | *:*[!0-9]*) return 0 ;; esac
    supervisor_roots="$supervisor_roots ${supervisor_unanswered%% *}:$1" supervisor_unanswered=${supervisor_unanswered#* }
}

supervisor_explain() {
    case $supervisor_listing in
        *'Permission denied'* | *PermissionError*) ks_state unknown "this login may not use supervisord's socket; set sudo: true" ;;
        *) ks_state unknown "cannot ask supervisord: $supervisor_gist" ;;
    esac
}

# Another group, or another supervisord, may have a program of the same name.
supervisor_claims() {
    ks_variable "$1" SUPERVISOR_GROUP_NAME
    [ "$ks_value" = "${m_program%%:*}" ] || return 1
    ks_variable "$1" SUPERVISOR_SERVER_URL && supervisor_theirs=$ks_value
    supervisor_find_url
    case $supervisor_url in *'%(here)s'*) supervisor_url=unix://${supervisor_file%/*}${supervisor_url#*'%(here)s'} ;; esac
    case $supervisor_theirs:$supervisor_url in
        *%*) ;;
        unix://*:unix://*) ks_is_same_path "$1" "${supervisor_theirs#unix://}" "${supervisor_url#unix://}"; return ;;
        http*:http*) [ "${supervisor_theirs##*:}" = "$(printf %s "${supervisor_url##*:}" | tr -cd 0-9)" ]; return ;;
    esac
    # With no address to compare, a copy is ours if no supervisord has it.
    ks_parent_of "$1" && ks_command_of "$ks_value"
    case $ks_value in *supervisord*) return 1 ;; esac
}

supervisor_find_url() {
    for supervisor_file in "$m_config" /etc/supervisord.conf /etc/supervisor/supervisord.conf; do
        [ ! -f "$supervisor_file" ] || break
    done
    supervisor_url=$(sed -n '/^\[supervisorctl\]/,/^\[/s/^serverurl *[=:] *\([^ ;]*\).*/\1/p' "$supervisor_file" 2>/dev/null | tr -d '\r')
}

# A client stops the names that it is given one after the other, so each gets its own. Loading one takes a
# third of a second, so where it is a Python script, one is loaded and then forked.
supervisor_stop() {
    supervisor_ids='' supervisor_names=''
    for supervisor_id; do
        ks_load "$supervisor_id"
        # supervisorctl splits a name at spaces, and would stop every program for "bot all". A group may
        # have a protected member, so it is never stopped as a whole.
        case $m_program in *[\ "$ks_tab$ks_nl"]* | *:\*) continue ;; esac
        supervisor_ids="$supervisor_ids $id" supervisor_names="$supervisor_names $m_program"
    done
    supervisor_client=$(command -v supervisorctl) supervisor_python=''
    { read -r supervisor_python _ <"$supervisor_client"; } 2>/dev/null
    case $supervisor_ids:$supervisor_python in
        \ *\ *:\#!/*/python*)
            ks_ask_for_all "$supervisor_ids" "${supervisor_python#??}" -c "$supervisor_forks" "$supervisor_names" \
                ${m_config:+-c} ${m_config:+"$m_config"} stop
            ;;
        *) for supervisor_id in $supervisor_ids; do ks_load "$supervisor_id" && supervisor_ctl ks_ask stop "$m_program"; done ;;
    esac
}

# Root must import nothing from the current folder. If the module is not where the script has it, the
# script itself is run. The indentation is a tab, because leading spaces are stripped from what is sent.
supervisor_forks='import sys
sys.path = [folder for folder in sys.path if folder]
import os
try:
	from supervisor.supervisorctl import main
except ImportError:
	main = lambda words: os.execvp("supervisorctl", ["supervisorctl"] + words)
names, words = sys.argv[1].split(), sys.argv[2:]
for name in names:
	if not os.fork():
		sys.exit(main(words + [name]))
for name in names:
	os.wait()'

# `start` returns only after the program's startsecs, which may be longer than a resume waits.
supervisor_start() { supervisor_ctl ks_ask start "$m_program"; }

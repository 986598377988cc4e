# shellcheck shell=sh disable=SC2034,SC2154
# Plain processes, found by their command line. Nothing manages them, so the driver does the
# signalling, and the only hold is on a restart loop (lib/restarters.sh).
#
# Reads: m_user, m_pidfile, m_start and m_environment. Sets: state, why, fault and unnoted.

process_probe() {
    for process_id; do
        ks_load "$process_id"
        ks_set state down
        ks_get uid
        [ -z "$m_user" ] || [ -n "$ks_value" ] || ks_account "$m_user" ||
            { ks_set state missing && ks_set why "no user $m_user on this server"; }
    done
}

# Sets process_main and process_uid. Of several copies, one that is not root's is the safer to restart,
# unless the pidfile names another.
process_choose_main() {
    process_main='' process_uid=''
    ks_get mains
    for process_copy in $ks_value; do
        if [ -z "$process_main" ] || [ "$process_uid" = 0 ] || [ "${process_copy%/*}" = "$ks_listed" ]; then
            process_main=${process_copy%/*} process_uid=${process_copy#*/}
        fi
        [ "$process_main" != "$ks_listed" ] || break
    done
}

process_note() {
    ks_read_pidfile
    process_choose_main
    ks_set unnoted 1
    [ -n "$process_main" ] || return 0
    ks_folder_of "$process_main"
    [ -z "$ks_value" ] || ks_set unnoted ''
    ks_set process_owner "$process_uid"
    ks_set process_home "$ks_value"
    ks_fact ran "$process_uid" "$ks_value"
    [ "$m_environment" = plain ] || ks_save_environment "$process_main"
}

process_ahead() {
    ks_get process_home
    ks_require test "$ks_proc/$process_main/cwd" -ef "$ks_value" && ks_keep_ahead process_owner process_home started_at
}

process_finish() {
    for process_id; do
        ks_load "$process_id"
        ks_get process_owner && process_uid=$ks_value
        ks_get process_home
        ks_link_environment "$process_uid" "$ks_value"
    done
}

# The oldest fact is of the daemon as it ran before the halt.
process_recall() {
    process_uid='' process_folder=''
    ks_each_fact ran process_read_fact
}

process_read_fact() { [ -n "$process_folder" ] || process_uid=${1-} process_folder=${2-}; }

process_start() {
    if [ -z "$m_start" ]; then
        ks_set fault 'start by hand (it has no start command), then resume again'
        return
    fi
    process_recall
    process_launcher=ks_relaunch
    [ "$m_environment" != plain ] || process_launcher=ks_launch
    ks_set process_launched "$process_launcher"
    if [ -z "$process_uid$m_user" ] && ks_is_root; then
        ks_set fault 'start by hand: the note of its user is lost; or resume from the controller that halted it'
    elif ! process_error=$("$process_launcher" "${m_user:-$process_uid}" "${process_folder:-/}" "$m_start" 2>&1); then
        ks_set fault "cannot run its start command: $process_error"
    fi
    ks_set why 'nothing matches its pattern after its start command'
}

# A start through sudo, or in a tmux server that is already up, drops variables. One of them may be DRY_RUN.
process_check() {
    ks_get process_launched
    [ "$ks_value" = ks_relaunch ] || return 0
    ks_read_pidfile
    process_choose_main
    process_recall
    [ -n "$process_main" ] && ks_count_lost_variables "${m_user:-$process_uid}" "${process_folder:-/}" "$process_main" || return 0
    # shellcheck disable=SC2086
    kill -KILL $pids 2>/dev/null
    ks_set fault "its start command dropped $ks_value of its environment variables, so it was stopped again; make \`start\` pass them on, or set \`environment: plain\`"
}

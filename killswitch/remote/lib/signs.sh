# shellcheck shell=sh disable=SC2034,SC2154
# Whether a daemon's work may go on elsewhere. Halts, surveys and drills all ask ks_doubt before they
# call a daemon stopped. A sign that proves whose a process is gets it stopped; any other is only named.
#
# Reads: what lib/signs.awk wrote, the fields mark, run, command, account, folder, detached and doubt that a
# manager may set, and history/KEY.seen.
# Sets: ks_doubt and ks_doubt_status, and each daemon's prints, account, folder, program and matched.

# Sets ks_signs to the rule's columns CLEANUP, LISTED, ACCOUNT, PRINTS and MARK.
ks_ask_for_signs() {
    ks_findings parent
    [ -z "$ks_value" ] || ks_rules=${ks_rules}parents$ks_tab$id$ks_tab${ks_value# }$ks_nl
    ks_get cleanup && ks_signs=$ks_value$ks_tab
    ks_read_pidfile && ks_signs=$ks_signs$ks_listed$ks_tab
    if [ -z "$m_leftovers" ] && { [ "$state" = down ] || [ -n "$ks_thorough" ]; }; then
        ks_get command
        [ -z "$ks_value" ] || ks_rules=${ks_rules}command$ks_tab$id$ks_tab$ks_value$ks_nl
        ks_find_account && ks_signs=$ks_signs$ks_value$ks_tab
        ks_get prints
        [ "$manager" = process ] || ks_signs=$ks_signs$ks_value
    else
        ks_signs=$ks_signs$ks_tab
    fi
    ks_get mark && ks_signs=$ks_signs$ks_tab$ks_value
}

ks_read_pidfile() {
    ks_listed=
    [ -f "$m_pidfile" ] || return 0
    { read -r ks_listed _ <"$m_pidfile"; } 2>/dev/null
    ks_listed=${ks_listed%%[!0-9]*}
    [ "${ks_listed:-0}" -gt 1 ] 2>/dev/null || ks_listed=
}

# Sets ks_value to the uid that the current daemon runs as. Root runs too much to tell anything by it.
ks_find_account() {
    ks_get account
    : "${ks_value:=$m_user}"
    case $ks_value in *[!0-9]*) if ks_account "$ks_value"; then ks_value=$ks_login_uid; else ks_value=''; fi ;; esac
    [ "$ks_value" != 0 ] || ks_value=
}

# Takes over the copies that carry the manager's mark, and succeeds if there were any.
ks_adopt_marked() {
    ks_adopted=
    ks_each ks_adopt_carriers
    [ -n "$ks_adopted" ]
}

ks_adopt_carriers() {
    ks_get carriers
    for ks_carrier in $ks_value; do
        ! ks_can claims || ks_verb_on claims "$ks_carrier" || continue
        ks_put known "$known m$ks_carrier"
        ks_adopted=1
    done
}

# Learns what the daemon looks like while it runs, so that its copies can be told once it is gone.
ks_describe() {
    ks_get hit
    [ -z "$ks_value" ] || ks_put matched "$m_match"
    ks_get worker
    [ -n "$pids" ] && [ -n "$ks_value" ] || return 0
    ks_worker=${ks_value%/*}
    ks_put account "${ks_value#*/}"
    ks_folder_of "$ks_worker" && ks_put folder "${ks_value%%"$ks_nl"*}"
    [ -z "$m_pidfile" ] || ks_put program "$(readlink "$ks_proc/$ks_worker/exe" 2>/dev/null)"
    ks_get new_prints && ks_put prints "$ks_value"
    ks_put described 1
    ks_put new_description 1
}

ks_join_description() {
    ks_description=
    for ks_field in account prints matched folder program run; do ks_get "$ks_field" && ks_description=$ks_description$ks_value$ks_nl; done
}

ks_remember_description() {
    ks_get described
    [ -n "$ks_value" ] || return 0
    ks_put described ''
    ks_join_description
    ks_replace "$ks_dir/history/$key.seen" "$ks_description" && return
    # On a full disk, what leads to copies and leftovers goes into file names.
    for ks_field in account prints folder; do
        ks_get "$ks_field" && ks_fill "$ks_value" / : && ks_fill "$ks_value" ' ' ,
        [ -z "$ks_value" ] || ks_keep_finding seen "$ks_field=$ks_value"
    done
    ! ks_is_matched || ks_keep_finding seen "matched=${#m_match}"
}

ks_recall_description() {
    ks_findings seen
    for ks_word in $ks_value; do
        ks_fill "${ks_word#*=}" : / && ks_fill "$ks_value" , ' '
        [ "$ks_word" != "matched=${#m_match}" ] || ks_put matched "$m_match"
        case ${ks_word%%=*} in account | prints | folder) ks_put "${ks_word%%=*}" "$ks_value" ;; esac
    done
    ks_was_ever_seen || return 0
    for ks_field in account prints matched folder program run; do
        IFS= read -r ks_stored && ks_put "$ks_field" "$ks_stored"
    done <"$ks_dir/history/$key.seen"
}

ks_was_ever_seen() { ks_is_ours "$ks_dir/history/$key.seen"; }

# A pattern that has found something says what the daemon's work is.
ks_is_matched() {
    ks_get matched
    [ -n "$m_match" ] && [ "$ks_value" = "$m_match" ]
}

# Notes that the daemon's work is out of sight. That shows only while it runs, so it is kept for later runs.
ks_find_hidden_work() {
    ks_get handoff && ks_hidden=${ks_value:+client-$ks_value}
    ks_get detached
    if [ -n "$ks_value" ] && [ -z "$pids$ks_blind" ] && [ ! -e "$ks_dir/undo/$key.procs" ]; then
        ks_get containers && ks_inside=$ks_value
        ks_get members
        [ -n "$ks_inside$ks_value" ] || { [ "$state" = down ] && [ -z "$ks_multiplexers" ]; } || ks_hidden=empty
    fi
    ! ks_is_idle || : "${ks_hidden:=empty}"
    [ -z "$ks_hidden" ] || ks_keep_finding hidden "$ks_hidden"
}

# Its command has run something, and all that is left of it is a `sleep infinity` or the like.
ks_is_idle() {
    ks_get idle && [ -n "$ks_value" ] && ks_get containers && [ -z "$ks_value" ] || return 1
    ks_get command
    case /${ks_value%% *} in / | */sleep | */tail) return 1 ;; esac
}

# Sets ks_doubt, if the current daemon may still be at work though none of its processes is left.
ks_doubt() {
    ks_doubt_status=failed
    ks_get broken && ks_doubt=$ks_value
    for ks_sign in above hidden guarded restarter manager pidfile sessions copies leftovers; do
        [ -z "$ks_doubt" ] || return 0
        [ "$ks_sign" != manager ] || { ks_doubt_status=unknown && ! ks_in "$id" "$ks_protected"; } || return 0
        "ks_doubt_$ks_sign"
    done
}

ks_doubt_above() {
    ks_get above
    # A drill says why such an account is refused.
    [ -z "$ks_value" ] || [ "$whole_user$ks_thorough" = u1 ] || ks_doubt="pid $ks_value matches, but this command runs under it; halt from another login"
}

ks_doubt_guarded() {
    ks_get guarded
    [ -n "$ks_value" ] || return 0
    ks_guard_pid=${ks_value%/*}
    ks_name_of "${ks_value#*/}" && ks_guard=$ks_value
    if [ -n "$pids$was" ] || ks_was_seen_running; then
        ks_remark_once "pid $ks_guard_pid matches too, but is protected as $ks_guard"
    else
        ks_doubt="its only match, pid $ks_guard_pid, is protected as $ks_guard and still runs; narrow one of the two"
    fi
}

ks_doubt_hidden() {
    ! ks_is_matched || return 0
    ks_remedy="add \`match\` for what it runs"
    [ -z "$m_match" ] || ks_remedy="its \`match\` has found nothing, so correct that"
    ks_findings hidden
    for ks_hidden in $ks_value; do
        case $ks_hidden:$m_no_process:$m_leftovers in
            empty::*) [ -n "$ks_doubt" ] || ks_doubt="the unit has no process of its own, so what it started may still run; $ks_remedy, or set \`no_process: true\` if there is none" ;;
            client-*:) ks_doubt="it is only a client of ${ks_hidden#*-}, and the work may go on there; $ks_remedy, or declare that apart and set \`leftovers: ignore\`" ;;
            container*:) ! ks_may_run_container "$ks_hidden" || ks_doubt_container ;;
        esac
    done
}

ks_doubt_container() {
    ks_get engine_trouble
    ks_doubt=${ks_value:-"cannot tell which container it runs; give that a --name, or declare it under \`docker\` and set \`leftovers: ignore\`"}
}

ks_doubt_manager() { ks_get doubt && ks_doubt=$ks_value; }

# ks_name_processes FIELD [TEST] sets ks_named to those of a list that pass the test, in which ks_pid is
# set. A process that another lane is stopping has a step of its own, and so has a restart loop.
ks_name_processes() {
    ks_named='' ks_count=0
    ks_get "$1"
    for ks_process in $ks_value; do
        ks_pid=${ks_process%%:*}
        "${2:-true}" || continue
        ! ks_is_known_restarter "${ks_process%%/*}" || continue
        ! grep -qsw -- "${ks_process%%/*}" "$ks_dir/undo"/*.procs || continue
        ks_count=$((ks_count + 1)) ks_process=${ks_process#*/}
        [ "$ks_count" -gt 5 ] || ks_named="${ks_named:+$ks_named, }pid $ks_pid (${ks_process%+})"
    done
    [ "$ks_count" -le 5 ] || ks_named="$ks_named and more"
    [ -n "$ks_named" ]
}

ks_is_known_restarter() {
    set -- "$ks_dir/undo"/*".fact.restarter$ks_tab$1$ks_tab."
    [ -e "$1" ]
}

ks_doubt_pidfile() {
    if ks_name_processes pidfile ks_may_be_listed; then
        ks_doubt="its pidfile leads to $ks_named, which does not match and was left alone; correct \`match\`, or remove the file"
    elif ks_name_processes pidfile; then
        ks_remark_once "its pidfile is stale: $ks_named was left alone"
    fi
}

# A pidfile is stale if it is older than the process. Once the pattern has found the daemon, another
# program is a stranger too. The session of a pid that has ended is stale only across a boot.
ks_may_be_listed() {
    ks_get program
    if [ -n "$ks_value" ] && { [ -n "$pids$was" ] || ks_was_seen_running; }; then
        # shellcheck disable=SC3013
        [ "$ks_proc/$ks_pid/exe" -ef "$ks_value" ] || return 1
    fi
    ks_read_pidfile
    ks_start_of "$ks_listed"
    ks_is_written_since "$m_pidfile" "$((${ks_value:-0} - 300))"
}

# ks_is_written_since FILE HUNDREDTHS-SINCE-THE-BOOT. It succeeds too if that cannot be told.
ks_is_written_since() {
    ks_written=$({ stat -L -c %Y -- "$1" || stat -L -f %m -- "$1"; } 2>/dev/null)
    [ "$ks_table" = proc ] && [ -n "$ks_written" ] || return 0
    ks_now
    [ "$ks_written" -ge "$(($(date +%s) - (ks_clock - $2) / 100))" ]
}

ks_doubt_sessions() {
    [ -z "$m_leftovers" ] && ! ks_is_matched && ks_name_processes panes || return 0
    ks_doubt="its tmux or screen server has other sessions, so $ks_named was left alone; add \`match\` for what is its own"
}

ks_doubt_copies() {
    ks_name_processes copies ks_is_copy || return 0
    ks_doubt="$ks_named runs its command outside $manager, and was left alone; end that, or add \`match\` to stop such copies"
}

# The scanner adds a + where the command alone says too little.
ks_is_copy() {
    case $ks_process in *+) ks_is_in_its_folder ;; esac
}

ks_is_in_its_folder() {
    ks_get folder
    # shellcheck disable=SC3013
    [ "$ks_proc/$ks_pid/cwd" -ef "${ks_value:-/}" ]
}

ks_is_near() { [ -n "$ks_own_folder" ] && ks_is_in_its_folder; }

# An agent runs whatever it likes, so all that its user has left counts. Other daemons often share a user
# with unrelated work, so only what lies in the daemon's own folder does.
ks_doubt_leftovers() {
    ks_find_account
    [ -z "$m_leftovers" ] && [ -n "$ks_value" ] && ks_account "$ks_value" || return 0
    ks_get folder && ks_own_folder=$ks_value
    case $ks_own_folder in / | "$ks_home") ks_own_folder= ;; esac
    ks_test=ks_is_near
    [ "$role" != agent ] || ks_test=true
    ks_name_processes leftovers "$ks_test"
    ks_name_scheduled
    if [ -n "$ks_named" ]; then
        ks_doubt="its user ${ks_login:-$ks_login_uid} still has $ks_named, which it may have left; end that, or set \`leftovers: ignore\`"
    elif ks_name_processes leftovers; then
        ks_remark_once "its user also runs $ks_named"
    fi
}

# Adds the user's crontab, at jobs and transient timers to ks_named.
ks_name_scheduled() {
    [ "$role" = agent ] || [ -n "$ks_own_folder" ] || return 0
    ks_said=$({
        cat "/var/spool/cron/crontabs/$ks_login" || cat "/var/spool/cron/$ks_login" || cat "/var/spool/cron/tabs/$ks_login" ||
            { [ -n "$ks_login" ] && ks_has crontab && ks_as "$ks_login" crontab -l; }
    } 2>/dev/null)
    ks_jobs=0
    ks_read_lines ks_count_cron_job
    [ "$ks_jobs" = 0 ] || ks_named="${ks_named:+$ks_named, }$ks_jobs of the lines in its crontab"
    [ "$role" = agent ] || return 0
    for ks_file in "/run/user/$ks_login_uid/systemd/transient"/*.timer; do
        [ ! -e "$ks_file" ] || ks_named="${ks_named:+$ks_named, }${ks_file##*/}"
    done
    [ ! -d /var/spool/cron/atjobs ] ||
        [ -z "$(find /var/spool/cron/atjobs -type f -name '[a-z=]*' -user "$ks_login_uid" 2>/dev/null)" ] ||
        ks_named="${ks_named:+$ks_named, }a job in atq"
}

ks_count_cron_job() {
    case $role:$ks_row in agent:* | *"$ks_own_folder"*) ;; *) return 0 ;; esac
    case $1 in [0-9*@]*) ks_jobs=$((ks_jobs + 1)) ;; esac
}

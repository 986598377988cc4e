# shellcheck shell=sh disable=SC2034,SC2154
# Everything that runs as one user. The scanner finds the processes and the driver signals them. The holds
# are on the user's network, crontab, at jobs and systemd manager.
#
# Reads: m_user, m_network and m_start. Sets: state, why, held, doubt, refused, fault and unstarted.

account_drop_in=zzz-killswitch-account.conf
account_at_folders='/var/spool/cron/atjobs /var/spool/at /var/spool/atd'

account_root() { ks_call_as '' "$@"; }

account_probe() {
    ks_begin_probe
    ks_set doubt ''
    ks_account "$m_user" || { ks_state missing "no user $m_user on this server" && return; }
    account_uid=$ks_login_uid account_name=$ks_login
    account_table=killswitch_$account_uid account_unit=user@$account_uid.service
    account_saved=$ks_dir/saved/$key.crontab account_kept=$ks_dir/history/$key.crontab
    ks_state down
    if [ -n "${account_before-}" ]; then
        account_read_start
    elif [ -z "$pids" ] && { [ -n "${account_probed-}" ] || ! ks_is_acting; } && ks_is_held; then
        account_read_holds
    fi
    account_probed=1
}

account_read_holds() {
    if ! ks_is_root; then
        ks_set doubt 'only root can read its holds; set sudo: true'
    elif account_has_crontab; then
        ks_set doubt 'it has a crontab; halt again'
    elif [ -n "$(account_at_jobs -perm -100)" ]; then
        ks_set doubt 'it has an at job; halt again'
    elif account_is_cut; then
        ks_hold_loosely
    elif ks_was_noted cut; then
        ks_set doubt "the firewall rules that cut its network are gone (nftables table $account_table); halt again"
    fi
}

account_has_crontab() { [ -n "$account_name" ] && ks_has crontab && account_root crontab -u "$account_name" -l; }

account_at_jobs() {
    # shellcheck disable=SC2086
    find $account_at_folders -maxdepth 1 -type f -name '[A-Za-z]?????????????' -user "$account_uid" "$@" 2>/dev/null
}

account_is_cut() {
    ks_has nft && account_root nft list table inet "$account_table" || return 1
    case $ks_said in *dormant*) return 1 ;; *'hook output'*'reject with tcp reset'*reject*) return 0 ;; esac
    return 1
}

account_note() {
    [ "$state" != missing ] || return 0
    ks_is_root || { ks_set refused 'only root may stop and hold an account; set sudo: true' && return; }
    case $account_uid in
        0) ks_set refused 'it is root; declare its daemons one by one' ;;
        "${SUDO_UID-}") ks_set refused 'killswitch logs in as this user; give the bots a user of their own' ;;
        *) ! ks_find_protected account_is_shared || ks_set refused "protected $ks_guard runs as this user; give that a user of its own" ;;
    esac
}

account_is_shared() { [ -n "$m_user" ] && ks_account "$m_user" && [ "$ks_login_uid" = "$account_uid" ]; }

# A plain drop would only queue the orders, and deliver them later.
account_cut() {
    account_root nft "add table inet $account_table
        add chain inet $account_table output { type filter hook output priority -150; }
        flush chain inet $account_table output
        add rule inet $account_table output meta skuid $account_uid meta l4proto tcp reject with tcp reset
        add rule inet $account_table output meta skuid $account_uid reject"
}

# An installed helper calls this at each boot, and when the firewall has been loaded anew.
account_boot() {
    ks_was_noted cut && ks_account "$m_user" || return 0
    account_uid=$ks_login_uid account_table=killswitch_$ks_login_uid
    account_cut
}

account_isolate() {
    if [ "$m_network" = keep ]; then
        ks_remark_once 'its network is kept'
    elif ! ks_has nft; then
        ks_remark_once 'its network was not cut: no nftables on this server'
    elif account_cut; then
        ks_fact_once cut yes
        ks_remark_once 'its network is cut'
    else
        ks_remark_once "its network was not cut: ${ks_said%%"$ks_nl"*}"
    fi
    ks_was_noted listed || account_list
}

# What runs now, for the resume. Only the first halt sees that.
account_list() {
    ks_fact listed
    account_count=0
    for account_tree in $trees; do
        { read -r account_program <"$ks_proc/${account_tree%%/*}/comm"; } 2>/dev/null || continue
        [ "$account_program" = systemd ] || [ $((account_count += 1)) -gt 20 ] || ks_fact process "$account_program"
    done
    [ -S "/run/user/$account_uid/systemd/private" ] && account_units || return 0
    ks_fact manager
    ks_read_lines account_note_unit
}

account_systemctl() { ks_call env "XDG_RUNTIME_DIR=/run/user/$account_uid" systemctl --user --no-pager "$@"; }

account_units() { account_systemctl list-units --all --plain --no-legend --full --type=service,timer,socket,path; }

# UNIT LOAD ACTIVE. Some versions put a mark before a failed unit.
account_note_unit() {
    case $1 in *.*) ;; *) shift ;; esac
    case ${2-}:${3-} in
        loaded:inactive | loaded:failed) ks_fact idle "$1" ;;
        loaded:*) ks_fact unit "$1" ;;
    esac
}

account_hold() {
    account_hold_crontab
    for account_job in $(account_at_jobs -perm -100); do
        ks_fact at "$account_job"
        # atd passes over a job that is not executable.
        chmod u-x "$account_job" && ks_remark_once 'its at jobs are held'
    done
    [ ! -d /run/systemd/system ] || account_hold_manager
}

account_hold_crontab() {
    account_has_crontab || return 0
    account_draft=$account_saved.$$
    # crontab does not notice that the disk is full.
    if ! (umask 077 && set -C && crontab -u "$account_name" -l >"$account_draft" && [ "$(cat "$account_draft")" = "$ks_said" ]) 2>/dev/null; then
        rm -f -- "$account_draft"
        ! account_has_crontab || ks_set fault "its crontab stays, as it cannot be saved in $ks_dir/saved; free some space and halt again"
        return
    fi
    # One that was installed during the halt is the one to bring back.
    [ ! -e "$account_saved" ] || cmp -s "$account_saved" "$account_draft" || { mv -f -- "$account_saved" "$account_kept" && ks_fact replaced; }
    mv -f -- "$account_draft" "$account_saved" && ks_fact crontab && sync "$account_saved" 2>/dev/null
    [ -e "$account_saved" ] && account_root crontab -u "$account_name" -r && ks_remark_once 'its crontab is held'
}

# account_write FOLDER CONDITION
account_write() { mkdir -p -- "$1" && printf '%s\n' '[Unit]' "$2" >"$1/$account_drop_in"; } 2>/dev/null

account_remove() {
    for account_folder; do rm -f -- "$account_folder/$account_drop_in" && rmdir -- "$account_folder"; done 2>/dev/null
}

account_hold_manager() {
    if [ ! -s "/etc/systemd/system/$account_unit.d/$account_drop_in" ]; then
        { account_write "/etc/systemd/system/$account_unit.d" 'ConditionPathExists=!/' && account_root systemctl daemon-reload; } ||
            ks_set fault "its systemd manager is not held: cannot write or load /etc/systemd/system/$account_unit.d"
    fi
    account_root systemctl stop --no-block "$account_unit"
}

account_release() {
    account_probe
    [ "$state" != missing ] || return 0
    account_lost=
    ks_has nft && account_root nft list table inet "$account_table" && ! account_root nft delete table inet "$account_table" &&
        ks_gist && ks_set fault "its network is still cut: $ks_gist"
    [ ! -e "$account_saved" ] || account_restore_crontab
    ! ks_recall replaced || account_lose "an earlier crontab (kept as $account_kept)"
    ks_each_fact at account_restore_job
    [ ! -d /run/systemd/system ] || account_release_manager
    [ -n "$m_start" ] || ks_each_fact process account_lose
    [ -z "$account_lost" ] || ks_remark "not brought back: $account_lost"
}

account_lose() { account_lost=${account_lost:+$account_lost, }$1; }

account_restore_crontab() {
    if account_has_crontab; then
        [ "$ks_said" != "$(cat "$account_saved")" ] || return 0
    elif [ -z "$forget" ]; then
        crontab -u "$account_name" - <"$account_saved" >/dev/null 2>&1 || ks_set fault "cannot install its crontab from $account_saved"
        return
    fi
    mv -f -- "$account_saved" "$account_kept" || ks_set fault "cannot keep its old crontab as $account_kept"
    account_lose "its old crontab (kept as $account_kept)"
}

# A job's name ends with its time, in minutes.
account_restore_job() {
    [ -f "$1" ] && ks_in "${1%/*}" "$account_at_folders" || return 0
    account_minute=${1##*/??????}
    case $account_minute in '' | *[!0-9a-f]*) return 0 ;; esac
    if [ -n "$forget" ] || { [ -n "$ks_skip_missed" ] && [ $((0x$account_minute * 60)) -le "$(date +%s)" ]; }; then
        mv -f -- "$1" "$ks_dir/history/$key.at.${1##*/}" && account_lose "an at job (kept as $ks_dir/history/$key.at.${1##*/})"
        return
    fi
    { chmod u+x "$1" && touch "${1%/*}"; } || ks_set fault "cannot release the at job $1"
    read -r account_pid </run/atd.pid && read -r account_program <"$ks_proc/$account_pid/comm" &&
        [ "$account_program" = atd ] && kill -HUP "$account_pid"
} 2>/dev/null

# A manager starts all that is enabled, so the units that were not running are kept out of that start.
account_release_manager() {
    account_remove "/etc/systemd/system/$account_unit.d"
    account_root systemctl daemon-reload || { ks_gist && ks_set fault "cannot reload systemd: $ks_gist"; }
    [ -z "$forget" ] && ks_recall manager || return 0
    account_drop_in=zzz-killswitch-$account_uid.conf
    ks_each_fact idle account_keep_idle
    account_root systemctl reset-failed "$account_unit"
    account_root systemctl start "$account_unit" || { ks_gist && ks_set fault "its systemd manager did not start: $ks_gist"; }
    account_systemctl start default.target
    account_remove /run/systemd/user/*.d
    account_systemctl daemon-reload
    ks_each_fact unit account_restore_unit
}

account_keep_idle() { case $1 in */*) ;; *) account_write "/run/systemd/user/$1.d" "ConditionUser=!$account_uid" ;; esac }

account_restore_unit() { account_systemctl start -- "$1" || account_lose "$1"; }

account_start() {
    [ -n "$m_start" ] || { ks_set unstarted 1 && return; }
    account_before="- $pids"
    # A second resume must not start a second copy.
    ks_findings started
    for account_pid in $ks_value; do
        ! ks_in "$account_pid" "$pids" || { account_before=- && return; }
    done
    account_home=$ks_home
    [ -d "$account_home" ] || account_home=/
    account_error=$(ks_launch "$m_user" "$account_home" "$m_start" 2>&1) || ks_set fault "cannot run its start command: $account_error"
}

account_read_start() {
    ks_state down 'nothing new runs as its user after its start command'
    for account_pid in $pids; do
        { ! ks_in "$account_pid" "$account_before" && kill -0 "$account_pid" 2>/dev/null; } || continue
        ks_state up
        ks_keep_finding started "$account_pid"
        return
    done
}

# shellcheck shell=sh disable=SC2034,SC2154
# The `rehearse` verb of the commonest managers, kept out of the script that every halt sends.
#
# Reads: the managers' fields. Sets nothing that another file reads.

# ks_vet_command TEXT sets ks_obstacle if the text cannot run. Only a plain first word is looked up.
ks_vet_command() {
    ks_obstacle='' ks_program=${1%%[ "$ks_tab$ks_nl"]*}
    if ! printf '%s\n' "$1" | sh -n 2>/dev/null; then
        ks_obstacle='is not valid shell'
        return
    fi
    case $ks_program in
        '' | *[!A-Za-z0-9_./+-]*) ;;
        /*) [ -f "$ks_program" ] && [ -x "$ks_program" ] || ks_obstacle="runs $ks_program, which is no program here" ;;
        */*) ;;
        *) ks_has "$ks_program" || ks_obstacle="runs $ks_program, which is not on this login's PATH" ;;
    esac
}

ks_rehearse_start() {
    ks_vet_command "$m_start"
    if [ -z "$m_start" ]; then
        ks_caution "no way to resume it; give it a \`start\` command"
    elif [ -n "$ks_obstacle" ]; then
        ks_caution "no way to resume it: \`start\` $ks_obstacle; correct that"
    fi
}

process_rehearse() {
    ks_findings restarter && ks_text=$ks_value
    ks_findings cron
    [ -z "$ks_text$ks_value$m_scheduled" ] || return 0
    ks_rehearse_start
    process_choose_main
    [ -n "$process_main" ] && [ "$m_environment" != plain ] || return 0
    ks_saved=$ks_proc/$process_main/environ
    ks_work_on_environment links '' '' >/dev/null ||
        ks_caution "its environment cannot be read, so a resume would start it without; set its variables in \`start\`, and \`environment: plain\`"
}

account_rehearse() {
    if [ "$m_network" = keep ]; then
        ks_remark 'its network would be kept'
    elif ! ks_has nft; then
        ks_caution 'its network would not be cut; install nftables'
    elif ! account_root nft list tables; then
        ks_gist && ks_caution "its network would not be cut: $ks_gist; make nft work for root"
    fi
    ! account_has_crontab || ks_remark 'a halt would hold its crontab'
    [ -z "$m_start" ] || ks_rehearse_start
}

command_rehearse() {
    ks_vet_command "$m_stop"
    [ -z "$ks_obstacle" ] || ks_flaw "\`stop\` $ks_obstacle; correct that"
    ks_vet_command "$m_kill"
    [ -z "$ks_obstacle" ] || ks_flaw "\`kill\` $ks_obstacle; correct that"
    ks_rehearse_start
    ks_remark "\`stop\` was not run"
}

systemd_rehearse() {
    if [ -z "$m_user" ] && ! ks_is_root; then
        ks_flaw 'only root may stop and hold a system unit; set sudo: true'
        return
    fi
    systemd_folders
    ! systemd_is_set || return 0
    systemd_rehearse_siblings
    ks_find_obstacle "$systemd_lasting/$m_unit.d" "$m_user"
    [ -z "$ks_obstacle" ] || ks_flaw "cannot hold it: $ks_obstacle"
    systemd_call "$m_unit" show -p LoadState,RefuseManualStart,Transient,DropInPaths ||
        { ks_flaw "cannot read its settings: $systemd_said; drill again" && return; }
    systemd_block=$ks_nl$systemd_said
    systemd_rehearse_setting RefuseManualStart=yes 'no way to resume it; remove RefuseManualStart'
    systemd_rehearse_setting Transient=yes 'no way to resume it: it is gone once it stops; give it a unit file'
    systemd_rehearse_setting LoadState=masked 'no way to resume it: it is masked; unmask it'
    systemd_rehearse_drop_ins
}

systemd_rehearse_siblings() {
    case $set_id:$m_unit in :*@*) ;; *) return 0 ;; esac
    systemd_call "${m_unit%%@*}@*.service" list-units --plain --no-legend --full --state=active ||
        { ks_flaw "cannot list the other instances: $systemd_said; drill again" && return; }
    systemd_found=
    ks_read_lines systemd_read_match "$systemd_said"
    for systemd_unit in $systemd_found; do ks_rehearse_sibling "$systemd_unit" "${m_unit%%@*}@*"; done
}

supervisor_rehearse() {
    case $set_id:$m_set:$m_program in ::*:*) ks_read_lines supervisor_rehearse_sibling "$supervisor_listing" ;; esac
}

supervisor_rehearse_sibling() {
    [ "${1%%:*} ${2-}" != "${m_program%%:*} RUNNING" ] || ks_rehearse_sibling "$1" "${m_program%%:*}:*"
}

# ks_rehearse_sibling NAME SET. A set of another level is not expanded here, so its pattern is tried.
ks_rehearse_sibling() {
    set -f
    for ks_word in $declared $declared_sets; do
        # shellcheck disable=SC2254
        case $1 in "$ks_word" | $ks_word) set +f && return ;; esac
    done
    set +f
    for ks_other in $ks_daemons; do
        eval "ks_word=\${member_$ks_other-}"
        [ "$ks_word" != "$1" ] || return 0
    done
    ks_caution "its sibling $1 runs, and no halt would stop it; declare that, or the set $2"
}

systemd_rehearse_setting() {
    systemd_field "${1%=*}"
    [ "$systemd_value" != "${1#*=}" ] || ks_caution "$2"
}

# Drop-ins apply in the order of their names, and an empty condition clears those before it.
systemd_rehearse_drop_ins() {
    systemd_list_field DropInPaths
    set -f
    for systemd_path in $systemd_value; do
        printf '%s\n' "${systemd_path##*/}" "$systemd_drop_in" | LC_ALL=C sort -c 2>/dev/null && continue
        ! grep -Eq '^[[:space:]]*Condition[A-Za-z]*[[:space:]]*=[[:space:]]*$' "$systemd_path" ||
            ks_caution "can restart: $systemd_path would cancel the hold; rename it to sort before $systemd_drop_in"
    done
    set +f
}

# shellcheck shell=sh disable=SC2154
# What runs on this server. It only reads. Each answer goes back whole, for the controller to parse.

# ks_list MANAGER USER COMMAND...
ks_list() {
    ks_manager=$1 ks_owner=$2
    shift 2
    ks_answer=$(ks_as "$ks_owner" env LC_ALL=C SYSTEMD_COLORS=0 "$@" 2>&1)
    ks_emit listing "$ks_manager" "$ks_owner" "$?" "$ks_answer"
}

ks_list_units() {
    set -- list-units --type=service --state=active,activating,reloading --no-legend --no-pager --plain --full
    ks_list systemd '' systemctl "$@"
    for ks_runtime in /run/user/*; do
        [ -S "$ks_runtime/systemd/private" ] || continue
        ks_account "${ks_runtime##*/}"
        ks_list systemd "${ks_login:-$ks_login_uid}" "XDG_RUNTIME_DIR=$ks_runtime" systemctl --user "$@"
    done
}

# NSpid has a second number for a process in a container. Arguments are parted by the byte 037.
ks_list_process() {
    ks_arguments=$(tr '\0' '\037' <"$1/cmdline")
    [ -n "$ks_arguments" ] || return 0
    ks_parent='' ks_owner='' ks_nested='' ks_cgroups=''
    while read -r ks_label ks_first ks_rest; do
        case $ks_label in
            PPid:) ks_parent=$ks_first ;;
            Uid:) ks_owner=$ks_first ;;
            NSpid:) ks_nested=$ks_rest && break ;;
        esac
    done <"$1/status"
    while read -r ks_cgroup; do ks_cgroups=$ks_cgroups$ks_cgroup/; done <"$1/cgroup"
    ks_in "$ks_owner" "$ks_owners" || ks_owners="$ks_owners $ks_owner"
    ks_emit process "${1##*/}" "$ks_parent" "$ks_owner" "$ks_nested" "$ks_cgroups" "$ks_arguments"
}

# What is still there a second later counts as long-running.
ks_list_processes() {
    if [ ! -r /proc/1/status ]; then
        ks_emit listing processes '' 1 'there is no /proc, or it hides other users from this login'
        return
    fi
    ks_owners=
    ks_emit caller "$$"
    for ks_folder in /proc/[0-9]*; do ks_list_process "$ks_folder"; done
    for ks_owner in $ks_owners; do ks_account "$ks_owner" && ks_emit account "$ks_owner" "$ks_login"; done
    # shellcheck disable=SC2012
    QUOTING_STYLE=literal ls -ln /proc/[0-9]*/exe /proc/[0-9]*/cwd | while read -r ks_link; do ks_emit link "$ks_link"; done
    sleep 1
    ks_emit lasting /proc/[0-9]*
}

ks_discover() {
    ks_list_processes 2>/dev/null
    if [ -d /run/systemd/system ]; then ks_list_units; fi
    if ks_has docker; then ks_list docker '' docker ps --format '{{.Names}}'; fi
    if ks_has podman; then ks_list podman '' podman ps --format '{{.Names}}'; fi
    if ks_has supervisorctl; then ks_list supervisor '' supervisorctl status; fi
}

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

ks_discover() {
    if [ -d /run/systemd/system ]; then ks_list_units; fi
    if ks_has docker; then ks_list docker '' docker ps --format '{{.Names}}'; fi
    if ks_has podman; then ks_list podman '' podman ps --format '{{.Names}}'; fi
    if ks_has supervisorctl; then ks_list supervisor '' supervisorctl status; fi
}

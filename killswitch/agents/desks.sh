# shellcheck shell=sh disable=SC2016,SC2034,SC2154
# Finds the gate folders on a server, and puts one request to each as the user who owns it.
# Root never works in such a folder itself: its user could redirect the writes, and could not undo them.

ks_gate_home=.local/state/killswitch/gate

# Runs as the folder's user. The gate notes there which Python it ran under.
ks_desk_script='
    cd / || exit
    python=python3
    if [ -O "$1/interpreter" ] && { read -r _ && read -r noted; } <"$1/interpreter" && [ -x "$noted" ]; then
        python=$noted
    fi
    export KILLSWITCH_GATE_DIR="$1"
    unset KILLSWITCH_DIR
    [ ! -d "$2" ] || export KILLSWITCH_DIR="$2"
    exec "$python" -m killswitch.session.desk
'

ks_owner() {
    # shellcheck disable=SC2012
    ls -ldn -- "$1" 2>/dev/null | awk '{ print $3; exit }'
}

ks_accounts() {
    if ! ks_is_root; then
        printf '%s\n' "$ks_uid"
        return
    fi
    { ks_within 5 getent passwd || dscl . -list /Users || cat /etc/passwd; } 2>/dev/null | cut -d: -f1
}

# ks_find_desks USER FOLDER. Either may be empty.
ks_find_desks() {
    if [ -n "$1$2" ]; then
        ks_who=${1:-$(ks_owner "$2")}
        if [ -z "$ks_who" ]; then
            ks_emit trouble "there is no folder $2; check --gate-dir"
        elif ks_account "$ks_who"; then
            ks_emit desk "${ks_login:-$ks_login_uid}" "${2:-$ks_home/$ks_gate_home}"
        else
            ks_emit trouble "there is no user $1; check --user"
        fi
        return
    fi
    ks_accounts | while IFS= read -r ks_who; do
        ks_account "$ks_who" || continue
        [ -d "$ks_home/$ks_gate_home" ] || continue
        [ "$(ks_owner "$ks_home/$ks_gate_home")" != "$ks_login_uid" ] ||
            ks_emit desk "${ks_login:-$ks_login_uid}" "$ks_home/$ks_gate_home"
    done
}

# ks_ask_desk USER FOLDER HALTS_DIR REQUEST. Short pieces, because ks_emit is slow on long text.
ks_ask_desk() {
    ks_emit asking
    printf '%s\n' "$4" | ks_as "$1" sh -c "$ks_desk_script" sh "$2" "$3" 2>&1 |
        tail -n 1 | fold -b -w 500 | head -n 20000 | while IFS= read -r ks_piece || [ -n "$ks_piece" ]; do
        ks_emit reply "$ks_piece"
    done
}

# shellcheck shell=sh disable=SC2034,SC2154
# Puts a helper and its units in place, removes them, and says whether they are as they were made.
#
# Reads: ks_dir, helper_path, helper_unit and helper_drop_in. Sets: ks_why, when a function fails.

ks_fail() {
    ks_why=$1
    return 1
}

ks_has_systemd() { [ -d /etc/systemd/system ] && ks_has systemctl; }

# Whoever could change what the helper runs or reads would be root. ks_check_folder PATH checks it and all above it.
ks_check_folder() {
    ks_path=$1 ks_sticky=7777
    while [ -n "$ks_path" ]; do
        if [ -e "$ks_path" ]; then
            [ -z "$(find -H "$ks_path" -prune \( ! -user 0 -o \( -perm -020 -o -perm -002 \) ! -perm "-$ks_sticky" \))" ] ||
                ks_fail "others than root can change $ks_path, and so what the helper does; chown it to root, and chmod go-w it" || return
            # Others may add to a sticky folder, which does no harm once the next one down is there.
            ks_sticky=1000
        fi
        ks_path=${ks_path%/*}
    done
}

ks_check_folders() {
    ks_is_root || ks_fail 'installing takes root; name a login that has it with --login' || return
    for ks_folder in "$helper_path" /usr/local/sbin /usr/local/bin "$ks_dir"/halts "$ks_dir"/undo "$ks_dir"/released \
        "$ks_dir"/history "$ks_dir"/saved "$ks_dir"/watch "$ks_dir"/lease "$ks_dir"/approvals "$ks_dir"/audit; do
        ks_check_folder "$ks_folder" || return
    done
}

# ks_put_file PATH MODE TEXT. The rename makes the change whole or not at all.
ks_put_file() {
    ks_draft=${1%/*}/.killswitch.$$
    if [ -f "$1" ] && [ -n "$(find "$1" -user 0 -perm "$2")" ] && [ "$(cat "$1" && echo .)" = "$3." ]; then return 0; fi
    ks_changed=1
    mkdir -p -- "${1%/*}" && printf %s "$3" >"$ks_draft" && chmod "$2" "$ks_draft" && { sync "$ks_draft" || :; } &&
        mv -f -- "$ks_draft" "$1" && return
    rm -f -- "$ks_draft"
    ks_fail "cannot write $1; check that its disk is writable and has room"
} 2>/dev/null

ks_wanted_link() { ks_link=${helper_unit%/*}/multi-user.target.wants/${helper_unit##*/}; }

ks_reload() { [ -z "$ks_changed" ] || [ ! -d /run/systemd/system ] || systemctl daemon-reload >/dev/null 2>&1 || :; }

# ks_install HELPER UNIT DROP-IN NEEDS-SSH-KEYGEN
ks_install() {
    umask 022
    ks_changed=
    ks_check_folders || return
    [ -z "$4" ] || ks_has ssh-keygen || ks_fail 'its helper could check no approval; install ssh-keygen there' || return
    mkdir -p -- "$ks_dir" 2>/dev/null || ks_fail "cannot make $ks_dir; choose another dir" || return
    ks_put_file "$helper_path" 755 "$1" || return
    ks_has_systemd || return 0
    ks_put_file "$helper_unit" 644 "$2" && ks_put_file "$helper_drop_in" 644 "$3" || return
    ks_wanted_link
    [ -L "$ks_link" ] || { ks_changed=1 && mkdir -p -- "${ks_link%/*}" && ln -s -- "$helper_unit" "$ks_link"; } ||
        ks_fail "cannot enable $helper_unit" || return
    ks_reload
}

# The state folder stays, and with it every halt.
ks_remove() {
    ks_changed=
    ks_is_root || ks_fail 'removing takes root; name a login that has it with --login' || return
    ks_wanted_link
    for ks_file in "$ks_link" "$helper_unit" "$helper_drop_in" "$helper_path"; do
        [ -e "$ks_file" ] || [ -L "$ks_file" ] || continue
        ks_changed=1
        rm -f -- "$ks_file" 2>/dev/null || ks_fail "cannot remove $ks_file; check that its disk is writable" || return
    done
    rmdir -- "${helper_drop_in%/*}" 2>/dev/null
    ks_reload
}

# ks_inspect UNIT DROP-IN emits the helper's stamp, for the controller to compare.
ks_inspect() {
    ks_changed=
    [ -f "$helper_path" ] || ks_fail 'it has no helper; run killswitch install' || return
    ks_check_folders || return
    ks_text=$(sed '$d' "$helper_path" | { sha256sum || shasum -a 256; } 2>/dev/null)
    [ "# sha256 ${ks_text%% *}" = "$(tail -n 1 "$helper_path")" ] || ks_fail 'its helper has been edited; run killswitch install' || return
    ks_wanted_link
    ! ks_has_systemd || { [ -L "$ks_link" ] && [ "$(cat "$helper_unit" "$helper_drop_in" && echo .)" = "$1$2." ]; } 2>/dev/null ||
        ks_fail 'its boot unit is missing, disabled or edited; run killswitch install' || return
    ks_text=$(sed -n 2p "$helper_path")
    ks_emit stamp "${ks_text##* }"
}

# ks_report FUNCTION ARGUMENT...
ks_report() {
    if ! "$@"; then
        ks_emit step record failed 0 "$ks_why"
    elif ks_has_systemd || [ "$1" = ks_remove ]; then
        ks_emit step record "$([ -n "$ks_changed" ] && echo 'done' || echo already)" 0 ''
    else
        ks_emit step record "$([ -n "$ks_changed" ] && echo 'done' || echo already)" 0 'it has no systemd, so no watcher starts at its boot'
    fi
}

# shellcheck shell=sh disable=SC2034,SC2154
# Running a command as a daemon's user.
#
# Reads: ks_limit. Sets: ks_login, ks_login_uid, ks_login_gid and ks_home.

# ks_account NAME|UID sets ks_login, ks_login_uid, ks_login_gid and ks_home.
ks_account() {
    [ "$1" != "${ks_account_of-}" ] || return 0
    # `id -P` is macOS's getent. In both, the home is the last field but one.
    ks_entry=$({
        getent passwd "$1" || id -P "$1" ||
            KS_WHO=$1 awk -F: '$1 == ENVIRON["KS_WHO"] || $3 == ENVIRON["KS_WHO"] { print; exit }' /etc/passwd
    } 2>/dev/null)
    if [ -z "$ks_entry" ]; then
        case $1 in '' | *[!0-9]*) return 1 ;; esac
        ks_entry=:x:$1:$1::/:
    fi
    ks_login=${ks_entry%%:*}
    ks_home=${ks_entry%:*} && ks_home=${ks_home##*:}
    ks_entry=${ks_entry#*:*:}
    ks_login_uid=${ks_entry%%:*}
    ks_entry=${ks_entry#*:}
    ks_login_gid=${ks_entry%%:*}
    ks_account_of=$1
}

# ks_as USER COMMAND... runs it within ks_limit seconds. An empty USER is ourselves.
ks_as() {
    if [ -n "$1" ]; then
        ks_account "$1" || { printf 'no user %s on this server\n' "$1" >&2; return 125; }
        ks_is_root
    fi
    if [ -z "$1" ] || [ "$ks_login_uid" = "$ks_uid" ]; then
        shift
        ks_within "$ks_limit" "$@"
        return
    fi
    shift
    set -- env -i "PATH=$PATH" "LANG=${LANG-C}" "HOME=$ks_home" "USER=$ks_login" "LOGNAME=$ks_login" "$@"
    # busybox has a setpriv that cannot change the user.
    if ks_is_root && setpriv --reuid=0 true 2>/dev/null; then
        ks_groups=--init-groups
        [ -n "$ks_login" ] || ks_groups=--clear-groups
        ks_within "$ks_limit" setpriv "--reuid=$ks_login_uid" "--regid=$ks_login_gid" "$ks_groups" "$@"
    elif ks_has sudo || ! ks_is_root; then
        ks_within "$ks_limit" sudo -n -u "#$ks_login_uid" -- "$@"
    else
        # shellcheck disable=SC2016
        ks_within "$ks_limit" su -s /bin/sh -c 'exec "$0" "$@"' -- "$ks_login" "$@"
    fi
}

# Sets ks_value. One plain program takes the shell's place, and so leads the session that its orphans stay in.
ks_command_to_launch() {
    ks_value=$1
    case $1 in
        *[\;\&\|\(\)\`"$ks_nl"]*) ;;
        *) case $(command -v -- "${1%% *}") in */*) ks_value="exec $1" ;; esac ;;
    esac
}

# ks_launch USER FOLDER [COMMAND] starts it in a session of its own, with none of our pipes. With no
# command, it starts a shell with an empty environment, which reads its script from our input.
# `&` makes a child ignore INT and QUIT for good, so env or perl puts them back.
ks_launch() {
    [ $# = 2 ] || { ks_command_to_launch "$3" && set -- "$1" "$2" "$ks_value"; }
    # shellcheck disable=SC2016
    ks_as "$1" sh -c '
        cd -- "$1" || exit
        if [ -n "$2" ]; then
            exec 3</dev/null
            set -- sh -c "$2"
        else
            exec 3<&0
            set -- env -i "$(command -v sh)"
        fi
        if command -v setsid >/dev/null && env --default-signal=INT true 2>/dev/null; then
            set -- setsid env --default-signal=INT,QUIT "$@"
        elif command -v perl >/dev/null; then
            set -- perl -MPOSIX -e "setsid; \$SIG{INT} = \$SIG{QUIT} = q(DEFAULT); exec @ARGV" "$@"
        elif command -v setsid >/dev/null; then
            set -- setsid "$@"
        fi
        "$@" <&3 3<&- >/dev/null 2>&1 &
    ' sh "$2" "${3-}"
}

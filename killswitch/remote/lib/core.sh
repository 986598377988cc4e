# shellcheck shell=sh disable=SC2034,SC2154
# What every job needs: events, time limits and a clock.
#
# All shell files here only define things, run under dash, bash and busybox, and return values in
# variables, because each $(...) is a fork and forks are the cost of a halt. They use no
# here-documents: bash writes those to a disk that may be full.
#
# Reads nothing. Sets: ks_nonce, ks_clock, ks_uid, and the constants below.

# `trap ''` would be inherited by every daemon that a resume starts.
trap : HUP PIPE
# The scanner finds itself through this shell, so it outlives a dropped connection.
trap wait EXIT

ks_nl='
'
ks_tab='	'
ks_proc=/proc
ks_uid=
ks_standby=
PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/homebrew/bin:/snap/bin

ks_has() { command -v "$1" >/dev/null 2>&1; }

ks_is_root() {
    [ -n "$ks_uid" ] || ks_uid=$(id -u)
    [ "$ks_uid" = 0 ]
}

# ks_in WORD LIST
ks_in() {
    case " $2 " in *" $1 "*) return 0 ;; esac
    return 1
}

# Lets go of the scanners of lib/standby.sh, which answer only when nobody else holds them.
ks_dismiss() {
    ks_standby=
    exec 3>&- 4<&- 5>&- 6<&-
}

# ks_job NONCE [standby]. A subshell forgets its parent's traps.
ks_job() {
    ks_nonce=$1
    trap : HUP PIPE
    trap 'ks_emit exit "$?"' EXIT
    [ $# = 2 ] || ks_dismiss
}

ks_end() {
    trap - EXIT
    ks_emit end
}

# Joins its arguments with tabs into ks_line, so that any text fits on one line.
ks_encode() {
    ks_line=
    for ks_rest; do
        while :; do
            ks_plain=${ks_rest%%["%$ks_nl$ks_tab"]*}
            ks_line=$ks_line$ks_plain
            ks_rest=${ks_rest#"$ks_plain"}
            case $ks_rest in
                '') break ;;
                %*) ks_line=$ks_line%25 ;;
                "$ks_nl"*) ks_line=$ks_line%0A ;;
                *) ks_line=$ks_line%09 ;;
            esac
            ks_rest=${ks_rest#?}
        done
        ks_line=$ks_line$ks_tab
    done
}

# ks_emit NAME FIELD... The closing dot shows that the line is whole.
ks_emit() {
    ks_encode "$@"
    printf '%s\t%s.\n' "$ks_nonce" "$ks_line" 2>/dev/null || :
}

# ks_within SECONDS COMMAND... kills the command when its time is up.
ks_within() {
    if ks_has timeout; then
        timeout -s KILL "$@"
        return
    fi
    ks_allowed=$1
    shift
    { "$@" <&3 3<&- & } 3<&0
    ks_child=$!
    (
        sleep "${ks_allowed%.*}" && sleep 1 && kill -KILL "$ks_child"
    ) >/dev/null 2>&1 &
    ks_watchdog=$!
    wait "$ks_child"
    ks_status=$?
    # Not TERM: a subshell just forked still has our traps, and bash would run the job's EXIT trap
    # in it. The wait swallows the shell's notice of the kill.
    { kill -KILL "$ks_watchdog" && wait "$ks_watchdog"; } 2>/dev/null
    return "$ks_status"
}

# Sets ks_clock, in hundredths of a second. Without /proc only whole seconds can be read, so
# the clock starts at the end of the current one and counts sleeps: it may run late, never early.
ks_now() {
    if { read -r ks_uptime _ <"$ks_proc/uptime"; } 2>/dev/null; then
        ks_clock=$((${ks_uptime%.*} * 100 + 1${ks_uptime#*.} - 100))
        return
    fi
    ks_wall=$(($(date +%s) * 100))
    : "${ks_clock:=$((ks_wall + 99))}"
    [ "$ks_wall" -le "$ks_clock" ] || ks_clock=$ks_wall
}

# ks_sleep HUNDREDTHS. Fractions are not POSIX.
ks_sleep() {
    ks_fraction=$((100 + $1 % 100))
    sleep "$(($1 / 100)).${ks_fraction#1}" 2>/dev/null || sleep "$((($1 + 99) / 100))"
    [ -z "${ks_clock-}" ] || ks_clock=$((ks_clock + $1))
}

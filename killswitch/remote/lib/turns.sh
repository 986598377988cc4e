# shellcheck shell=sh disable=SC2034,SC2154
# Who is at work on this server. A halt never waits. A resume waits for halts, because they
# would kill what it starts. It also waits for other resumes, because two would start two copies.
#
# A turn is an empty file, undo/KIND-PID-START, so one left by a crash or a reboot is seen to be stale.
#
# Reads: ks_dir. Sets: ks_turn and ks_identity.

# ks_identify PID|self sets ks_identity to the pid and its start time, if that process lives.
ks_identify() {
    if [ -d "$ks_proc/$$" ]; then
        { read -r ks_stored <"$ks_proc/$1/stat"; } 2>/dev/null || return 1
        # shellcheck disable=SC2086
        set -- "${ks_stored%% *}" ${ks_stored##*) }
        ks_identity=$1-${21-}
        [ "$2" != Z ]
        return
    fi
    # shellcheck disable=SC2016
    [ "$1" != self ] || set -- "$(exec sh -c 'echo $PPID')"
    ks_identity=$1-$(LC_ALL=C ps -o lstart= -p "$1" 2>/dev/null | tr -cd 0-9)
    [ "$ks_identity" != "$1-" ]
}

# ks_is_alive PID-START. The number alone may be a bystander's by now.
ks_is_alive() { ks_identify "${1%-*}" && [ "$ks_identity" = "$1" ]; }

# ks_take_turn KIND
ks_take_turn() {
    ks_identify self
    ks_turn=$ks_dir/undo/$1-$ks_identity
    ks_create "$ks_turn" ''
}

ks_end_turn() { rm -f -- "$ks_turn" 2>/dev/null; }

# ks_is_busy KIND
ks_is_busy() {
    for ks_file in "$ks_dir/undo/$1"-*-*; do
        [ -e "$ks_file" ] || continue
        [ "$ks_file" != "${ks_turn-}" ] || continue
        ks_rival=${ks_file##*/"$1"-}
        case ${ks_rival%-*} in '' | *[!0-9]*) continue ;; esac
        ks_is_alive "$ks_rival" && return 0
        # Only one whose own turn it is may change the folder.
        [ -z "${ks_turn-}" ] || rm -f -- "$ks_file"
    done
    return 1
}

# ks_await_halts HUNDREDTHS fails if one is still at work after that long.
ks_await_halts() {
    ks_now
    ks_until=$((ks_clock + $1))
    while ks_is_busy halting; do
        ks_now
        [ "$ks_clock" -lt "$ks_until" ] || return 1
        ks_sleep 5
    done
}

ks_await_resumes() {
    while ks_take_turn resuming && ks_is_busy resuming; do
        ks_end_turn
        # Unequal pauses, so that two do not keep giving way to each other.
        ks_rival=${ks_turn##*/resuming-}
        ks_sleep $((5 + ${ks_rival%-*} % 17))
    done
}

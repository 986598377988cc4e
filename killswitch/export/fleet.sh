# shellcheck shell=sh disable=SC2034,SC2154
# Calls every server side by side, and the registries after them. Pipes do all the waiting:
#
#   3  a call's results      4  a line from each call whose login is over
#   5  the collector         6  ends when the tokens are due

kx_run() {
    trap '' INT QUIT
    exec 5>&1 2>/dev/null </dev/null
    kx_dispatch | kx_relay | kx_call_registries
}

kx_dispatch() {
    exec 3>&1 5>&- 6</dev/null
    kx_early=
    # These are waited for, so that we stay their ancestors, which the driver never signals.
    for kx_number in $kx_locals; do kx_call 4>/dev/null & done
    (
        for kx_queue in $kx_queues; do kx_drain "$kx_queue" & done
        wait
        [ -z "$kx_registries" ] || kx_time_tokens &
    )
    wait
}

# A stopping daemon may need its token, and one that is out of reach must lose it.
kx_time_tokens() {
    sleep "$kx_tokens_wait" &
    echo "timer $!" || kill "$!"
    wait "$!" && echo due
}

# A queue holds the servers behind one bastion, in waves: 0,1,2/3,4,5.
kx_drain() {
    kx_ifs=$IFS IFS=/
    # shellcheck disable=SC2086
    set -- $1
    for kx_wave; do
        IFS=,
        # shellcheck disable=SC2086
        set -- $kx_wave
        IFS=$kx_ifs
        kx_launch "$@" | kx_await_logins "$(($# - $# / 4))"
    done
}

kx_launch() {
    exec 4>&1 >/dev/null
    for kx_number; do kx_call & done
    { sleep 1 && echo enough >&4; } &
}

# Dead servers hold up the next wave for a second at most.
kx_await_logins() {
    kx_due=$1
    while [ "$kx_due" -gt 0 ] && read -r kx_line && [ -z "$kx_line" ]; do kx_due=$((kx_due - 1)); done
}

kx_relay() {
    exec 6>&1 >&5
    kx_due=$kx_servers kx_timer=''
    while [ "$kx_due" -gt 0 ] && IFS= read -r kx_line; do
        case $kx_line in
            'timer '*) kx_timer=${kx_line#* } && continue ;;
            due) kx_timer='' && exec 6>&- && continue ;;
            over*) kx_due=$((kx_due - 1)) ;;
        esac
        printf '%s\n' "$kx_line"
    done
    [ -z "$kx_timer" ] || kill "$kx_timer"
}

# These log in at once, because the halt may stop what a login needs, and then wait on 6.
kx_call_registries() {
    exec 6<&0 3>&5 4>/dev/null >/dev/null
    kx_early=1
    for kx_number in $kx_registries; do kx_call & done
}

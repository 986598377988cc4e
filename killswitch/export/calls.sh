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

# One call: a job on one server, under one deadline, tried again while that is of use.
kx_call() {
    kx_choose_call "$kx_number"
    eval "kx_job=\$kx_job_$kx_level"
    eval "kx_left_out=\${kx_left_out_$kx_job-}"
    kx_choose_job "$kx_job"
    kx_first=1 kx_quick=1 kx_named=${SSH_AUTH_SOCK:+1} kx_borrow='' kx_drops=0 kx_cuts=0 kx_causes=''
    [ "$kx_local$kx_here" != exported1 ] && [ "$kx_local" != always ] || kx_routes=local
    kx_until=$(($(date +%s) + kx_timeout)) kx_left=$kx_timeout kx_patience=$((kx_timeout < 10 ? 1 : 2))
    until kx_attempt; do
        [ "$kx_left" -gt 0 ] || break
    done
    printf 'over\t%s\t%s\t.\n' "$kx_number" "$kx_causes${kx_causes:+${kx_why:+; }}$kx_why" >&3
}

# Succeeds if no other attempt is worth making.
kx_attempt() {
    kx_ending=$(kx_start | kx_listen)
    kx_first='' kx_why=${kx_ending#* } kx_ending=${kx_ending%% *}
    case $kx_ending in end | late) return 0 ;; esac
    if [ -n "$kx_early" ]; then
        read -r _ <&6
        kx_early='' kx_until=$(($(date +%s) + kx_timeout))
        # What kept the login out may have passed in the meantime.
        [ "$kx_ending" != failed ] || kx_ending='cut'
    fi
    kx_change_tack || return 0
    kx_left=$((kx_until - $(date +%s)))
    return 1
}

kx_change_tack() {
    case $kx_ending in
        cut) [ $((kx_cuts += 1)) -lt 3 ] ;;
        # That bastion may be dead or only slow, so it goes to the back, and each turn is longer.
        slow) kx_routes="${kx_routes#* } ${kx_routes%% *}" kx_patience=$((kx_patience * 2)) ;;
        exchange) [ -n "$kx_quick" ] && kx_quick= ;;
        denied) kx_try_other_keys ;;
        # Only a login that was cut off before authentication is repeated: sshd penalises failed ones.
        dropped) [ $((kx_drops += 1)) -le 9 ] && kx_pause ;;
        *) false ;;
    esac && return
    case $kx_routes in *' '*) ;; *) return 1 ;; esac
    kx_routes=${kx_routes#* } kx_drops=0 kx_borrow='' kx_causes=$kx_causes${kx_causes:+; }$kx_why kx_why=''
}

# After the named key come the agent's, and last a connection that the user has open.
kx_try_other_keys() {
    [ -z "$kx_named" ] || { kx_named='' && return; }
    [ -z "$kx_borrow" ] && kx_borrow=$kx_why
}

# Unequal pauses, so that the dropped do not come back together. Fractions are not POSIX.
kx_pause() {
    kx_tenths=$((kx_drops * 2 + kx_number % 4 - 1))
    sleep "$((kx_tenths / 10)).$((kx_tenths % 10))" || sleep 1
}

# Starts the timers and the link, and tells the listener their pids and their ends.
kx_start() {
    exec 2>&1 3>&- 4>&- 5>&-
    { read -r _ <&6; exec sleep "$kx_left"; } &
    kx_deadline=$! kx_turn=''
    # shellcheck disable=SC2086
    set -- $kx_routes
    if [ $# -gt 1 ]; then
        sleep "$kx_patience" &
        kx_turn=$!
    fi
    kx_tell timers "$kx_deadline" "$kx_turn"
    (
        { kx_send 2>/dev/null & } | kx_connect "$1" &
        kx_tell link "$!"
        wait "$!" 2>/dev/null
        kx_tell gone
    ) &
    [ -z "$kx_turn" ] || ! wait "$kx_turn" 2>/dev/null || kx_tell slow
    ! wait "$kx_deadline" 2>/dev/null || kx_tell late
}

kx_tell() { printf '\n%s %s\n' "$kx_mark" "$*" 2>/dev/null; }

# A helper needs no shell files.
kx_send() {
    if [ -n "$kx_needs" ]; then printf '%s\n' "printf '%s\\tready\\t.\\n' $kx_nonce"; else printf '%s\thello\n' "$kx_nonce"; fi
    for kx_need in $kx_needs; do kx_print_library "$kx_need"; done
    [ -z "$kx_early" ] || read -r _ <&6
    printf '%s' "$kx_body"
}

kx_connect() {
    exec 6<&-
    if [ "$1" = local ]; then
        cd 2>/dev/null || cd / || :
        [ "$(id -u)" != 0 ] || kx_shell=${kx_shell#sudo -n }
        # shellcheck disable=SC2086
        exec $kx_shell
    fi
    export kx_quick kx_named SSH_ASKPASS_REQUIRE=never
    kx_sharing=-oControlPath=none
    [ -z "$kx_borrow" ] || kx_sharing=-oProxyCommand=false
    kx_ssh "$1"
}

# Passes the events on, and prints how the attempt ended: a word, and then why.
kx_listen() {
    kx_ending='' kx_ready='' kx_said='' kx_last='' kx_link='' kx_deadline='' kx_turn=''
    while [ -z "$kx_ending" ] && IFS= read -r kx_line; do
        case $kx_line in
            "$kx_mark "*)
                # shellcheck disable=SC2086
                kx_hear ${kx_line#* }
                ;;
            *"$kx_nonce$kx_tab"*"$kx_tab.") kx_take "${kx_line#*"$kx_nonce$kx_tab"}" ;;
            '' | 'Authenticated to '* | 'Transferred: '* | 'Bytes per second: '*) ;;
            *)
                [ "${#kx_said}" -lt 8000 ] || kx_said=
                kx_said="$kx_said$kx_line$kx_tab" kx_last=$kx_line
                ;;
        esac
    done
    [ -n "$kx_ready" ] || kx_make_way
    # A script that has arrived carries on: without ssh on a server, and undisturbed here.
    [ "$kx_routes" != local ] || kx_link=
    # shellcheck disable=SC2086
    kill $kx_link $kx_deadline $kx_turn
    printf '%.600s' "${kx_ending:-failed this machine could not start the call}"
}

kx_make_way() { [ -z "$kx_first" ] || echo >&4; }

kx_hear() {
    case $1 in
        timers) kx_deadline=$2 kx_turn=${3-} ;;
        link) kx_link=$2 ;;
        slow) kx_turn='' && { [ -n "$kx_ready" ] || kx_ending='slow no answer'; } ;;
        late) kx_deadline='' kx_ending="late no answer within ${kx_timeout}s" ;;
        gone) kx_link='' && kx_diagnose ;;
    esac
}

kx_take() {
    case ${1%%"$kx_tab"*} in
        ready) [ -n "$kx_ready" ] || kx_make_way; kx_ready=1 kx_said='' kx_last='' ;;
        end) kx_ending='end ' ;;
        denied) kx_status=${1#*"$kx_tab"} && kx_ending="end ${kx_status%%"$kx_tab"*}" ;;
        exit) kx_status=${1#*"$kx_tab"} && kx_ending="end the script broke off with status ${kx_status%%"$kx_tab"*}" ;;
        step | member | spared | unsaved | lost | refused) printf 'event\t%s\t%s\n' "$kx_number" "$1" >&3 ;;
    esac
}

# A bastion's failure also reads as a dropped connection, so that sign comes last.
kx_diagnose() {
    kx_last=${kx_last%"$(printf '\r')"}
    case $kx_ready:$kx_said in
        1:*) kx_ending='cut lost the connection part-way' && return ;;
        *'connect to host '*) kx_diagnose_connection ;;
        *'REVOKED HOST KEY'*) kx_ending='failed a host key is revoked' ;;
        *'HOST IDENTIFICATION HAS CHANGED'*) kx_ending='failed a host key has changed; check it, and correct known_hosts' ;;
        *'Host key verification failed'*) kx_ending='failed a host key is unknown; check it, and add it to known_hosts' ;;
        *'Could not resolve hostname'*) kx_ending='failed cannot resolve a name; check the address and DNS' ;;
        *'no matching key exchange'* | *'Unsupported KEX'* | *'Bad SSH2 Kex'*) kx_ending="exchange $kx_last" ;;
        *'Permission denied ('* | *'Too many authentication failures'*)
            kx_ending='denied the login was refused; check the user and the key, or use ssh-add'
            ;;
        *'tdio forwarding'*failed*) kx_ending='failed its bastion cannot reach it' ;;
        *kex_exchange_identification* | *'banner exchange'*)
            kx_ending="dropped the connection closed before the login; check sshd's MaxStartups"
            ;;
        *) kx_ending="failed no shell started${kx_last:+: $kx_last}" ;;
    esac
    [ -z "$kx_borrow" ] || kx_ending="failed $kx_borrow"
}

# Without the server's own address, equal failures fold into one.
kx_diagnose_connection() {
    kx_last=${kx_said#*'connect to host '} && kx_last=${kx_last%%["$kx_tab$(printf '\r')"]*}
    case $kx_last in
        "$kx_address port "*) kx_ending="failed cannot connect: ${kx_last#*: }" ;;
        *) kx_ending="failed cannot connect to $kx_last" ;;
    esac
}

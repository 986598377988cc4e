# shellcheck shell=sh disable=SC2034,SC2154
# Scanners that are started beforehand, on a connection that `serve` keeps.
#
# Starting awk costs more than all else before the signal. So two wait with their program read,
# on descriptors 3 and 4 and on 5 and 6: one for the look before the signal, one for the look
# after it. They know nothing in advance, and read the process table when the halt asks.
#
# Reads: ks_rules. Sets: ks_standby and ks_found.

# Runs in the session's own shell. Without /proc or a temp folder, halts start awk themselves.
ks_prime() {
    [ -z "$ks_standby" ] && [ -r "$ks_proc/$$/stat" ] && ks_pipes=$(mktemp -d 2>/dev/null) || return 0
    ks_choose_awk
    if mkfifo "$ks_pipes/3" "$ks_pipes/4" "$ks_pipes/5" "$ks_pipes/6" && ks_start_scanner 3 4 && ks_start_scanner 5 6; then
        ks_standby=3
    else
        ks_dismiss
    fi 2>/dev/null
    rm -rf -- "$ks_pipes"
}

# Opening one end of a FIFO waits for the other, unless it is first opened for both.
ks_start_scanner() {
    eval "command exec 9<>\"\$ks_pipes/$1\" $1>\"\$ks_pipes/$1\" 9<>\"\$ks_pipes/$2\" $2<\"\$ks_pipes/$2\" 9>&-" || return 1
    (
        exec 8<"$ks_pipes/$1" >"$ks_pipes/$2" 3>&- 4<&- 5>&- 6<&- 7<&-
        LC_ALL=C "$ks_awk" "$ks_scan_awk$ks_signs_awk$ks_parents_awk" "$$" "$ks_proc" - <&8 8<&- &
    )
}

# Sets ks_found as ks_scan would. A scanner answers once its input has ended, and only once.
ks_ask_standby() {
    ks_found=
    if [ "$ks_standby" = 3 ]; then
        ks_send_request >&3
        exec 3>&-
        ks_read_answer <&4
        ks_standby=5
    else
        ks_send_request >&5
        exec 5>&-
        ks_read_answer <&6
        ks_dismiss
    fi 2>/dev/null
}

ks_read_answer() {
    while IFS= read -r ks_stored; do ks_found=$ks_found$ks_stored$ks_nl; done
    ks_found=$ks_found$ks_stored
}

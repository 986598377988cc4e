# shellcheck shell=sh disable=SC2154,SC2016
# Runs one of a registry's own commands on a server.
#
# Reads: ks_nonce. Sets nothing that another file reads.

# ks_user_command SECONDS TEXT: emits `ran STATUS OUTPUT`, with the last two lines of the output.
# The text stays out of argv. The reader stops at our own last line, and not at the end of the
# pipe, which a background child may hold for ever.
ks_user_command() {
    {
        export KILLSWITCH_COMMAND="$2"
        ks_within "$1" sh -c 'eval "unset KILLSWITCH_COMMAND; $KILLSWITCH_COMMAND"' 2>&1 </dev/null
        printf '\n%s %s\n' "$ks_nonce" "$?"
    } 2>/dev/null | ks_user_command_report
}

ks_user_command_report() {
    ks_before='' ks_last=''
    while IFS= read -r ks_said; do
        case $ks_said in
            "$ks_nonce "*)
                ks_emit ran "${ks_said#* }" "$(printf '%.500s %.500s' "$ks_before" "$ks_last")"
                return
                ;;
            ?*) ks_before=$ks_last ks_last=$ks_said ;;
        esac
    done
}

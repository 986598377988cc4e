# shellcheck shell=sh disable=SC2034,SC2154
# Checks approvals with ssh-keygen, on the controller and in an installed helper alike.
#
# An approval is EXPIRES:SUBJECTS:SIGNATURE. The subjects, with commas between them, are ids of halts and tokens-ID.
#
# Reads: ks_inventory, ks_signers (the text of the allowed-signers file) and ks_lifetime.
# Sets: ks_signed, ks_valid, ks_approvers and ks_approver_count.

# The signers and the signature go through pipes, so that no disk is needed.
ks_keygen() {
    printf '%s\n' "$ks_signers" | {
        printf '%s\n' '-----BEGIN SSH SIGNATURE-----' "$ks_signature" '-----END SSH SIGNATURE-----' | {
            printf '%s\n' 'killswitch approval 1' "$ks_inventory" "$ks_expires" "$ks_subjects" |
                ssh-keygen -Y "$@" -f /dev/fd/4 -s /dev/fd/5
        } 5<&0
    } 4<&0
} 2>/dev/null

# ks_read_approvals APPROVAL... gives ks_signed a line for each valid one: its subjects, its key, and the key's names.
ks_read_approvals() {
    ks_signed='' ks_valid='' ks_wall=$(date +%s)
    for ks_approval; do
        ks_expires=${ks_approval%%:*} ks_subjects=${ks_approval#*:} ks_signature=${ks_approval##*:}
        ks_subjects=${ks_subjects%%:*}
        case $ks_expires in '' | *[!0-9]* | ????????????*) continue ;; esac
        # Five minutes are allowed for the signer's clock.
        if [ "$ks_expires" -le "$ks_wall" ] || [ "$ks_expires" -gt $((ks_wall + ks_lifetime + 300)) ]; then continue; fi
        ks_names=$(ks_keygen find-principals) || continue
        ks_said=$(ks_keygen verify -n killswitch -I "${ks_names%%["$ks_nl"]*}") || continue
        ks_names=$(printf %s "$ks_names" | tr '\n' ,)
        ks_signed=$ks_signed,$ks_subjects,$ks_tab${ks_said##* }$ks_tab$ks_names$ks_nl ks_valid="$ks_valid $ks_approval"
    done
}

# ks_count_approvers SUBJECT. Two signatures are one person's if they share a key or a name.
ks_count_approvers() {
    ks_approvers='' ks_approver_count=0 ks_counted=, ks_unread=$ks_signed
    while [ -n "$ks_unread" ]; do
        ks_stored=${ks_unread%%"$ks_nl"*} ks_unread=${ks_unread#*"$ks_nl"}
        case ${ks_stored%%"$ks_tab"*} in *",$1,"*) ks_stored=${ks_stored#*"$ks_tab"} ;; *) continue ;; esac
        ks_names=${ks_stored#*"$ks_tab"} && ks_marks=${ks_stored%%"$ks_tab"*},$ks_names, ks_is_new=1
        while [ -n "$ks_marks" ]; do
            case $ks_counted in *",${ks_marks%%,*},"*) ks_is_new= ;; *) ks_counted=$ks_counted${ks_marks%%,*}, ;; esac
            ks_marks=${ks_marks#*,}
        done
        [ -z "$ks_is_new" ] || ks_approvers=${ks_approvers:+$ks_approvers,}${ks_names%%,*} ks_approver_count=$((ks_approver_count + 1))
    done
}

# ks_report_approvers SUBJECT...
ks_report_approvers() {
    ks_has ssh-keygen || ks_emit denied 'checking approvals takes ssh-keygen; install OpenSSH 8.2 or later'
    for ks_subject; do
        ks_count_approvers "$ks_subject"
        ks_emit approvers "$ks_subject" "$ks_approvers"
    done
    ks_emit valid "$ks_valid"
}

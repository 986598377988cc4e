# shellcheck shell=sh disable=SC2034,SC2154
# Sets: a daemon whose manager lists `members` gets a daemon for each, with the key that it would have if
# the inventory named it. So each has its own hold and note, and a resume needs no set to undo it.
#
# Reads: member_field, member_identity and member_spec, in which the controller left \u0000 for the
# member's name and \u0001 for its key; and declared, the names that the inventory lists by themselves.
# Sets: ks_daemons, ks_open and ks_protected, and each set's joined, left_out and the sum of its members.

ks_protected_keys=

# Succeeds if the last probe listed a member that is new.
ks_add_members() {
    ks_added=
    ks_each ks_add_listed
    [ -n "$ks_added" ] && ks_open="${ks_added# } $ks_open"
}

ks_add_listed() {
    [ -n "$member_spec" ] || return 0
    ks_get members && ks_members=$ks_value
    # What is merely part of a protected unit may well be a bot.
    [ -n "$m_set" ] || ! ks_in "$id" "$ks_protected" || return 0
    ks_load "${set_id:-$id}"
    # A member that a halt has stopped may be one that its manager has forgotten.
    ks_findings member
    for ks_member in $ks_members $ks_value; do
        ks_get joined
        ! ks_in "$ks_member" "$ks_value" || continue
        ks_put joined "$ks_value $ks_member"
        ks_define_member
    done
}

# ks_fill TEXT MARK VALUE sets ks_value.
ks_fill() {
    ks_text=$1 ks_value=''
    while case $ks_text in *"$2"*) ;; *) false ;; esac do
        ks_value=$ks_value${ks_text%%"$2"*}$3 ks_text=${ks_text#*"$2"}
    done
    ks_value=$ks_value$ks_text
}

ks_quote() { ks_fill "$1" "'" "'\\''" && ks_value="'$ks_value'"; }

ks_define_member() {
    ks_fill "$ks_member" "\\" "\\\\" && ks_escaped=$ks_value
    ks_fill "$member_identity" '\u0000' "$ks_escaped"
    ks_key=$(printf %s "$ks_value" | { sha256sum || shasum -a 256 || sha256; } 2>/dev/null)
    ks_key=${ks_key%% *} && ks_key=${ks_key%????????????????????????????????????????????????}
    case ${#ks_key}:$ks_member in
        *[!A-Za-z0-9:_.@\\=+,-]*) ks_put broken "its member $ks_member has an odd name; declare that by itself" && return ;;
        16:*) ;;
        *) ks_put broken 'a set needs sha256sum or shasum on the server; install one' && return ;;
    esac
    if ks_in "$ks_member" "$declared" || ks_in "$ks_key" "$ks_protected_keys"; then
        ks_get left_out && ks_put left_out "$ks_value $ks_member"
        return
    fi
    ks_fill "$member_spec" '\u0001' "$ks_key" && ks_fill "$ks_value" '\u0000' "$ks_escaped" && ks_spec=$ks_value
    ks_get count && ks_put count "$((ks_value + 1))"
    ks_set_id=$id ks_new=${id}_$count ks_nested=''
    case $ks_member in *.slice | *.target) ks_nested=1 ;; esac
    eval "member_$ks_new=\$ks_member spec_$ks_new=\$ks_spec
        ks_target_$ks_new() { ks_target_$id; member=\$member_$ks_new; name=\$name/\$member $member_field=\$member \
            spec=\$spec_$ks_new m_parent=\$key key=$ks_key set_id=$id m_match='' m_no_process='' m_set=$ks_nested; }"
    ks_daemons="$ks_daemons $ks_new" ks_added="$ks_added $ks_new"
    ! ks_in "$id" "$ks_protected" || ks_protected="$ks_protected $ks_new" ks_protected_keys="$ks_protected_keys $ks_key"
    ks_declare "$ks_new"
    ks_load "$ks_new"
    ks_put unheard new
    ks_recall_earlier
    [ -z "$ks_signalled" ] || ks_replay
    ks_load "$ks_set_id"
}

# A member is held as its set is, and its set remembers it.
ks_claim_member() {
    [ -n "$set_id" ] && [ -n "${ks_halt-}" ] || return 0
    ks_emit target "$id" "$spec"
    ks_claim
    ks_member=$member ks_new=$id
    ks_load "$set_id"
    ks_keep_finding member "$ks_member"
    ks_load "$ks_new"
}

# Protected sets have had their members since before the lanes began.
ks_open_members() {
    for ks_other in $ks_protected; do
        case $ks_other in *_*) ! ks_in "${ks_other%_*}" "$ks_open" || ks_open="$ks_other $ks_open" ;; esac
    done
}

ks_has_open_members() {
    case " $ks_open" in *" ${id}_"*) return 0 ;; esac
    return 1
}

# ks_report_member WORD DETAIL tells the controller of the current member, and adds it to its set's sum.
ks_report_member() {
    ks_emit member "$set_id" "$member" "$1" "$held" "$2"
    ks_new=$id ks_member=$member ks_member_held=$held
    ks_load "$set_id"
    ks_get member_words && ks_put member_words "$ks_value $1"
    [ "$ks_member_held" = 1 ] || ks_put unheld_member 1
    case $1 in failed | unknown | running)
        ks_get member_trouble
        [ "${#ks_value}" -gt 400 ] || ks_put member_trouble "${ks_value:+$ks_value; }$ks_member${2:+: $2}"
        ;;
    esac
    ks_load "$ks_new"
}

# ks_worst_member WORD... sets ks_worst to the first of these that some member has, and ks_value to the details.
ks_worst_member() {
    ks_get member_words
    for ks_worst; do
        ! ks_in "$ks_worst" "$ks_value" || { ks_get member_trouble && return; }
    done
    return 1
}

# Containers and workloads that a label selects stay one daemon. Its manager lists them in `parts` as
# NAME=up or NAME=down, and they are shown as members are. ks_report_parts UP DOWN gives the two words.
ks_report_parts() {
    ks_get parts
    for ks_part in $ks_value; do
        ks_word=$2
        [ "${ks_part##*=}" = down ] || ks_word=$1
        ks_get noted
        [ "$ks_word" != already ] || ! ks_in "ran=${ks_part%=*}" "$ks_value" || ks_word='done'
        ks_emit member "$id" "${ks_part%=*}" "$ks_word" "$held" ''
    done
}

ks_remark_left_out() {
    ks_get left_out
    [ -z "$ks_value" ] || ks_remark_once "declared apart, so left out:$ks_value"
}

# shellcheck shell=sh disable=SC2016,SC2034,SC2154
# Fits one of the helper's jobs to the targets that a request names. The job has all that this server has, under
# numbers of its own, so the others are left out and its events get the request's numbers.
#
# For a resume it reads the notes itself: what the caller said of them could make root start anything.
#
# Reads: rq_targets, rq_skip, rq_wanted and rq_forget. Sets: ks_left_out, ks_joined, and what a release reads of each target.

helper_renumbering=

ks_emit() {
    case $helper_renumbering:${2-} in
        1:*[!0-9_]* | 1:) ;;
        1:*) case $1 in step | member | target | spared | unsaved | state | watched | undone | overtaken | flaw | caution | checked | match | file)
            eval "helper_text=\${helper_number_${2%%_*}-x}\${2#\"${2%%_*}\"}"
            helper_event=$1
            shift 2
            set -- "$helper_event" "$helper_text" "$@"
            ;;
        esac ;;
    esac
    ks_encode "$@"
    printf '%s\t%s.\n' "$ks_nonce" "$ks_line" 2>/dev/null || :
}

# helper_choose JOB
helper_choose() {
    eval "helper_own=\$helper_targets_$1"
    [ "$helper_own" != "$rq_targets" ] || [ -n "$rq_skip" ] || [ "$1" = release ] || return 0
    helper_job=$1 helper_at=0 helper_asked=0
    for helper_word in $helper_own; do
        eval "helper_at_${helper_word%:*}_${helper_word#*:}=$helper_at helper_at_${helper_word%:*}=$helper_at"
        helper_at=$((helper_at + 1))
    done
    for helper_word in $rq_targets; do
        ks_in "$helper_asked" "$rq_skip" || helper_take "${helper_word%:*}" "${helper_word#*:}"
        helper_asked=$((helper_asked + 1))
    done
    ks_left_out=- helper_at=0 helper_renumbering=1
    for helper_word in $helper_own; do
        eval "[ -n \"\${helper_number_$helper_at-}\" ]" || ks_left_out="$ks_left_out $helper_at ${helper_word%:*}"
        helper_at=$((helper_at + 1))
    done
}

# helper_take KEY HASH. A halt still stops one that has changed, but cannot vouch for what the change added.
helper_take() {
    eval "helper_same=\${helper_at_$1_$2-} helper_at=\${helper_at_$1_$2-\${helper_at_$1-}}"
    [ "$helper_job" != release ] || [ -n "$helper_at" ] || helper_add_member "$1"
    case $helper_job:$helper_at:$helper_same in
        *::) helper_fail "its helper does not know it; run killswitch install" 1 && return ;;
        release:*) helper_read_notes "$1" ;;
        halt?:*:) helper_fail "its helper has an older definition of it, and goes by that; run killswitch install" 0 ;;
        *:) helper_fail "its helper has an older definition of it; run killswitch install" 0 && return ;;
    esac
    eval "helper_number_$helper_at=$helper_asked"
}

# helper_fail WHY RUNNING
helper_fail() {
    case $helper_job in
        survey | quick) ks_emit state "$helper_asked" unknown 0 0 "$1" ;;
        rehearse) ks_emit flaw "$helper_asked" "$1" ;;
        *) ks_emit step "$helper_asked" failed 0 "$1" "$2" ;;
    esac
}

# A member of a set is whatever the first line of its note says, which root wrote.
helper_add_member() {
    for helper_file in "$ks_dir/undo/$1".*."$ks_owner"; do
        { ks_is_ours "$helper_file" && IFS= read -r helper_spec <"$helper_file"; } || continue
        helper_set=${helper_spec##*'"parent":"'} && helper_set=${helper_set%%\"*}
        case $helper_set in *[!0-9a-f]* | '') continue ;; esac
        eval "helper_set=\${helper_at_$helper_set-}"
        eval "helper_field=\${helper_named_by_$helper_set-}"
        helper_text=${helper_spec%%'","key":"'*}
        [ -n "$helper_field" ] || continue
        ks_fill "${helper_text##*/}" "\\\\" "\\"
        helper_at=$((100000 + helper_asked))
        eval "helper_member_$helper_at=\$ks_value helper_spec_$helper_at=\$helper_spec
            ks_joined_$helper_set=\"\${ks_joined_$helper_set-} $helper_at\"
            ks_target_$helper_at() { ks_target_$helper_set; name=\$name/\$helper_member_$helper_at m_$helper_field=\$helper_member_$helper_at \\
                spec=\$helper_spec_$helper_at m_parent=\$key key=$1 m_match='' m_no_process='' m_set='' \\
                notes=\$notes_$helper_at wanted=\$wanted_$helper_at forget=\$forget_$helper_at; }"
        ks_joined="$ks_joined $helper_at"
        return
    done
}

# What switch/undo.py makes of a target's notes. An env file's latest note comes first.
helper_read_notes() {
    helper_notes='' helper_ran='' helper_calls=$ks_nl
    for helper_file in "$ks_dir/undo/$1".*.????????; do
        case ${helper_file##*/} in *.*.*.*) continue ;; esac
        ks_is_ours "$helper_file" || continue
        ! ks_is_ours "$helper_file.up" || helper_ran=1
        if ks_in "$1" "$helper_env_files"; then helper_notes="${helper_file##*/} $helper_notes"; else helper_notes="$helper_notes ${helper_file##*/}"; fi
    done
    for helper_note in $helper_notes; do
        while IFS= read -r helper_text; do helper_add_fact "$helper_text"; done <"$ks_dir/undo/$helper_note"
        for helper_file in "$ks_dir/undo/$helper_note".fact.*; do
            ! ks_is_ours "$helper_file" || { ks_fill "${helper_file#"$ks_dir/undo/$helper_note".fact.}" %2F / && helper_add_fact "$ks_value"; }
        done
    done
    helper_wanted='' helper_forget='' helper_notes=${helper_notes# }
    ! ks_in "$helper_asked" "$rq_forget" || helper_forget=1
    if ks_in "$helper_asked" "$rq_wanted"; then
        helper_wanted=$helper_ran
        [ -n "$helper_ran$helper_forget" ] || helper_fail 'no note on the server says that it ran, so the helper does not start it; start it by hand' 0
    fi
    eval "notes_$helper_at=\$helper_notes wanted_$helper_at=\$helper_wanted forget_$helper_at=\$helper_forget
        ks_facts_$helper_at() { $helper_calls:; }"
}

helper_add_fact() {
    case $1 in *"$ks_tab.") helper_rest=${1%.} helper_call='"$1"' ;; *) return 0 ;; esac
    while [ -n "$helper_rest" ]; do
        helper_unescape "${helper_rest%%"$ks_tab"*}" && ks_quote "$helper_value"
        helper_call="$helper_call $ks_value" helper_rest=${helper_rest#*"$ks_tab"}
    done
    case $helper_calls in *"$ks_nl$helper_call$ks_nl"*) ;; *) helper_calls=$helper_calls$helper_call$ks_nl ;; esac
}

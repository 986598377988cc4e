# shellcheck shell=sh disable=SC2030,SC2031,SC2034,SC2154
# What a controller leaves on a server for others: the results of its own steps with the retiring of earlier
# tries, approvals, and the heads of its audit log.
#
# Reads: ks_dir, ks_halt, ks_level and ks_owner. Sets nothing that another file reads.

# ks_complete RESULTS RELEASE EARLIER-ID... It is a halt's turn, so a resume waits for it.
ks_complete() {
    ks_take_turn halting
    ks_record_file=$ks_dir/halts/$ks_level-$ks_halt.json
    if ks_record_is_whole && ! ks_is_released "$ks_halt"; then
        [ -z "$1" ] || ks_replace "$ks_dir/undo/record.$ks_halt.$ks_owner" "$1"
        ks_release=$2
        shift 2
        # An earlier try that is still at work has yet to finish its notes.
        [ $# = 0 ] || ks_is_busy halting || ks_is_busy resuming || ks_retire "$@"
    fi
    ks_end_turn
}

# The folder is listed once, since thousands of tries may have gathered.
ks_retire() {
    umask 022
    for ks_id; do eval "ks_earlier_${ks_id##*[!A-Za-z0-9]}=\"\$ks_earlier_${ks_id##*[!A-Za-z0-9]} \$ks_id\""; done
    for ks_file in "$ks_dir/undo"/????????????????.*."$ks_owner"*; do
        ks_name=${ks_file##*/} && ks_id=${ks_name#*.} && ks_id=${ks_id%%.*}
        ! ks_is_earlier || ! ks_take_over || printf '%s\0' "$ks_file"
    done | xargs -0 rm -f --
    for ks_id; do ks_is_released "$ks_id" || ks_create "$ks_dir/released/$ks_id.json" "$ks_release$ks_nl"; done
    cd "$ks_dir/halts" || return
    for ks_id; do printf '%s\0' "$ks_level-$ks_id.json"; done | xargs -0 sh -c 'mv -f -- "$@" ../history/' sh 2>/dev/null
    for ks_file in ../undo/record.*."$ks_owner"*; do
        ks_id=${ks_file#*/record.} && ks_id=${ks_id%%.*}
        ! ks_is_earlier || [ -e "$ks_level-$ks_id.json" ] || printf '%s\0' "$ks_file"
    done | xargs -0 rm -f --
    for ks_id; do [ -e "$ks_level-$ks_id.json" ] || ks_emit retired "$ks_id"; done
}

ks_is_earlier() {
    eval "ks_text=\${ks_earlier_${ks_id##*[!A-Za-z0-9]}-}"
    ks_in "$ks_id" "$ks_text"
}

# Copies what an earlier note says into this try's, and succeeds if the earlier one can go. A note of a
# target that this try does not hold stays, as do the facts of an env file, whose order matters.
ks_take_over() {
    ks_note=$ks_dir/undo/${ks_name%%.*}.$ks_halt.$ks_owner ks_suffix=${ks_name#*.*."$ks_owner"}
    ks_is_ours "$ks_file" && ks_is_ours "$ks_note" && [ -s "$ks_note" ] || return 1
    if [ -n "$ks_suffix" ]; then
        [ -e "$ks_note$ks_suffix" ] || ks_create "$ks_note$ks_suffix" ''
        return
    fi
    ks_facts=
    {
        IFS= read -r ks_spec
        while IFS= read -r ks_stored; do ks_facts=$ks_facts$ks_stored$ks_nl; done
    } <"$ks_file"
    [ -n "$ks_facts" ] || return 0
    case $ks_spec in *'"manager":"env_file"'*) return 1 ;; esac
    ks_put_before "$ks_facts"
}

# A resume trusts the oldest fact, such as the first count of replicas. So the facts of earlier tries go
# after those already taken over and before this try's own. The draft makes the change whole or not at all.
ks_put_before() {
    [ "$ks_note" = "${ks_merging-}" ] || { ks_merging=$ks_note && ks_taken=''; }
    ks_text=$1 ks_news=''
    while [ -n "$ks_text" ]; do
        ks_stored=${ks_text%%"$ks_nl"*} ks_text=${ks_text#*"$ks_nl"}
        case $ks_nl$ks_taken$ks_news in *"$ks_nl$ks_stored$ks_nl"*) ;; *) ks_news=$ks_news$ks_stored$ks_nl ;; esac
    done
    [ -n "$ks_news" ] || return 0
    {
        IFS= read -r ks_spec && ks_text=$ks_spec$ks_nl$ks_taken$ks_news
        while IFS= read -r ks_stored; do
            case $ks_text in *"$ks_nl$ks_stored$ks_nl"*) ;; *) ks_text=$ks_text$ks_stored$ks_nl ;; esac
        done
    } <"$ks_note"
    ks_draft=$ks_dir/history/.$ks_nonce
    rm -f -- "$ks_draft"
    ks_replace "$ks_draft" "$ks_text" && mv -f -- "$ks_draft" "$ks_note" && ks_taken=$ks_taken$ks_news
}

# ks_keep_approval APPROVAL. Its file is named after when it expires, and the expired ones go.
ks_keep_approval() {
    umask 022
    mkdir -p -- "$ks_dir/approvals" 2>/dev/null
    ks_wall=$(date +%s)
    for ks_file in "$ks_dir/approvals"/*.*; do
        ks_name=${ks_file##*/}
        ! [ "${ks_name%.*}" -lt "$ks_wall" ] || rm -f -- "$ks_file"
    done 2>/dev/null
    ! ks_create "$ks_dir/approvals/${1%%:*}.$ks_nonce" "$1$ks_nl" || ks_emit kept
}

# ks_heads HEAD adds one, or with none lists them. None replaces another: a rewritten log gets new heads too.
ks_heads() {
    umask 022
    if [ -n "$1" ]; then
        mkdir -p -- "$ks_dir/audit" 2>/dev/null && ks_create "$ks_dir/audit/$ks_owner.$1" ''
        return
    fi
    for ks_file in "$ks_dir/audit/$ks_owner".*; do
        [ ! -e "$ks_file" ] || ks_emit head "${ks_file##*/"$ks_owner".}"
    done
}

# shellcheck shell=sh disable=SC2034,SC2154
# A plain process comes back with the environment that it had, and writes to the same files. The environment
# holds secrets. So it stays in saved/, for this login alone, and is never in an event or on a command line.
#
# Reads: ks_env_files. Sets: ks_saved, and the facts environment, garbled and output.

# ks_save_environment PID. It has to come before the signal. The first one that a halt saves stands.
ks_save_environment() {
    [ -n "${ks_halt-}$ks_looking" ] && [ "$ks_table" = proc ] || return 0
    ks_folder=$ks_proc/$1
    if [ -z "$ks_looking" ]; then
        ks_is_first_to_save || return 0
        ! ks_write_environment ks_copy_environment || { ks_fact environment "$ks_halt"; ks_put unchecked "$ks_saved"; }
    elif ks_text=$(od -An -v -to1 "$ks_folder/environ" 2>/dev/null); then
        # A variable cannot hold a NUL. This stays in the memory of the session's shell.
        ks_then ks_store_environment "$(printf %s "$ks_text" | tr -d '\n' | sed 's/  */\\0/g')"
        ks_defer ks_replay_environment
    fi
    ks_start_of "$1" && ks_put started_at "$ks_value"
    ks_output_of "$ks_folder/fd/1" && ks_output=$ks_value
    # shellcheck disable=SC3013
    [ "$ks_folder/fd/2" -ef "$ks_folder/fd/1" ] || ks_output_of "$ks_folder/fd/2"
    [ -z "$ks_output$ks_value" ] || ks_fact output "$ks_output" "$ks_value"
}

ks_is_first_to_save() {
    for ks_saved in "$ks_dir/saved/$key".*.env; do
        [ ! -e "$ks_saved" ] || ! ks_was_seen_running || return 1
    done
}

# ks_write_environment COMMAND... saves what that prints.
ks_write_environment() {
    ks_saved=$ks_dir/saved/$key.$ks_halt.env
    umask 077
    ks_create "$ks_saved" ''
    umask "${ks_umask:-022}"
    [ "$ks_status" = 0 ] || return 1
    "$@" >"$ks_saved" 2>/dev/null || { rm -f -- "$ks_saved"; return 1; }
}

# A process that is on its way out has an empty one.
ks_copy_environment() { cat "$ks_folder/environ" && { [ -s "$ks_saved" ] || [ -e "$ks_folder/cwd" ]; }; }

# A terminal or a pipe will be gone, so only a file is kept.
ks_output_of() {
    ks_value=
    [ -f "$1" ] || return 0
    ks_value=$(readlink "$1" 2>/dev/null)
    # shellcheck disable=SC3013
    case $ks_value in *' (deleted)') ks_value=${ks_value% *} ;; *) [ "$ks_value" -ef "$1" ] || ks_value= ;; esac
}

# ks_link_environment UID FOLDER notes, after the stop, which variables came from env files.
ks_link_environment() {
    ks_get unchecked && ks_saved=$ks_value
    [ -n "$ks_saved" ] || return 0
    if ks_text=$(ks_work_on_environment links "$1" "$2"); then
        [ -z "$ks_text" ] || ks_replace "$ks_saved.links" "$ks_text"
    else
        ks_fact garbled "$ks_halt"
    fi
}

# Sets ks_saved to the oldest environment that is whole.
ks_find_environment() {
    ks_saved=
    ks_each_fact environment ks_offer_environment
    [ -n "$ks_saved" ]
}

ks_offer_environment() {
    case $ks_saved:${1-} in :*[!A-Za-z0-9_-]* | ?*:*) return 0 ;; esac
    ks_saved=$ks_dir/saved/$key.${1-}.env
    ks_is_ours "$ks_saved" && ks_work_on_environment links '' '' >/dev/null || ks_saved=
}

# ks_work_on_environment MODE UID FOLDER [PID]
ks_work_on_environment() {
    {
        ks_print_environment saved "$ks_saved"
        [ $# = 3 ] || ks_print_environment running "$ks_proc/$4/environ"
        ! ks_is_ours "$ks_saved.links" || { echo "$ks_nonce links" && cat "$ks_saved.links"; }
        [ -z "$3" ] || ks_print_env_files "$2" "$3"
    } 2>/dev/null | KS_NONCE=$ks_nonce KS_MODE=$1 LC_ALL=C "$ks_awk" "$ks_environment_awk"
}

ks_print_environment() {
    echo "$ks_nonce $1"
    # Not every awk can read a NUL. One that a title has overwritten may lack its last.
    # shellcheck disable=SC2016
    { od -An -v -tu1 "$2" || echo 0; } | LC_ALL=C "$ks_awk" '
        { for (i = 1; i <= NF; i++) if ((byte = $i + 0) == 1) printf "\001a"; else if (byte == 10) printf "\001n"; else printf "%c", byte ? byte : 10 }
        END { if (byte) print "" }'
}

# The user may have made a file a link to someone else's secrets, so it is read with that user's rights.
ks_print_env_files() {
    IFS=$ks_nl
    # shellcheck disable=SC2086
    set -- "$1" "$2" "$2/.env" $ks_env_files
    unset IFS
    ks_reader=$1 ks_its_folder=$2
    shift 2
    for ks_path; do
        [ -f "$ks_path" ] || continue
        ks_section='file'
        ks_get started_at
        [ "${ks_path%/*}" != "$ks_its_folder" ] || [ -z "$ks_value" ] || ! ks_is_written_since "$ks_path" "$((ks_value + 200))" || ks_section=newer
        if ks_is_ours "$ks_path" && ks_is_ours "${ks_path%/*}"; then set -- ''; else set -- "$ks_reader"; fi
        ! ks_text=$(ks_as "$1" head -c 1000000 "$ks_path") || printf '%s\n' "$ks_nonce $ks_section $ks_path" "$ks_text"
    done
}

# ks_relaunch UID FOLDER COMMAND is ks_launch with what was saved.
ks_relaunch() {
    ks_find_environment || { ks_launch "$@"; return; }
    ks_quote "$PATH" && ks_own_path=$ks_value ks_printed=''
    {
        echo "export PATH=$ks_own_path"
        ks_work_on_environment script "$1" "$2"
        ks_each_fact output ks_print_redirections
        ks_quote "${3%% *}"
        printf '%s\n' "{ command -v sh && case $ks_value in *=*) ;; *) command -v -- $ks_value ;; esac; } >/dev/null || PATH=\$PATH:$ks_own_path"
        ks_command_to_launch "$3" && ks_quote "$ks_value"
        printf '%s\n' "exec sh -c $ks_value </dev/null"
    } | ks_launch "$1" "$2"
}

ks_print_redirections() {
    [ -z "$ks_printed" ] || return 0
    ks_printed=1
    [ -z "${1-}" ] || { ks_quote "$1" && printf '%s\n' "command exec >>$ks_value"; }
    [ -z "${2-}" ] || { ks_quote "$2" && printf '%s\n' "command exec 2>>$ks_value"; }
}

# ks_count_lost_variables UID FOLDER PID sets ks_value. An environment reads as empty during an exec.
ks_count_lost_variables() {
    ks_find_environment && ks_value=$(ks_work_on_environment missing "$@") && [ "${ks_value:-0}" != 0 ] &&
        ks_sleep 2 && ks_value=$(ks_work_on_environment missing "$@") && [ "${ks_value:-0}" != 0 ] && [ -e "$ks_proc/$3/cwd" ]
}

# shellcheck shell=sh disable=SC2034,SC2154
# The watcher: a shell that stays on the server, with the library and a job in its memory, so that it needs
# no controller and no byte of disk. It waits for a lease to run out (lib/lease.sh), or stops each new
# start of a halted daemon. Each watcher has an empty file, and ends when that goes. In watch/:
#
#   NONCE.BOOT.starting     a lane of that job has begun to start its watcher
#   NONCE.BOOT.PID-START    the watcher's own file
#   KEY.BOOT.PID-START      it watches that daemon, from the daemon's verdict until the last release
#
# Reads: ks_source, ks_setup, and each daemon's trigger. Sets: ks_watcher, ks_watching and each daemon's watched.

# ks_start_watcher TEXT runs the text in a new watcher, and succeeds once that has taken its post.
ks_start_watcher() {
    ks_is_in_a_session && ks_run_watcher "$1" systemd-run --quiet --scope --description='killswitch watcher' && return
    ks_run_watcher "$1"
}

# systemd may kill all that a login or a service leaves behind. sshd's own unit spares it.
ks_is_in_a_session() {
    [ -d /run/systemd/system ] && ks_has systemd-run && ks_is_root && ! grep -Eqs '/sshd?\.service$' "$ks_proc/$$/cgroup"
}

ks_run_watcher() {
    ks_text=$1
    shift
    ks_said=$(
        exec 2>/dev/null 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-
        { ks_print_variable ks_source "$ks_source" && printf '%s\n' "eval \"\$ks_source\"" "$ks_text"; } |
            ks_detached "$@" sh -s killswitch-watcher &
    )
    [ "$ks_said" = ready ]
}

# ks_print_variable NAME VALUE prints the assignment.
ks_print_variable() {
    printf "%s='" "$1"
    printf '%s\n' "$2" | LC_ALL=C sed "s/'/'\\\\''/g"
    echo "'"
}

ks_detached() {
    if ks_has setsid; then exec setsid "$@"; fi
    if ks_has perl; then exec perl -MPOSIX -e 'setsid; exec @ARGV' "$@"; fi
    exec "$@"
}

# ks_take_post PREFIX is the first thing that a watcher does.
ks_take_post() {
    ks_identify self && ks_post=$1.$ks_identity && ks_create "$ks_post" '' || return 1
    echo ready
    exec >/dev/null
}

# ks_find_watchers PREFIX sets ks_watchers to the PID-START of each live one that has a file of that name.
ks_find_watchers() {
    ks_watchers=
    for ks_file in "$1".*-*; do
        ks_rival=${ks_file##*.}
        case ${ks_rival%-*} in '' | *[!0-9]*) continue ;; esac
        ! ks_is_alive "$ks_rival" || ks_watchers="$ks_watchers $ks_rival"
    done
    [ -n "$ks_watchers" ]
}

ks_is_watched() {
    ks_boot
    ks_find_watchers "$ks_dir/watch/${m_parent:-$key}.$ks_boot" && ks_put watched 1
}

ks_will_watch() { [ -n "$trigger" ] && [ -n "${ks_setup-}" ]; }

# Hands the current daemon to this job's watcher. That has today's inventory, so older ones give way.
ks_watch() {
    [ -z "$ks_watching" ] || { ks_put watched 1 && return; }
    ! ks_will_watch || [ -n "$set_id" ] || ! ks_find_own_watcher || ks_create "$ks_dir/watch/$key.$ks_boot.$ks_watcher" ''
    ks_is_watched && [ -n "${ks_watcher-}" ] && ks_in "$ks_watcher" "$ks_watchers" || return 0
    for ks_rival in $ks_watchers; do
        [ "${ks_rival#*-}" -ge "${ks_watcher#*-}" ] || rm -f -- "$ks_dir/watch/$key.$ks_boot.$ks_rival"
    done
}

# The first lane to need it starts it.
ks_find_own_watcher() {
    [ -z "${ks_watcher+known}" ] || { [ -n "$ks_watcher" ]; return; }
    ks_boot
    ks_own=$ks_dir/watch/$ks_nonce.$ks_boot ks_tries=0
    if ks_create "$ks_own.starting" ''; then
        ks_start_watcher "$(
            ks_print_variable ks_setup "$ks_setup"
            echo "eval \"\$ks_setup\"; ks_watch_daemons $ks_nonce $ks_halt.$ks_owner ${ks_turn##*/} $ks_awk $ks_table"
        )" || rm -f -- "$ks_own.starting"
    fi
    until ks_find_watchers "$ks_own" || [ ! -e "$ks_own.starting" ] || [ $((ks_tries += 1)) -gt 200 ]; do ks_sleep 2; done
    ks_watcher=${ks_watchers##* }
    [ -n "$ks_watcher" ]
}

# The watcher's own life. ks_watch_daemons NONCE HALT.OWNER TURN AWK TABLE
ks_watch_daemons() {
    ks_nonce=$1 ks_first_holder=$2 ks_starter=${3#*-} ks_awk=$4 ks_table=$5
    ks_boot
    ks_take_post "$ks_dir/watch/$ks_nonce.$ks_boot" || return
    ks_watching=$ks_identity ks_hurry=1 ks_settle=0 ks_rules='' ks_watched=''
    umask 022
    ks_clear_posts
    for ks_next in $ks_covered; do
        ks_load "$ks_next"
        [ -n "$trigger" ] || continue
        case $trigger in user) ks_account "$m_user" && trigger=user:$ks_login_uid ;; esac
        ks_watched="$ks_watched $id:$key" ks_rules=$ks_rules$id$ks_tab$trigger$ks_tab$m_match$ks_nl
    done
    # mawk gives up when a process exits between an open and a read.
    while [ -e "$ks_post" ]; do
        ks_folder=
        [ "$ks_table" != proc ] || ks_folder=$ks_proc
        ks_send_request | LC_ALL=C "$ks_awk" "$ks_watch_awk" "$ks_post" "$ks_folder" "${ks_starter%-*}" | ks_answer_triggers
        [ ! -e "$ks_post" ] || ks_sleep 10
    done
    rm -f -- "$ks_dir/watch"/*".$ks_boot.$ks_watching" "${ks_post%.*}.starting"
}

# What a reboot or a kill has left.
ks_clear_posts() {
    for ks_left in "$ks_dir/watch"/*.*.*-*; do
        ks_rival=${ks_left##*.}
        case $ks_left in *".$ks_boot.$ks_rival") ks_is_alive "$ks_rival" && continue ;; esac
        case $ks_left in *.starting) ;; *) rm -f -- "$ks_left" "${ks_left%.*}.starting" ;; esac
    done
}

# lib/watch.awk writes a line five times a second, with the daemons that may have started.
ks_answer_triggers() {
    ks_pending='' ks_ticks=0 ks_catching=''
    while read -r ks_triggered; do
        for ks_word in $ks_triggered; do ks_in "$ks_word" "$ks_pending" || ks_pending="$ks_pending $ks_word"; done
        [ -z "$ks_catching" ] || ks_forget_catches
        [ -z "$ks_pending" ] || ks_dispatch_catches
        ks_ticks=$((ks_ticks + 1))
        [ $((ks_ticks % 5)) != 0 ] || ks_has_duties || rm -f -- "$ks_post"
    done
}

# A resume removes a daemon's file. An older release does not, so now and then the holds are read too.
ks_has_duties() {
    ks_duties=
    for ks_word in $ks_watched; do
        [ -e "$ks_dir/watch/${ks_word#*:}.$ks_boot.$ks_watching" ] || continue
        [ $((ks_ticks % 25)) != 0 ] || { ks_load "${ks_word%:*}" && ks_find_holder; } || continue
        ks_duties=1
    done
    [ -n "$ks_duties" ] || ks_is_alive "$ks_starter"
}

# Sets ks_holder to HALT.OWNER of a halt that holds the current daemon, if that is this watcher's to stop.
ks_find_holder() {
    [ -e "$ks_dir/watch/$key.$ks_boot.$ks_watching" ] || return 1
    ks_holder=$ks_first_holder
    [ -e "$ks_dir/undo/$key.$ks_holder" ] && ! ks_is_released "${ks_holder%.*}" && return
    ks_is_held || { rm -f -- "$ks_dir/watch/$key.$ks_boot.$ks_watching" && return 1; }
    ks_text=${ks_file##*/} && ks_text=${ks_text#*.*.}
    ks_holder=$ks_holder.${ks_text%%.*}
}

# ks_catching has ID:PID for each daemon that is being stopped.
ks_forget_catches() {
    ks_left=
    for ks_word in $ks_catching; do ! ks_identify "${ks_word#*:}" || ks_left="$ks_left $ks_word"; done
    ks_catching=$ks_left
    jobs >/dev/null
}

ks_dispatch_catches() {
    ks_waiting=
    for ks_lane in $ks_watch_lanes; do
        ks_open='' ks_catcher=''
        for ks_next in $ks_pending; do
            case ,$ks_lane, in *",$ks_next,"*) ks_load "$ks_next" ;; *) continue ;; esac
            ks_find_holder || continue
            case "$ks_catching $ks_holder" in
                *" $id:"*) ks_waiting="$ks_waiting $id" ;;
                *" ${ks_catcher:=$ks_holder}") ks_open="${ks_open:+$ks_open }$id" ;;
                *) ks_waiting="$ks_waiting $id" ;;
            esac
        done
        [ -n "$ks_open" ] || continue
        ks_catch </dev/null &
        for ks_next in $ks_open; do ks_catching="$ks_catching $ks_next:$!"; done
    done
    ks_pending=$ks_waiting
}

# It is a halt like any other: it takes its turn, and then looks whether its id has been released.
ks_catch() {
    ks_halt=${ks_catcher%.*} ks_owner=${ks_catcher#*.} ks_caught=$ks_open
    ks_take_turn halting
    if ! ks_is_released "$ks_halt"; then
        ks_locate_protected
        ks_open=$ks_caught
        ks_halt_lane
        ks_trim_log
    fi
    ks_end_turn
}

ks_close_unless_running() {
    ks_follow_containers
    ks_is_running || ks_close
}

# Sets ks_value to the number of starts that watchers have stopped.
ks_read_starts() {
    ks_value=
    { read -r ks_value <"$ks_dir/undo/${m_parent:-$key}.starts"; } 2>/dev/null
    case $ks_value in '' | 0* | *[!0-9]*) ks_value=0 ;; esac
}

ks_count_start() {
    ks_read_starts
    ks_replace "$ks_dir/undo/${m_parent:-$key}.starts" "$((ks_value + 1))"
}

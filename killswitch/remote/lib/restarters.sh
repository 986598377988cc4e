# shellcheck shell=sh disable=SC2030,SC2031,SC2034,SC2154
# What would start a daemon again, where no manager does: cron, or a parent that loops. A script that runs
# nothing else is paused until the resume. Any other parent is only named.
#
# Reads: what lib/parents.awk wrote, m_scheduled, and the field restarter that a manager may set.
# Sets: each daemon's paused_loop and loose_parent, and the findings parent, restarter, paused and cron.

ks_endless='(while +(true|:|/[a-z/]*true|sleep|\[\[? +(1|true) |\(\( *1 *\)\))|until +false|for +\(\( *; *; *\)\))'

# ks_each_parent FUNCTION calls it with ks_parent (PID:START), ks_parent_pid, and the name, kind and activity.
ks_each_parent() {
    ks_get parents
    for ks_described in $ks_value; do
        ks_parent=${ks_described%%/*} ks_parent_pid=${ks_described%%:*} ks_parent_activity=${ks_described##*/}
        ks_text=${ks_described#*/} && ks_text=${ks_text%/*}
        ks_parent_name=${ks_text%/*} ks_parent_kind=${ks_text#*/}
        "$1"
    done
}

# Runs after each look at the process table. In a halt it also pauses what it may.
ks_weigh_restarters() {
    ks_put paused_loop ''
    ks_put loose_parent ''
    ks_weigh_cron
    ks_each_parent ks_weigh_parent
    ks_forget_ended parent
    ks_forget_ended restarter
}

# An @reboot line starts nothing until the next boot.
ks_weigh_cron() {
    ks_get cron
    [ -n "$ks_value" ] || return 0
    if [ "$ks_value" = yes ] || ! grep -qs '^[[:space:]]*@reboot' /etc/crontab /etc/cron.d/* /var/spool/cron/* /var/spool/cron/*/*; then
        ks_keep_finding cron yes
    fi
    ks_put cron ''
}

ks_keep_parent() { ks_keep_finding parent "$ks_parent"; }

ks_weigh_parent() {
    ks_keep_parent
    ks_is_restarter || return 0
    ks_keep_finding restarter "$ks_parent"
    [ "$ks_parent_kind" != shell ] || [ -z "${ks_holding-}" ] || ks_hold_loop
    if ks_is_paused; then
        ks_put paused_loop "pid $ks_parent_pid ($ks_parent_name)"
    elif ks_is_at_work && ks_identify "$ks_parent_pid"; then
        case $ks_parent_kind in
            prompt) ks_text='a loop in the interactive shell' ;;
            shared) ks_text='a loop that runs other things too' ;;
            shell) ks_text='a restart loop' ;;
            *) ks_text='its parent' ;;
        esac
        ks_put loose_parent "$ks_text, pid $ks_parent_pid ($ks_parent_name),"
    fi
}

# Someone who has started it twice by hand is back at the prompt.
ks_is_at_work() { [ "$ks_parent_kind:$ks_parent_activity" != prompt:idle ]; }

# It has started the daemon twice, or its text is such a loop, or it loops somehow and has gone to sleep.
ks_is_restarter() {
    ks_findings restarter && ks_text=$ks_value
    ks_get again
    ! ks_in "$ks_parent" "$ks_text $ks_value" || return 0
    [ "$ks_parent_kind" != program ] || return 1
    ks_get loops
    case $ks_value in *" $ks_parent="*) ;; *) ks_put loops "$ks_value $ks_parent=$(ks_read_loop)" && ks_get loops ;; esac
    ks_in "$ks_parent=endless" "$ks_value" ||
        { [ "$ks_parent_activity" = sleeping ] && [ -z "$pids" ] && ks_in "$ks_parent=maybe" "$ks_value"; }
}

# Prints endless, maybe or none. A prompt and its subshells have no text to read.
ks_read_loop() {
    ks_command_of "$ks_parent_pid" && ks_script=$ks_value
    set -f
    for ks_word in ${ks_value#* } ''; do
        case $ks_word in --*) ;; -*c*) break ;; -*) ;; *) ks_read_script && break ;; esac
    done
    ks_get hint
    if printf '%s\n' "$ks_script" | grep -Eq "^[^#]*($ks_endless|(while|until) [^;]*${ks_value:-/dev/none})"; then
        echo endless
    else
        case ${ks_word:-while}$ks_script in *while* | *until* | *'for '*) echo maybe ;; *) echo none ;; esac
    fi
}

# It may have changed its folder since, but bash keeps the script open as 255, and dash as 10.
ks_read_script() {
    [ -n "$ks_word" ] || return 0
    ks_folder=$ks_proc/$ks_parent_pid
    case $ks_word in /*) ks_file=$ks_word ;; *) ks_file=$ks_folder/cwd/$ks_word ;; esac
    for ks_file in "$ks_folder/fd/255" "$ks_file" "$ks_folder/fd/10"; do
        [ ! -f "$ks_file" ] || { ks_script=$(head -c 65536 "$ks_file" 2>/dev/null | tr -d '\0') && break; }
    done
    return 0
}

# A halt can last for days, and each run of a cron job has new parents.
ks_forget_ended() {
    ks_findings "$1"
    [ "${#ks_value}" -gt 200 ] && [ -n "${ks_halt-}" ] && [ -z "$ks_blind" ] || return 0
    ks_living=
    for ks_word in $ks_value; do
        ks_get parents
        case " $ks_value" in
            *" $ks_word/"*) ks_living="$ks_living $ks_word" ;;
            *) rm -f -- "$ks_dir/undo/$key".*".fact.$1$ks_tab$ks_word$ks_tab." ;;
        esac
    done
    ks_put "found_$1" "$ks_living"
}

ks_hold_loop() {
    if ks_is_paused; then
        # One that an operator has stopped is not ours to continue.
        set -- "$ks_dir/undo"/*".fact.paused$ks_tab$ks_parent$ks_tab."
        [ ! -e "$1" ] || ks_keep_finding paused "$ks_parent"
    elif ks_is_spare_loop; then
        kill -KILL "$ks_parent_pid" 2>/dev/null
        ks_remark_once "ended a further restart loop, pid $ks_parent_pid ($ks_parent_name)"
    else
        ks_get unpausable
        ! ks_in "$ks_parent" "$ks_value" || return 0
        ks_keep_finding paused "$ks_parent"
        ks_pause_loop || { ks_get unpausable && ks_put unpausable "$ks_value $ks_parent"; }
    fi
}

# A cron line may start a new loop each minute, and the resume must not let them all go.
ks_is_spare_loop() {
    [ -n "${ks_watching-}" ] && [ "${ks_parent#*:}" -gt "${ks_watching#*-}" ] 2>/dev/null || return 1
    ks_findings paused
    for ks_word in $ks_value; do
        ks_is_alive "${ks_word%:*}-${ks_word#*:}" && [ "$ks_word" != "$ks_parent" ] && return
    done
    return 1
}

# Sets ks_cgroup to the folder of the parent's cgroup in the unified tree.
ks_find_cgroup() {
    ks_cgroup=
    while IFS= read -r ks_stored; do
        case $ks_stored in 0::/..*) ;; 0::*) ks_cgroup=${ks_stored#0::} ;; esac
    done <"$ks_proc/$ks_parent_pid/cgroup"
    for ks_text in /sys/fs/cgroup /sys/fs/cgroup/unified; do
        [ -n "$ks_cgroup" ] && [ -e "$ks_text/cgroup.controllers" ] && ks_cgroup=$ks_text${ks_cgroup%/} && return
    done
    return 1
} 2>/dev/null

ks_is_in_own_cgroup() { ks_find_cgroup && [ "${ks_cgroup##*/}" = "killswitch-$ks_parent_pid" ]; }

ks_is_paused() {
    if ks_is_in_own_cgroup && read -r ks_stored <"$ks_cgroup/cgroup.freeze" && [ "$ks_stored" = 1 ]; then return 0; fi
    if read -r ks_stored <"$ks_proc/$ks_parent_pid/stat"; then ks_stored=${ks_stored##*) }; else ks_stored=$(ps -o stat= -p "$ks_parent_pid"); fi
    case ${ks_stored# } in T*) return 0 ;; esac
    return 1
} 2>/dev/null

# tmux answers a STOP with CONT, and job control puts the loop in the background. Neither sees the freezer.
ks_pause_loop() {
    if ks_find_cgroup; then
        ks_cgroup=${ks_cgroup%"/killswitch-$ks_parent_pid"}/killswitch-$ks_parent_pid
        mkdir -- "$ks_cgroup"
        # What it forks between the move and the freeze would freeze with it, so the freeze comes first.
        [ -e "$ks_cgroup/cgroup.freeze" ] && echo 1 >"$ks_cgroup/cgroup.freeze" &&
            echo "$ks_parent_pid" >"$ks_cgroup/cgroup.procs" && ks_is_paused && return
        rmdir -- "$ks_cgroup"
    fi
    kill -STOP "$ks_parent_pid" && ks_sleep 5 && ks_is_paused
} 2>/dev/null

ks_continue_loop() {
    if ks_is_in_own_cgroup; then
        echo "$ks_parent_pid" >"${ks_cgroup%/*}/cgroup.procs"
        echo 0 >"$ks_cgroup/cgroup.freeze"
        rmdir -- "$ks_cgroup"
    else
        kill -CONT "$ks_parent_pid"
    fi
} 2>/dev/null

# Sets ks_restarter to what will start the current daemon again, if anything, and counts a paused loop as a hold.
ks_name_restarter() {
    ks_get restarter && ks_restarter=$ks_value
    ks_findings cron
    [ -z "$ks_value" ] || ks_restarter=cron
    [ -z "$m_scheduled" ] || [ "$held" = 1 ] || : "${ks_restarter:=its schedule}"
    ks_get paused_loop
    if [ -n "$ks_value" ]; then
        ks_remark_once "its restart loop, $ks_value, is paused"
        ks_can hold || ks_put held 1
    fi
    ks_get loose_parent && ks_restarter=${ks_value:-$ks_restarter}
    [ -z "$ks_restarter" ] || ks_put held 0
    [ -n "$ks_restarter" ]
}

ks_doubt_restarter() {
    [ -z "$ks_thorough" ] && { [ -n "${ks_halt-}" ] || ks_is_held; } && ks_name_restarter || return 0
    ks_get watched
    if [ -n "$ks_value" ]; then
        ks_remark_once "$ks_restarter may start it again, and the watcher then stops it"
    else
        ks_doubt="$ks_restarter will start it again, and nothing holds or watches it; end that, or halt again with \`watch\` on"
    fi
}

# In a resume: lets the paused loops go on, or with --leave-down, ends them.
ks_release_loop() {
    ks_findings paused
    ks_in "$ks_parent" "$ks_value" || return 0
    for ks_file in "$ks_dir/undo"/*".fact.paused$ks_tab$ks_parent$ks_tab."; do
        case ${ks_file##*/} in "$key".* | '*'*) continue ;; esac
        [ -n "$forget" ] || (key=${ks_file##*/} && key=${key%%.*} && ks_is_held) || continue
        ks_put fault "its restart loop, pid $ks_parent_pid, starts another halted daemon too; resume the two together"
        return
    done
    [ -z "$forget" ] || kill -KILL "$ks_parent_pid" 2>/dev/null
    ks_continue_loop
}

# Sets ks_expected to `surely`, `maybe` or `no`: whether a parent is about to start the current daemon.
ks_expect_restart() {
    ks_expected=no
    ks_each_parent ks_ask_parent
}

ks_ask_parent() {
    ks_is_at_work || return 0
    if ks_is_restarter; then
        ks_expected=surely ks_expected_from="pid $ks_parent_pid ($ks_parent_name)"
    elif [ "$ks_expected" = no ]; then
        ks_expected=maybe
    fi
}

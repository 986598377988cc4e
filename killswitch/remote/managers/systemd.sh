# shellcheck shell=sh disable=SC2034,SC2154
# systemd units. A lane holds the units of one manager: the system's, or one user's.
#
# The hold is a drop-in whose condition fails. Masking does not work on a unit whose file is in
# /etc/systemd/system, and `mask --runtime` claims that it did.

systemd_drop_in=zzz-killswitch.conf
systemd_trigger_drop_in=zzz-killswitch-trigger.conf
systemd_properties=Id,LoadState,ActiveState,SubState,Job,Type,Result,MainPID,ControlGroup,Slice,DropInPaths
systemd_properties=$systemd_properties,NeedDaemonReload,TriggeredBy,BoundBy,Names,StopWhenUnneeded,WantedBy,RequiredBy

systemd_ctl() {
    if [ -z "$m_user" ]; then
        ks_as '' systemctl --no-ask-password --no-pager "$@"
    else
        # sudo leaves no way to the user's bus.
        ks_account "$m_user"
        ks_as "$m_user" env "XDG_RUNTIME_DIR=/run/user/$ks_login_uid" systemctl --user --no-ask-password --no-pager "$@"
    fi
}

# Unit names hold no spaces and no patterns, but may hold backslashes.
systemd_call() {
    systemd_list=$1
    shift
    set -f
    # shellcheck disable=SC2086
    systemd_said=$(systemd_ctl "$@" -- $systemd_list 2>&1)
    systemd_status=$?
    set +f
    [ "$systemd_status" = 0 ] || : "${systemd_said:=systemctl gave no answer in ${ks_limit}s}"
    return "$systemd_status"
}

systemd_units() {
    systemd_units=
    for systemd_id; do
        ks_load "$systemd_id"
        systemd_units="$systemd_units $m_unit"
    done
}

# systemd_field NAME sets ks_value from systemd_block.
systemd_field() {
    ks_value=
    case $systemd_block in *"$ks_nl$1="*) ks_value=${systemd_block#*"$ks_nl$1="} && ks_value=${ks_value%%"$ks_nl"*} ;; esac
}

# systemd_list_field NAME: systemctl quotes the names that hold a backslash, and doubles it.
systemd_list_field() {
    systemd_field "$1"
    case $ks_value in *\"*) ks_value=$(printf '%s\n' "$ks_value" | sed 's/"//g; s/\\\\/\\/g') ;; esac
}

systemd_probe() {
    systemd_units "$@"
    systemd_blocks=
    if ! ks_has systemctl; then
        systemd_fallback=missing systemd_said='no systemctl on this server'
    elif [ -n "$m_user" ] && ! ks_account "$m_user"; then
        systemd_fallback=missing systemd_said="no user $m_user on this server"
    elif systemd_fallback=unknown && systemd_call "-.slice $systemd_units" show -p "$systemd_properties"; then
        systemd_blocks=$systemd_said$ks_nl$ks_nl
    fi
    systemd_next_block
    systemd_field ControlGroup && systemd_top=${ks_value%/}
    for systemd_id; do
        ks_load "$systemd_id"
        systemd_next_block
        ks_set block "$systemd_block"
        systemd_read_block
    done
}

systemd_next_block() {
    systemd_block=$ks_nl${systemd_blocks%%"$ks_nl$ks_nl"*}
    systemd_blocks=${systemd_blocks#*"$ks_nl$ks_nl"}
}

systemd_read_block() {
    ks_set held 0
    ks_set roots ''
    systemd_field ActiveState
    if [ -z "$ks_value" ]; then
        ks_set state "$systemd_fallback"
        ks_set why "${systemd_said%%"$ks_nl"*}"
        [ -n "$cgroup" ] || systemd_find_cgroup
        return
    fi
    systemd_read_state "$ks_value"
    systemd_read_cgroup
    systemd_field MainPID
    [ "${ks_value:-0}" = 0 ] || ks_set roots "$ks_value"
    systemd_read_hold
}

# With no answer, the unit's cgroup still tells which processes are its own.
systemd_find_cgroup() {
    systemd_tree=/sys/fs/cgroup
    [ ! -d "$systemd_tree/systemd" ] || systemd_tree=$systemd_tree/systemd
    systemd_path=$systemd_tree
    if [ -n "$m_user" ]; then
        # A user's manager is mostly out of reach rather than stuck, and would restart what we killed.
        ks_in "$id" "$ks_protected" || return 0
        ks_account "$m_user" && systemd_search "$systemd_path" "user@$ks_login_uid.service" || return 0
    fi
    ! systemd_search "$systemd_path" "$m_unit" || ks_set cgroup "${systemd_path#"$systemd_tree"}"
}

# systemd_search FOLDER UNIT sets systemd_path. It enters only slices: below anything else lie the
# units of another manager, such as a user's or a container's.
systemd_search() {
    [ ! -d "$1/$2" ] || { systemd_path=$1/$2 && return; }
    for systemd_slice in "$1"/*.slice; do
        [ -d "$systemd_slice" ] && systemd_search "$systemd_slice" "$2" && return
    done
    return 1
}

# systemd forgets the cgroup of a stopped unit, though KillMode=process may have left children
# in it. Its path follows from the slice: a-b.slice lies in a.slice.
systemd_read_cgroup() {
    systemd_field ControlGroup
    [ -z "$ks_value" ] || { ks_set cgroup "$ks_value" && return; }
    [ -z "$cgroup" ] || return 0
    systemd_field Id && systemd_path=$ks_value
    # A name that could clash with one of the kernel's files gets an underscore.
    case $ks_value in _* | cgroup.* | cpu.* | cpuacct.* | cpuset.* | io.* | blkio.* | memory.* | devices.* | pids.*)
        systemd_path=_$ks_value ;;
    esac
    systemd_field Slice && systemd_slice=${ks_value%.slice}
    while [ -n "${systemd_slice#-}" ]; do
        systemd_path=$systemd_slice.slice/$systemd_path
        case $systemd_slice in *-*) systemd_slice=${systemd_slice%-*} ;; *) systemd_slice= ;; esac
    done
    [ -z "$ks_value" ] || ks_set cgroup "$systemd_top/$systemd_path"
}

systemd_read_state() {
    systemd_field SubState && systemd_detail="$1 ($ks_value)"
    systemd_field Job && systemd_job=$ks_value
    systemd_field LoadState && systemd_load=$ks_value
    systemd_field Type
    ks_set why "the unit is $systemd_detail"
    case $systemd_load:$ks_value:$systemd_detail:$systemd_job in
        *:*:active\ * | *:*:reloading\ * | *:oneshot:'activating (start)'*) ks_set state up ;;
        not-found:*:inactive\ *: | not-found:*:failed\ *:) ks_set state missing && ks_set why "$m_unit not found on this server" ;;
        *:oneshot:inactive\ *:) systemd_read_finished ;;
        *:inactive\ *: | *:failed\ *:) ks_set state down && ks_set why '' ;;
        *) ks_set state flux ;;
    esac
}

# A one-shot job that a resume started has done its work when it ends without failing.
systemd_read_finished() {
    ks_get started
    ks_set why ''
    if [ -n "$ks_value" ]; then ks_set state up; else ks_set state down; fi
}

# Held means that systemd has loaded our drop-in, and that no later one clears its condition.
systemd_read_hold() {
    systemd_field NeedDaemonReload
    [ "$ks_value" = no ] || return 0
    systemd_list_field DropInPaths
    set -f
    for systemd_path in $ks_value; do
        case $held:$systemd_path in
            *"/$systemd_drop_in") if [ -s "$systemd_path" ] || [ ! -r "$systemd_path" ]; then ks_set held 1; fi ;;
            1:*) ! grep -Eq '^[[:space:]]*Condition[A-Za-z]*[[:space:]]*=[[:space:]]*$' "$systemd_path" || ks_set held 0 ;;
        esac
    done
    set +f
}

# Sets systemd_active to those of the units in $1 that are not inactive or failed.
systemd_filter_active() {
    systemd_active=
    case $1 in *[!\ ]*) ;; *) return 0 ;; esac
    systemd_call "$1" is-active
    systemd_said=$systemd_said$ks_nl
    set -f
    for systemd_unit in $1; do
        case $systemd_said in inactive* | failed*) ;; *) systemd_active="$systemd_active $systemd_unit" ;; esac
        systemd_said=${systemd_said#*"$ks_nl"}
    done
    set +f
}

# ignore-requirements spares the units that require ours, but not those bound to it, nor
# whatever needs those in turn. Sets systemd_doomed to all that would go down with ours.
systemd_find_dependents() {
    systemd_list_field BoundBy
    systemd_doomed='' systemd_front=$ks_value
    while systemd_filter_active "$systemd_front" && [ -n "$systemd_active" ]; do
        systemd_doomed=$systemd_doomed$systemd_active systemd_front=''
        systemd_call "$systemd_active" show --value -p BoundBy,RequiredBy,RequisiteOf,ConsistsOf,PropagatesStopTo || break
        for systemd_unit in $systemd_said; do
            ks_in "$systemd_unit" "$m_unit $systemd_doomed $systemd_front" || systemd_front="$systemd_front $systemd_unit"
        done
    done
}

# systemd_find_protected NAMES sets systemd_guard to a protected daemon that would go down too.
systemd_find_protected() {
    systemd_guard='' systemd_ours=$id systemd_scope=$m_user
    for systemd_other in $ks_protected; do
        ks_load "$systemd_other"
        [ -n "$pids" ] || [ "$state" = up ] || continue
        if [ "$manager" != systemd ]; then
            systemd_names=$(sed -n 's,.*/,,p' "$ks_proc/${pids%% *}/cgroup" 2>/dev/null)
        elif [ "$m_user" = "$systemd_scope" ]; then
            ks_get block && systemd_block=$ks_value
            systemd_list_field Names && systemd_names="$m_unit $ks_value"
            ! systemd_is_only_needed_by "$1" || systemd_guard=$name
        else
            continue
        fi
        for systemd_unit in $systemd_names; do
            ! ks_in "$systemd_unit" "$1 $systemd_doomed" || systemd_guard=$name
        done
    done
    ks_load "$systemd_ours"
}

systemd_is_only_needed_by() {
    systemd_field StopWhenUnneeded
    [ "$ks_value" = yes ] || return 1
    systemd_list_field WantedBy && systemd_needers=$ks_value
    systemd_list_field RequiredBy
    systemd_filter_active "$systemd_needers $ks_value"
    [ -n "$systemd_active" ] || return 1
    for systemd_unit in $systemd_active; do
        ks_in "$systemd_unit" "$1 $systemd_doomed" || return 1
    done
}

systemd_note() {
    ks_get block && systemd_block=$ks_value
    systemd_list_field TriggeredBy && systemd_triggers=$ks_value
    systemd_list_field Names && systemd_own_names=$ks_value
    systemd_doomed=
    if ks_is_running; then
        systemd_find_dependents
        systemd_find_protected "$systemd_own_names"
        [ -z "$systemd_guard" ] || ks_set refused "protected $systemd_guard would stop with it; remove that dependency"
        [ -z "$refused" ] || return 0
    fi
    systemd_filter_active "$systemd_triggers"
    ks_set triggers "$systemd_triggers"
    for systemd_unit in $systemd_active; do ks_fact trigger "$systemd_unit"; done
    for systemd_unit in $systemd_doomed; do ks_fact dependent "$systemd_unit"; done
    [ -z "$systemd_doomed" ] || ks_remark "bound to it, so also stopped:$systemd_doomed"
}

systemd_stop() {
    systemd_stopping=
    for systemd_id; do
        ks_load "$systemd_id"
        ks_get triggers
        systemd_stopping="$systemd_stopping $ks_value $m_unit"
    done
    systemd_call "$systemd_stopping" stop --no-block --job-mode=ignore-requirements
}

# Sets systemd_lasting and systemd_passing: the manager's unit folders on disk and in memory.
systemd_folders() {
    systemd_lasting=/etc/systemd/system systemd_passing=/run/systemd/system
    [ -n "$m_user" ] && ks_account "$m_user" || return 0
    systemd_lasting=$ks_home/.config/systemd/user systemd_passing=/run/user/$ks_login_uid/systemd/user
}

# systemd_write_hold FOLDER FILE, as the unit's user, so that a link in that user's home leads
# root nowhere. The first line tells a release whose hold this is.
systemd_write_hold() {
    # shellcheck disable=SC2016
    ks_as "$m_user" sh -c '
        umask 022
        [ -s "$1/$2" ] && exit
        mkdir -p -- "$1" && printf "%s\n" "# Holds $3" "$4" "[Unit]" "ConditionPathExists=!/" >"$1/$2" && exit
        rm -f -- "$1/$2"
        exit 1
    ' sh "$1" "$2" "$m_unit" '# `killswitch resume` removes this file.' 2>/dev/null
}

# A drop-in does nothing until a reload, and until then a trigger may start the unit again.
systemd_hold() {
    for systemd_id; do
        ks_load "$systemd_id"
        systemd_folders
        systemd_hold_triggers
        systemd_write_hold "$systemd_lasting/$m_unit.d" "$systemd_drop_in" && continue
        if systemd_write_hold "$systemd_passing/$m_unit.d" "$systemd_drop_in"; then
            ks_set fault "held only until a reboot: cannot write $systemd_lasting/$m_unit.d"
        else
            ks_set fault "not held: cannot write $systemd_lasting/$m_unit.d; set sudo: true"
        fi
    done
    systemd_call '' daemon-reload || systemd_fault_all "not held: $systemd_said" "$@"
    systemd_stop "$@"
}

# After a reboot a trigger would fire at the held unit until it failed with trigger-limit-hit.
# The unit's own hold does not depend on this one.
systemd_hold_triggers() {
    ks_get triggers
    for systemd_unit in $ks_value; do
        systemd_write_hold "$systemd_lasting/$systemd_unit.d" "$systemd_trigger_drop_in"
    done
}

systemd_fault_all() {
    systemd_fault=$1
    shift
    for systemd_id; do
        ks_load "$systemd_id"
        [ -n "$fault" ] || ks_set fault "$systemd_fault"
    done
}

systemd_kill() { systemd_call "$m_unit" kill -s KILL; }

# Prints the holds that it could not remove.
systemd_remove_holds() {
    # shellcheck disable=SC2016
    ks_as "$m_user" sh -c '
        for hold in "$1"/*.d/"$5" "$1/$3.d/$4" "$2/$3.d/$4"; do
            [ -e "$hold" ] || continue
            case $hold in */"$5") read -r first <"$hold" && [ "$first" = "# Holds $3" ] || continue ;; esac
            rm -f -- "$hold"
            rmdir -- "${hold%/*}"
            [ ! -e "$hold" ] || printf " %s" "$hold"
        done
    ' sh "$systemd_lasting" "$systemd_passing" "$m_unit" "$systemd_drop_in" "$systemd_trigger_drop_in" 2>/dev/null
}

systemd_release() {
    ks_has systemctl || return 0
    for systemd_id; do
        ks_load "$systemd_id"
        systemd_folders
        systemd_left=$(systemd_remove_holds) || systemd_left=" $systemd_lasting/$m_unit.d/$systemd_drop_in"
        [ -z "$systemd_left" ] || ks_set fault "cannot remove$systemd_left; set sudo: true"
    done
    systemd_call '' daemon-reload || systemd_fault_all "cannot reload systemd: $systemd_said" "$@"
    for systemd_id; do
        ks_load "$systemd_id"
        [ -z "$fault$forget" ] || continue
        # The KILL after the grace leaves a unit failed, and may have used up its start limit.
        [ -z "$wanted" ] || systemd_call "$m_unit" reset-failed
        ks_each_fact trigger systemd_restore
        ks_each_fact dependent systemd_restore
    done
}

systemd_restore() {
    # One that is a halted daemon in its own right comes back with its own release.
    systemd_call "$1" show --value -p DropInPaths
    case $systemd_said in *"/$systemd_drop_in"*) return 0 ;; esac
    systemd_call "$1" reset-failed
    systemd_call "$1" start
    systemd_filter_active "$1"
    [ -z "$systemd_active" ] || return 0
    ks_set fault "$1, which stopped with it, did not start again"
}

systemd_start() {
    if systemd_call "$m_unit" start --no-block; then ks_set started 1; else ks_set fault "$systemd_said"; fi
}

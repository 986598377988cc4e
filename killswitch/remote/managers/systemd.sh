# shellcheck shell=sh disable=SC2034,SC2154
# systemd units. A lane holds the units of one manager: the system's, or one user's.
#
# The hold is a drop-in whose condition fails. Masking does not work on a unit whose file is in
# /etc/systemd/system, and `mask --runtime` claims that it did.
#
# Reads: m_unit, m_user and m_cleanup. Sets: state, why, held, roots, cgroup, members, mark, run, command,
# account, folder, detached, cleans, frozen, doubt, refused and fault.

systemd_drop_in=zzz-killswitch.conf
systemd_set_drop_in=zzz-killswitch-set.conf
systemd_condition='[Unit]
ConditionPathExists=!/'
systemd_properties=Id,LoadState,ActiveState,SubState,Job,Type,Result,MainPID,ControlGroup,Slice,DropInPaths
systemd_properties=$systemd_properties,NeedDaemonReload,TriggeredBy,BoundBy,Names,StopWhenUnneeded,WantedBy,RequiredBy
systemd_properties=$systemd_properties,ConsistsOf,Wants,Requires,OnFailure,OnSuccess,FragmentPath,InvocationID,User
systemd_properties=$systemd_properties,WorkingDirectory,FreezerState,ControlPID,ExecStart,ExecStop,ExecStopPost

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

# `show` would expand a pattern. An instance that nobody has made shows what any new one would get.
systemd_units() {
    systemd_units=
    for systemd_id; do
        ks_load "$systemd_id"
        case $m_unit in
            *[*?[]*@* | *@*[*?[]*[*?[]*) systemd_unit=-.slice ;;
            *@\*.service) systemd_unit=${m_unit%@*}@killswitch.service ;;
            *[*?[]*) systemd_unit=-.slice ;;
            *) systemd_unit=$m_unit ;;
        esac
        systemd_units="$systemd_units $systemd_unit"
    done
}

systemd_load_block() { ks_get systemd_shown && systemd_block=$ks_value; }

# systemd_field NAME sets systemd_value from systemd_block.
systemd_field() {
    systemd_value=
    case $systemd_block in *"$ks_nl$1="*) systemd_value=${systemd_block#*"$ks_nl$1="} && systemd_value=${systemd_value%%"$ks_nl"*} ;; esac
}

# systemd_list_field NAME: systemctl quotes the names that hold a backslash, and doubles it.
systemd_list_field() {
    systemd_field "$1"
    case $systemd_value in *\"*) systemd_value=$(printf '%s\n' "$systemd_value" | sed 's/"//g; s/\\\\/\\/g') ;; esac
}

systemd_probe() {
    [ -z "$ks_looking" ] || systemd_read_stamp
    systemd_units "$@"
    systemd_blocks=
    if ! ks_has systemctl; then
        systemd_fallback=missing systemd_said='no systemctl on this server'
    elif [ -n "$m_user" ] && ! ks_account "$m_user"; then
        systemd_fallback=missing systemd_said="no user $m_user on this server"
    elif systemd_fallback=unknown && systemd_call "-.slice $systemd_units" show -p "$systemd_properties"; then
        systemd_blocks=$systemd_said$ks_nl$ks_nl
    fi
    systemd_silence=${systemd_said%%"$ks_nl"*}
    systemd_next_block
    systemd_field ControlGroup && systemd_top=${systemd_value%/}
    for systemd_id; do
        ks_load "$systemd_id"
        systemd_next_block
        ks_set systemd_shown "$systemd_block"
    done
    for systemd_id; do
        ks_load "$systemd_id"
        systemd_load_block
        systemd_read_block
    done
}

# An empty line ends a block, but a command may hold one too. Commands come before the Id.
systemd_next_block() {
    systemd_block=
    while [ -n "$systemd_blocks" ]; do
        systemd_block=$systemd_block$ks_nl${systemd_blocks%%"$ks_nl$ks_nl"*}
        systemd_blocks=${systemd_blocks#*"$ks_nl$ks_nl"}
        case $systemd_block in *"${ks_nl}Id="*) return ;; esac
    done
}

systemd_read_block() {
    ks_set held 0
    ks_set roots ''
    systemd_field ActiveState
    if [ -z "$systemd_value" ]; then
        ks_set state "$systemd_fallback"
        ks_set why "$systemd_silence"
        [ -n "$cgroup" ] || systemd_find_cgroup
        return
    fi
    case $m_unit in *[*?[]* | *.target | *.slice) systemd_read_set "$systemd_value" && return ;; esac
    systemd_read_state "$systemd_value"
    systemd_read_cgroup
    systemd_field MainPID
    [ "${systemd_value:-0}" = 0 ] || ks_set roots "$systemd_value"
    systemd_read_hold "$systemd_drop_in"
    systemd_field FreezerState
    [ "$systemd_value" != frozen ] || ks_set frozen 1
    systemd_read_signs
    systemd_read_cleanup
    systemd_list_field ConsistsOf
    systemd_set_members "$systemd_value"
}

# What tells of work outside the unit's cgroup.
systemd_read_signs() {
    systemd_read_commands ExecStart && ks_set command "$systemd_commands"
    systemd_field MainPID
    ks_set detached ''
    case $state:$systemd_type:$systemd_value:$systemd_detail:$systemd_commands in
        up:*'(exited)':* | up:forking:0:* | down:*tmux\ *new* | down:*screen\ -*) ks_set detached 1 ;;
    esac
    ks_get account
    [ -n "$ks_value" ] || { systemd_field User && ks_set account "$systemd_value"; }
    ks_get folder
    [ -n "$ks_value" ] || { systemd_field WorkingDirectory && ks_set folder "${systemd_value#!}"; }
    # What has left the cgroup still has this in its environment. Reading all of those would delay the signal.
    systemd_field InvocationID
    [ -z "$systemd_value" ] || ks_set run "$systemd_value"
    ks_get run
    [ "$state:${ks_value:+known}" != down:known ] || ks_set mark "INVOCATION_ID=$ks_value"
}

# systemd_read_commands NAME sets systemd_commands to that setting's command lines, with ; between them.
systemd_read_commands() {
    systemd_commands='' systemd_rest=$systemd_block
    while case $systemd_rest in *"$ks_nl$1={"*) ;; *) false ;; esac do
        systemd_rest=${systemd_rest#*"$ks_nl$1={"} && systemd_value=${systemd_rest#*'argv[]='}
        systemd_value=${systemd_value%%' ; ignore_errors='*}
        systemd_commands="${systemd_commands:+$systemd_commands ; }${systemd_value%%["$ks_nl$ks_tab"]*}"
    done
}

systemd_read_cleanup() {
    case $systemd_block in *"${ks_nl}ExecStop={"* | *"${ks_nl}ExecStopPost={"*) ks_set cleans 1 ;; *) return 0 ;; esac
    systemd_field ControlPID
    case $systemd_detail:$systemd_value in
        *'(stop)':[1-9]*) ks_allow_cleanup "$systemd_value" ExecStop "${m_cleanup:-300}" ;;
        *'(stop-post)':[1-9]*) ks_allow_cleanup "$systemd_value" ExecStopPost "${m_cleanup:-300}" ;;
        *) ks_allow_cleanup ;;
    esac
}

# A timer, socket or path stops with the service that it starts.
systemd_set_members() {
    systemd_members=
    for systemd_unit in $1; do
        case $systemd_unit in *.timer | *.socket | *.path) systemd_unit=${systemd_unit%.*}.service ;; esac
        case $systemd_unit in
            "$m_unit" | *@.service) ;;
            *.service | *.scope | *.target | *.slice) systemd_members="$systemd_members $systemd_unit" ;;
        esac
    done
    ks_set members "$systemd_members"
}

# systemd_read_set ACTIVE-STATE. A set has no process of its own, so it is down once its members are.
systemd_read_set() {
    systemd_found='' systemd_exists=''
    ks_set doubt ''
    if ! case $m_unit in
        *[*?[]*) systemd_list_matches ;;
        *.target) systemd_list_target ;;
        *) systemd_list_slice "$1" ;;
    esac then
        ks_state unknown "cannot list its members: ${systemd_said%%"$ks_nl"*}"
        return 0
    fi
    systemd_set_members "$systemd_found"
    if [ -n "$systemd_members$systemd_exists" ] || ks_had_members; then
        ks_state down
    else
        ks_state missing "systemd knows no service in $m_unit on this server"
    fi
}

systemd_list_matches() {
    systemd_field Id
    if [ "$systemd_value" != -.slice ]; then
        systemd_field LoadState
        [ "$systemd_value" = not-found ] || systemd_exists=1
        systemd_read_hold "$systemd_set_drop_in"
    else
        # A unit that is neither running nor enabled is not loaded, and has to be held all the same.
        systemd_call "$m_unit" list-unit-files --no-legend --full || [ "$systemd_status" = 1 ] || return
        ks_read_lines systemd_read_match "$systemd_said"
    fi
    systemd_call "$m_unit" list-units --all --plain --no-legend --full && ks_read_lines systemd_read_match "$systemd_said"
}

# UNIT LOAD ACTIVE, or FILE STATE. Some versions put a mark before a failed unit.
systemd_read_match() {
    case $1 in *.*) ;; *) shift ;; esac
    case ${1-}:${2-}:${3-} in
        *@.service:*) systemd_exists=1 ;;
        *:alias:* | *:not-found:inactive | *:not-found:failed | *@killswitch.service:*) ;;
        *.service:* | *.scope:*) systemd_found="$systemd_found $1" ;;
    esac
}

# Every slice counts as loaded, even a misspelt one.
systemd_list_slice() {
    systemd_field FragmentPath
    [ "$1:$systemd_value" = inactive: ] || systemd_exists=1
    systemd_list_field RequiredBy && systemd_found=$systemd_value
}

# Its members are the units that stop with it, and those that nothing else asks for. A service that others
# want too may be a database as well as a bot, so that is only named.
systemd_list_target() {
    ! ks_is_held || ks_set held 1
    systemd_list_field ConsistsOf && systemd_found=$systemd_value
    systemd_list_field BoundBy && systemd_found="$systemd_found $systemd_value"
    systemd_list_field Wants && systemd_wanted=$systemd_value
    systemd_list_field Requires && systemd_wanted="$systemd_wanted $systemd_value"
    [ "$systemd_wanted" != ' ' ] || return 0
    systemd_call "$systemd_wanted" show -p Id,SubState,FragmentPath,WantedBy,RequiredBy || return
    systemd_blocks=$systemd_said$ks_nl$ks_nl
    for systemd_unit in $systemd_wanted; do
        systemd_next_block
        systemd_field FragmentPath
        case $systemd_unit:$systemd_value in *.target:/etc/* | *.target:*/.config/* | *.service:/* | *.timer:/*) ;; *) continue ;; esac
        ks_in "$systemd_unit" "$systemd_found" || systemd_read_wanted
    done
}

systemd_read_wanted() {
    systemd_list_field WantedBy && systemd_needers=$systemd_value
    systemd_list_field RequiredBy
    for systemd_other in $systemd_needers $systemd_value; do
        [ "$systemd_other" != "$m_unit" ] || continue
        systemd_field SubState
        [ "$systemd_value" != running ] || ks_is_declared "$systemd_unit" ||
            ks_set doubt "$systemd_unit, which $systemd_other wants too, still runs; give it PartOf=$m_unit, or declare it by itself"
        return 0
    done
    systemd_found="$systemd_found $systemd_unit"
}

# With no answer, the unit's cgroup still tells which processes are its own.
systemd_find_cgroup() {
    systemd_tree=/sys/fs/cgroup
    [ ! -d "$systemd_tree/systemd" ] || systemd_tree=$systemd_tree/systemd
    systemd_path=$systemd_tree
    if [ -n "$m_user" ]; then
        # A user's manager is mostly out of reach rather than stuck, and would restart what we killed.
        ks_is_protected || return 0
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
    [ -z "$systemd_value" ] || { ks_set cgroup "$systemd_value" && return; }
    [ -z "$cgroup" ] || return 0
    systemd_field Id && systemd_path=$systemd_value
    # A name that could clash with one of the kernel's files gets an underscore.
    case $systemd_value in _* | cgroup.* | cpu.* | cpuacct.* | cpuset.* | io.* | blkio.* | memory.* | devices.* | pids.*)
        systemd_path=_$systemd_value ;;
    esac
    systemd_field Slice && systemd_slice=${systemd_value%.slice}
    while [ -n "${systemd_slice#-}" ]; do
        systemd_path=$systemd_slice.slice/$systemd_path
        case $systemd_slice in *-*) systemd_slice=${systemd_slice%-*} ;; *) systemd_slice= ;; esac
    done
    [ -z "$systemd_value" ] || ks_set cgroup "$systemd_top/$systemd_path"
}

systemd_read_state() {
    systemd_field SubState && systemd_detail="$1 ($systemd_value)"
    systemd_field Job && systemd_job=$systemd_value
    systemd_field LoadState && systemd_load=$systemd_value
    systemd_field Type && systemd_type=$systemd_value
    ks_set why "the unit is $systemd_detail"
    case $systemd_load:$systemd_type:$systemd_detail:$systemd_job in
        *:*:active\ * | *:*:reloading\ * | *:oneshot:'activating (start)'*) ks_set state up ;;
        not-found:*:inactive\ *: | not-found:*:failed\ *:) ks_set state missing && ks_set why "$m_unit not found on this server" ;;
        *:oneshot:inactive\ *:) systemd_read_finished ;;
        *:inactive\ *: | *:failed\ *:) ks_set state down && ks_set why '' ;;
        *) ks_set state flux ;;
    esac
}

# A one-shot job that a resume started has done its work when it ends without failing.
systemd_read_finished() {
    ks_get systemd_started
    ks_set why ''
    if [ -n "$ks_value" ]; then ks_set state up; else ks_set state down; fi
}

# systemd_read_hold FILE. Held means that systemd has loaded our drop-in, and that no later one clears its condition.
systemd_read_hold() {
    systemd_field NeedDaemonReload
    [ "$systemd_value" = no ] || return 0
    systemd_list_field DropInPaths
    set -f
    for systemd_path in $systemd_value; do
        case $held:$systemd_path in
            *"/$1") if [ -s "$systemd_path" ] || [ ! -r "$systemd_path" ]; then ks_set held 1; fi ;;
            1:*) ! grep -Eq '^[[:space:]]*Condition[A-Za-z]*[[:space:]]*=[[:space:]]*$' "$systemd_path" || ks_set held 0 ;;
        esac
    done
    set +f
}

# Sets systemd_active to those of the units in $1 that are not inactive or failed. With no answer, that is
# all of them, and it fails.
systemd_filter_active() {
    systemd_active=
    case $1 in *[!\ ]*) ;; *) return 0 ;; esac
    systemd_call "$1" show -p Id,ActiveState || { systemd_active=" $1" && return 1; }
    systemd_blocks=$systemd_said$ks_nl$ks_nl
    for systemd_unit in $1; do
        case ${systemd_blocks%%"$ks_nl$ks_nl"*} in *ActiveState=inactive* | *ActiveState=failed*) ;; *) systemd_active="$systemd_active $systemd_unit" ;; esac
        systemd_blocks=${systemd_blocks#*"$ks_nl$ks_nl"}
    done
}

# ignore-requirements spares the units that require ours, but not those bound to it, nor
# whatever needs those in turn. Sets systemd_doomed to all that would go down with ours, and adds to
# systemd_followers what their end would start. It fails if systemd does not say.
systemd_find_dependents() {
    systemd_list_field BoundBy
    systemd_doomed='' systemd_front=$systemd_value
    while [ -n "$systemd_front" ]; do
        systemd_filter_active "$systemd_front" || return
        systemd_doomed=$systemd_doomed$systemd_active systemd_front=''
        [ -n "$systemd_active" ] || return 0
        systemd_call "$systemd_active" show -p BoundBy,RequiredBy,RequisiteOf,ConsistsOf,PropagatesStopTo,OnFailure,OnSuccess || return
        ks_read_lines systemd_read_dependents "$(printf '%s\n' "$systemd_said" | sed 's/=/ /; s/"//g; s/\\\\/\\/g')"
    done
}

systemd_read_dependents() {
    case $1 in On*) shift && systemd_followers="$systemd_followers $*" && return ;; esac
    shift
    for systemd_unit; do
        ks_in "$systemd_unit" "$m_unit $systemd_doomed $systemd_front" || systemd_front="$systemd_front $systemd_unit"
    done
}

# Whether the current protected daemon would go down with the units in systemd_going.
systemd_goes_too() {
    [ -n "$pids" ] || [ "$state" = up ] || [ "$manager:$state" = systemd:unknown ] || return 1
    [ -z "$systemd_unanswered" ] || return 0
    if [ "$manager" != systemd ]; then
        systemd_names=$(sed -n 's,.*/,,p' "$ks_proc/${pids%% *}/cgroup" 2>/dev/null)
    elif [ "$m_user" = "$systemd_scope" ]; then
        systemd_load_block
        systemd_list_field Names && systemd_names="$m_unit $systemd_value"
        ! systemd_is_only_needed_by || return 0
    else
        return 1
    fi
    for systemd_unit in $systemd_names; do
        ! ks_in "$systemd_unit" "$systemd_going" || return 0
    done
    return 1
}

systemd_is_only_needed_by() {
    systemd_field StopWhenUnneeded
    [ "$systemd_value" = yes ] || return 1
    systemd_list_field WantedBy && systemd_needers=$systemd_value
    systemd_list_field RequiredBy
    systemd_filter_active "$systemd_needers $systemd_value" || return 0
    [ -n "$systemd_active" ] || return 1
    for systemd_unit in $systemd_active; do
        ks_in "$systemd_unit" "$systemd_going" || return 1
    done
}

systemd_note() {
    systemd_is_set && return
    systemd_load_block
    systemd_list_field TriggeredBy && ks_set systemd_triggers "$systemd_value"
    systemd_list_field Names && systemd_going=$systemd_value
    systemd_list_field OnFailure && systemd_followers=$systemd_value
    systemd_list_field OnSuccess && systemd_followers="$systemd_followers $systemd_value"
    systemd_doomed='' systemd_scope=$m_user systemd_unanswered=''
    if ks_is_running; then
        systemd_find_dependents || systemd_unanswered="cannot tell what is bound to it: ${systemd_said%%"$ks_nl"*}"
        systemd_going="$systemd_going $systemd_doomed"
        if ks_find_protected systemd_goes_too; then
            ks_set refused "protected $ks_guard would stop with it; remove that dependency"
            [ -z "$systemd_unanswered" ] || ks_set refused "protected $ks_guard might stop with it; $systemd_unanswered"
            return
        fi
        [ -z "$systemd_unanswered" ] || ks_remark_once "$systemd_unanswered"
        ks_set systemd_followers "${systemd_followers% }"
    fi
    ks_get systemd_triggers
    systemd_filter_active "$ks_value"
    for systemd_trigger in $systemd_active; do
        ks_fact trigger "$systemd_trigger"
        case $systemd_trigger in *.timer) systemd_note_timer ;; esac
    done
    for systemd_unit in $systemd_doomed; do ks_fact dependent "$systemd_unit"; done
    [ -z "$systemd_doomed" ] || ks_remark_once "bound to it, so also stopped:$systemd_doomed"
}

# A persistent timer makes up for a run that it missed. It has no next time while its service runs.
systemd_note_timer() {
    ks_is_acting && systemd_call "$systemd_trigger" show -p Persistent,NextElapseUSecRealtime || return 0
    systemd_block=$ks_nl$systemd_said
    systemd_field Persistent
    [ "$systemd_value" = yes ] || return 0
    systemd_field NextElapseUSecRealtime && systemd_value=${systemd_value#* }
    case $systemd_value in [0-9]*) systemd_value=$(date -d "${systemd_value% *}" +%s 2>/dev/null) ;; *) systemd_value= ;; esac
    ks_fact due "$systemd_trigger" "$systemd_value"
}

# A timer reads the time of its last run from this file when it starts.
systemd_skip_missed() {
    systemd_stamps=/var/lib/systemd/timers
    [ -z "$m_user" ] || systemd_stamps=$ks_home/.local/share/systemd/timers
    ks_call touch -- "$systemd_stamps/stamp-${1##*/}" || ks_set fault "cannot skip the missed run of $1: $ks_said"
}

# Only a system unit whose stop concerns no other unit goes first.
systemd_ahead() {
    [ "$state:$m_user" = up: ] && ! ks_shares_server || return 1
    systemd_load_block
    for systemd_name in BoundBy ConsistsOf TriggeredBy OnFailure OnSuccess; do
        systemd_field "$systemd_name"
        [ -z "$systemd_value" ] || return 1
    done
    ks_get outside
    [ -z "$ks_value" ] && ks_require systemd_is_unchanged "$systemd_stamp" "$cgroup" "$pids" || return 1
    ks_stop_through "$m_unit"
}

# It changes with each reload, and when any unit but a login's starts or stops. Before version 251 there is none.
systemd_read_stamp() {
    [ -z "${systemd_stamp+known}" ] || return 0
    systemd_stamp=$(stat -c %y /run/systemd/systemd-units-load 2>/dev/null) &&
        systemd_stamp=$systemd_stamp$(printf '%s\n' /run/systemd/units/* | grep -Ev ':(session-|user[-@])' | cksum)
}

# systemd_is_unchanged STAMP CGROUP PIDS: no dependency is new, and the cgroup holds only these.
systemd_is_unchanged() {
    systemd_read_stamp
    [ -n "$1" ] && [ "$1" = "$systemd_stamp" ] || return 1
    systemd_path=/sys/fs/cgroup$2
    [ ! -d /sys/fs/cgroup/systemd ] || systemd_path=/sys/fs/cgroup/systemd$2
    for systemd_value in "$systemd_path"/*/; do [ ! -d "$systemd_value" ] || return 1; done
    while read -r systemd_value; do ks_in "$systemd_value" "$3" || return 1; done <"$systemd_path/cgroup.procs"
} 2>/dev/null

systemd_first() { ks_as '' systemctl --no-ask-password stop --no-block --job-mode=ignore-requirements -- "$@" >/dev/null 2>&1; }

systemd_is_set() { case $m_unit in *[*?[]* | *.target | *.slice) ;; *) false ;; esac }

# A unit whose stop would do harm gets its drop-ins first, and waits for the reload alone.
systemd_stop() {
    systemd_stopping='' systemd_careful=''
    for systemd_id; do
        ks_load "$systemd_id"
        ks_get systemd_prepared
        case $ks_value in failed) continue ;; '') ! systemd_needs_care || { systemd_careful="$systemd_careful $id" && continue; } ;; esac
        ks_kill_if_hurried
        ks_get systemd_triggers
        systemd_is_set || systemd_stopping="$systemd_stopping $ks_value $m_unit"
    done
    [ -z "$systemd_stopping" ] || systemd_call "$systemd_stopping" stop --no-block --job-mode=ignore-requirements
    # shellcheck disable=SC2086
    [ -z "$systemd_careful" ] || systemd_prepare $systemd_careful
}

systemd_needs_care() {
    ks_get systemd_followers
    [ -n "$ks_value" ] || { [ "$state" != down ] && ks_shares_server; }
}

systemd_prepare() {
    for systemd_id; do
        ks_load "$systemd_id"
        systemd_folders
        ks_set systemd_prepared 1
        systemd_hold_followers
        ! ks_shares_server || systemd_spare_server || systemd_give_way
    done
    systemd_call '' daemon-reload || for systemd_id; do
        ks_load "$systemd_id"
        ! ks_shares_server || systemd_give_way
    done
    systemd_stop "$@"
}

systemd_give_way() {
    ks_set systemd_prepared failed
    ks_set fault 'the unit was left active, as its stop would end other sessions of its tmux or screen server; set sudo: true'
}

# No drop-in can clear OnFailure= or OnSuccess=, so the units that they name are held until ours is down.
systemd_hold_followers() {
    ks_get systemd_followers && systemd_followers=$ks_value systemd_idle=''
    systemd_filter_active "$systemd_followers" || systemd_active=
    for systemd_unit in $systemd_followers; do
        ! ks_in "$systemd_unit" "$systemd_active" || continue
        systemd_idle="$systemd_idle $systemd_unit"
        systemd_write "$systemd_passing/$systemd_unit.d" zzz-killswitch-follower.conf "$systemd_condition" ||
            ks_set fault "its end may have started $systemd_unit, which could not be held; set sudo: true"
    done
    ks_set systemd_idle "$systemd_idle"
}

# With KillMode=none systemd signals nothing, and the driver stops what is the daemon's own.
systemd_spare_server() {
    systemd_load_block
    systemd_read_commands ExecStop
    case $m_unit in *.scope) systemd_text='[Scope]' ;; *) systemd_text='[Service]' ;; esac
    case $systemd_commands in *kill-ses* | *-X\ stuff* | *send-keys*) ;; *kill* | *quit*) systemd_text=$systemd_text${ks_nl}ExecStop= ;; esac
    systemd_write "$systemd_passing/$m_unit.d" zzz-killswitch-server.conf "$systemd_text${ks_nl}KillMode=none"
}

# The stop cancels a start of theirs that is still waiting its turn.
systemd_finish() {
    systemd_lifted=
    for systemd_id; do
        ks_load "$systemd_id"
        ks_get systemd_idle
        [ "${ks_value:+held}:$state" = held:down ] || continue
        systemd_call "$ks_value" stop --no-block --job-mode=ignore-requirements
        systemd_folders
        systemd_lifted=1$(systemd_remove_holds zzz-killswitch-follower.conf)
    done
    [ -z "$systemd_lifted" ] || systemd_call '' daemon-reload
}

# Sets systemd_lasting and systemd_passing: the manager's unit folders on disk and in memory.
systemd_folders() {
    systemd_lasting=/etc/systemd/system systemd_passing=/run/systemd/system
    [ -n "$m_user" ] && ks_account "$m_user" || return 0
    systemd_lasting=$ks_home/.config/systemd/user systemd_passing=/run/user/$ks_login_uid/systemd/user
}

# systemd_write FOLDER FILE TEXT, as the unit's user, so that a link in that user's home leads
# root nowhere. The first line tells a release whose drop-in this is.
systemd_write() {
    # shellcheck disable=SC2016
    ks_as "$m_user" sh -c '
        umask 022
        [ -s "$1/$2" ] && exit
        mkdir -p -- "$1" && printf "%s\n" "# Holds $3" "$4" "$5" >"$1/$2" && exit
        rm -f -- "$1/$2"
        exit 1
    ' sh "$1" "$2" "$m_unit" '# `killswitch resume` removes this file.' "$3" 2>/dev/null
}

# A drop-in does nothing until a reload, and until then a trigger may start the unit again.
systemd_hold() {
    for systemd_id; do
        ks_load "$systemd_id"
        systemd_folders
        if systemd_is_set; then systemd_hold_template; else systemd_hold_unit; fi
    done
    systemd_call '' daemon-reload || systemd_fault_all "not held: $systemd_said" "$@"
    systemd_stop "$@"
}

# After a reboot a trigger would fire at the held unit until it failed with trigger-limit-hit.
systemd_hold_unit() {
    systemd_text=$systemd_condition${ks_nl}RefuseManualStop=no
    ks_get systemd_triggers
    for systemd_unit in $ks_value; do
        systemd_write "$systemd_lasting/$systemd_unit.d" zzz-killswitch-trigger.conf "$systemd_text"
    done
    systemd_write_hold "$m_unit" "$systemd_drop_in" "$systemd_text"
}

# systemd_write_hold UNIT FILE TEXT
systemd_write_hold() {
    systemd_write "$systemd_lasting/$1.d" "$2" "$3" && return
    if systemd_write "$systemd_passing/$1.d" "$2" "$3"; then
        ks_set fault "held only until a reboot: cannot write $systemd_lasting/$1.d"
    else
        ks_set fault "not held: cannot write $systemd_lasting/$1.d; set sudo: true"
    fi
}

# A template's drop-in reaches every instance, except one that has a drop-in of the same name.
systemd_hold_template() {
    systemd_units "$id"
    case $systemd_unit in *@killswitch.service) ;; *) return 0 ;; esac
    ks_get left_out
    for systemd_unit in $declared $ks_value; do
        case $systemd_unit in "${m_unit%@*}"@*) ;; *) continue ;; esac
        systemd_write "$systemd_lasting/$systemd_unit.d" "$systemd_set_drop_in" '' && continue
        ks_set fault "not held: cannot write $systemd_lasting/$systemd_unit.d; set sudo: true"
        return
    done
    systemd_write_hold "${m_unit%@*}@.service" "$systemd_set_drop_in" "$systemd_condition"
}

systemd_fault_all() {
    systemd_fault=$1
    shift
    for systemd_id; do
        ks_load "$systemd_id"
        [ -n "$fault" ] || ks_set fault "$systemd_fault"
    done
}

# To kill the whole cgroup would also end its clean-up commands, or other sessions of its server.
systemd_kill() {
    ! systemd_is_set && ! ks_shares_server || return 0
    ks_get cleans
    systemd_call "$m_unit" kill -s KILL ${ks_value:+--kill-who=main}
}

# systemd_remove_holds [FILE] removes the unit's drop-ins, or those of one name, and prints what is left.
systemd_remove_holds() {
    # shellcheck disable=SC2016
    ks_as "$m_user" sh -c '
        for hold in "$1"/*.d/$4 "$2"/*.d/$4; do
            [ -e "$hold" ] || continue
            case $hold in */"$3.d/$5") ;; *) read -r first <"$hold" && [ "$first" = "# Holds $3" ] || continue ;; esac
            rm -f -- "$hold"
            rmdir -- "${hold%/*}"
            [ ! -e "$hold" ] || printf " %s" "$hold"
        done
    ' sh "$systemd_lasting" "$systemd_passing" "$m_unit" "${1:-zzz-killswitch*.conf}" "$systemd_drop_in" 2>/dev/null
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
        systemd_folders
        [ -z "$ks_skip_missed" ] || ks_each_fact due systemd_skip_missed
        [ -z "$fault" ] || continue
        ks_each_fact trigger systemd_restore
        ks_each_fact dependent systemd_restore
    done
}

systemd_restore() {
    # One that is a halted daemon in its own right comes back with its own release.
    systemd_call "$1" show -p DropInPaths
    case $systemd_said in *"/$systemd_drop_in"*) return 0 ;; esac
    systemd_call "$1" reset-failed
    systemd_call "$1" start
    ! systemd_filter_active "$1" || [ -z "$systemd_active" ] || return 0
    ks_set fault "$1, which stopped with it, did not start again"
}

systemd_start() {
    if systemd_call "$m_unit" start --no-block; then ks_set systemd_started 1; else ks_set fault "$systemd_said"; fi
}

# shellcheck shell=sh disable=SC2034,SC2154
# Containers, under Docker or podman. The hold is the restart policy, cleared.
#
# Reads: m_engine, and m_container, m_label or m_project and m_service.
# Sets: state, why, roots, parts, frozen and fault.

docker_format='container {{.Name}} {{.ID}} {{.State.Status}} {{.State.Pid}}'
docker_format=$docker_format' {{or .HostConfig.RestartPolicy.Name "no"}}:{{.HostConfig.RestartPolicy.MaximumRetryCount}}'
docker_format=$docker_format' {{.HostConfig.AutoRemove}} {{or (index .Config.Labels "com.docker.swarm.service.name") "-"}}'
docker_format=$docker_format' {{or (index .Config.Labels "PODMAN_SYSTEMD_UNIT") "-"}}'

docker_probe() {
    ks_begin_probe
    docker_rows='' docker_all='' docker_ids='' docker_up='' docker_alive='' docker_restarting=''
    docker_swarm='' docker_unit='' docker_removed='' docker_trouble='' docker_parts=''
    ks_has "$m_engine" || { ks_state missing "no $m_engine on this server" && return; }
    docker_inspect
    ks_set docker_members "$docker_ids"
    [ -z "$m_label" ] || ks_set parts "$docker_parts"
    if [ -n "$docker_trouble" ]; then
        ks_state unknown "cannot ask $m_engine: $docker_trouble"
        ! ks_is_protected || if [ "$m_engine" = podman ]; then docker_find_in_podman; else docker_find_in_docker; fi
    elif [ -n "$docker_all" ] || ks_was_noted removed; then
        ks_sum_up "$docker_all" "$docker_up" "$docker_alive"
        [ -n "$docker_restarting$docker_swarm$docker_unit" ] || ks_hold_loosely
    elif [ -n "$m_label" ]; then
        ks_state missing "no container of its own in $m_engine has the label $m_label"
    else
        ks_state missing "${m_container:-service $m_service of project $m_project} not found in $m_engine"
    fi
}

docker_inspect() {
    set -- --filter "label=com.docker.compose.project=$m_project" --filter "label=com.docker.compose.service=$m_service"
    [ -z "$m_label" ] || set -- --filter "label=$m_label"
    if [ -n "$m_container" ]; then
        set -- "$m_container"
    elif ks_call "$m_engine" ps -a --no-trunc --format 'id {{.ID}}' "$@"; then
        docker_listed=
        ks_read_lines docker_read_id
        [ -n "$docker_listed" ] || return 0
        # shellcheck disable=SC2086
        set -- $docker_listed
    else
        ks_gist
        docker_trouble=$ks_gist
        return
    fi
    ks_call "$m_engine" container inspect --format "$docker_format" "$@"
    [ -n "$ks_said" ] || docker_trouble="it exited $ks_code and said nothing"
    ks_read_lines docker_read_line
}

docker_read_id() { [ "$1" != id ] || docker_listed="$docker_listed $2"; }

# A dead engine says "no such file", which must not pass for "no such container".
docker_read_line() {
    case $#:$ks_row in
        9:container\ *) docker_read_container "${2#/}" "$3" "$4" "$5" "$6" "$7" "$8" "$9" ;;
        *[Nn]'o such container'* | *[Nn]'o such object'*) ;;
        *'ermission denied'*) [ "$ks_code" = 0 ] || docker_trouble='this login may not use it; set sudo: true' ;;
        *) [ "$ks_code" = 0 ] || docker_trouble=$ks_row ;;
    esac
}

# NAME ID STATUS PID POLICY REMOVED SWARM UNIT
docker_read_container() {
    # The engine takes an unknown name such as "db" for the start of some other container's id.
    case $m_container in '' | "$1" | "/$1" | "$2") ;; *) return 0 ;; esac
    [ -z "$m_label" ] || ks_is_protected || ! docker_is_left_out "$1" "$2" || return 0
    docker_rows="$docker_rows$1 $3 ${5%:0}$ks_nl" docker_all="$docker_all $1" docker_ids="$docker_ids $2"
    [ "${5%:*}" = no ] || docker_restarting="$docker_restarting $1"
    [ "$6" != true ] || docker_removed=$1
    [ "$7" = - ] || docker_swarm=$7
    [ "$8" = - ] || docker_unit=$8
    case $3 in
        created | configured | initialized | exited | stopped | dead) docker_parts="$docker_parts $1=down" && return ;;
        running) docker_up="$docker_up $1" ;;
        paused) ks_set frozen 1 ;;
    esac
    docker_alive="$docker_alive $1" docker_parts="$docker_parts $1=up"
    ks_set why "$m_engine says $1 is $3"
    docker_is_here "$2" "$4" || return 0
    ks_add_root "$4"
    ! ks_is_protected || docker_protect_all "$4"
}

docker_is_left_out() {
    docker_id=$2
    ks_is_declared "$1" || ks_find_protected docker_has_id
}

docker_has_id() { [ "$manager" = docker ] && ks_get docker_members && ks_in "$docker_id" "$ks_value"; }

# Its first process is often only a wrapper, and another daemon's pattern may match the real one.
docker_protect_all() {
    # shellcheck disable=SC3013
    [ ! "$ks_proc/$1/ns/mnt" -ef "$ks_proc/1/ns/mnt" ] || return 0
    for docker_folder in "$ks_proc"/[0-9]*; do
        # shellcheck disable=SC3013
        [ ! "$docker_folder/ns/mnt" -ef "$ks_proc/$1/ns/mnt" ] || ks_add_root "${docker_folder##*/}"
    done
}

# docker_is_here ID PID. An engine in a VM or on another host gives pids that are strangers' here.
docker_is_here() {
    { read -r docker_stat <"$ks_proc/$2/stat"; } 2>/dev/null || return 1
    ! grep -qs "$1" "$ks_proc/$2/cgroup" || return 0
    # podman can run one with no cgroup, but its monitor, the parent, names it.
    docker_stat=${docker_stat##*) ? }
    docker_parent=$ks_proc/${docker_stat%% *}
    grep -qsx conmon "$docker_parent/comm" && tr '\0' ' ' <"$docker_parent/cmdline" | grep -q "$1"
}

# With no answer, a protected container still has to be kept from other daemons' patterns.
docker_find_in_docker() {
    set -- "\"Name\":\"/$m_container\"" ''
    [ -n "$m_container" ] || set -- "compose.project\":\"$m_project\"" "compose.service\":\"$m_service\""
    case $m_label in *=*) set -- "\"${m_label%%=*}\":\"${m_label#*=}\"" '' ;; ?*) set -- "\"$m_label\":" '' ;; esac
    docker_files=$(grep -lsF -- "$1" /var/lib/docker/containers/*/config.v2.json)
    for docker_file in $docker_files; do
        docker_pid=$(grep -F -- "$2" "$docker_file" | sed -n 's/.*"Pid":\([0-9]*\).*/\1/p')
        docker_file=${docker_file%/*}
        ks_get docker_members && ks_set docker_members "$ks_value ${docker_file##*/}"
        ! docker_is_here "${docker_file##*/}" "${docker_pid:-0}" || docker_protect_all "$docker_pid"
    done
}

docker_find_in_podman() {
    docker_files=$(grep -lsx conmon "$ks_proc"/[0-9]*/comm)
    for docker_file in $docker_files; do
        docker_file=${docker_file%/*}
        docker_is_monitor "$({ tr '\0' ' ' <"$docker_file/cmdline"; } 2>/dev/null)" || continue
        docker_pid=$(grep -lsx "PPid:.${docker_file##*/}" "$ks_proc"/[0-9]*/status)
        docker_pid=${docker_pid%%/status*}
        [ -z "$docker_pid" ] || docker_protect_all "${docker_pid##*/}"
    done
}

# docker_is_monitor ARGUMENTS. They hold no labels, so a service is known by the names that Compose gives,
# and any container may be one that a label selects.
docker_is_monitor() {
    [ -z "$m_label" ] || return 0
    [ -z "$m_container" ] || { ks_in "$m_container" "$1"; return; }
    docker_name=${1#* -n } && docker_name=${docker_name%% *}
    case ${docker_name##*[-_]} in '' | *[!0-9]*) return 1 ;; esac
    ks_in "${docker_name%[-_]*}" "${m_project}_$m_service $m_project-$m_service"
}

# Its name counts too, as the engine may have been too slow to give its id.
docker_overlaps() {
    [ "$m_engine" = "$docker_engine" ] && [ -n "$m_container" ] && ks_in "$m_container" "$docker_all" && return
    ks_get docker_members
    for docker_id in $ks_value; do
        ! ks_in "$docker_id" "$docker_ids" || return 0
    done
    return 1
}

# As it exits, dockerd stops its containers, though they are neither its children nor in its cgroup.
docker_needs() {
    [ "$m_engine" = docker ] || return 1
    for docker_pid in $1; do
        { read -r docker_name <"$ks_proc/$docker_pid/comm"; } 2>/dev/null || continue
        [ "$docker_name" = dockerd ] || continue
        # One that runs inside a container is another engine.
        # shellcheck disable=SC3013
        [ "$ks_proc/$docker_pid/ns/pid" -ef "$ks_proc/$$/ns/pid" ] || continue
        ks_call docker info --format 'live-restore={{.LiveRestoreEnabled}}'
        case $ks_said in *live-restore=true*) return 1 ;; esac
        echo "turn on Docker's live-restore"
        return 0
    done
    return 1
}

docker_note() {
    docker_engine=$m_engine
    ks_refuse_if_protected docker_overlaps || return 0
    ks_read_lines docker_note_container "$docker_rows"
    if [ -n "$docker_removed" ]; then
        ks_fact_once removed "$docker_removed"
        ks_remark_once 'it was run with --rm, so resume cannot start it'
    fi
    [ -z "$docker_unit" ] || ks_remark_once "$docker_unit may start it again; declare that unit instead"
    [ -z "$docker_swarm" ] || ks_set fault "Swarm replaces it; on a manager, run: docker service scale $docker_swarm=0"
}

# NAME STATUS POLICY
docker_note_container() {
    ! ks_in "$1" "$docker_alive" || ks_fact_once ran "$1"
    [ "$2" != paused ] || ks_fact_once paused "$1"
    ! ks_in "$1" "$docker_restarting" || ks_fact_once policy "$1" "$3"
}

# The engine's own KILL comes after the driver's, in case the driver is gone by then.
docker_stop() {
    [ -n "$docker_alive" ] || { ks_ask_again && return; }
    docker_note
    ks_get frozen
    # A stop would unpause it first.
    [ -z "$ks_value" ] || [ -n "$refused" ] || docker_kill
    # shellcheck disable=SC2086
    [ -n "$refused" ] || ks_ask "$m_engine" stop -t "$((grace / 100 + 2))" $docker_alive
}

docker_hold() {
    [ -n "$docker_restarting" ] || return 0
    docker_note
    # podman updates one container in a call.
    for docker_name in $docker_restarting; do docker_clear_policy "$docker_name"; done
}

# dockerd refuses an update between a container's exit and its own news of that.
docker_clear_policy() {
    for docker_wait in 5 20 50 100 0; do
        ks_call "$m_engine" update --restart no "$1" && return
        case $ks_said in
            *'unknown flag'* | *'unrecognized command'*) ks_remark_once 'this podman cannot clear its restart policy' && return ;;
            *'Cannot update container'*) ks_sleep "$docker_wait" ;;
            *) break ;;
        esac
    done
    ks_gist
    ks_set fault "not held: $ks_gist"
}

docker_kill() {
    # shellcheck disable=SC2086
    [ -z "$docker_alive" ] || ks_call "$m_engine" kill $docker_alive
}

# One that has a policy again was made anew during the halt, and keeps it.
docker_release() {
    ks_recall policy || return 0
    docker_probe
    [ "$state" != unknown ] || ks_set fault "$why"
    docker_restoring=
    for docker_name in $docker_all; do
        ! ks_in "$docker_name" "$docker_restarting" || continue
        ks_recall policy "$docker_name" || continue
        docker_restoring="$docker_restoring $docker_name"
        ks_call "$m_engine" update --restart "$ks_recalled" "$docker_name"
    done
    [ -n "$docker_restoring" ] || return 0
    ks_gist && docker_error=$ks_gist
    docker_probe
    for docker_name in $docker_restoring; do
        ks_in "$docker_name" "$docker_restarting" || ks_set fault "the restart policy of $docker_name is not back: $docker_error"
    done
}

docker_start() {
    [ -n "$docker_all" ] || { ks_set fault 'start by hand (it was run with --rm), then resume again' && return; }
    ks_find_wanted "$docker_all"
    for docker_name in $ks_wanted; do
        if ks_in "$docker_name" "$docker_up"; then
            continue
        elif ks_recall paused "$docker_name"; then
            ks_set fault "start $docker_name by hand (the halt found it paused), or use --leave-down"
        elif ! ks_call "$m_engine" start "$docker_name"; then
            ks_read_lines docker_read_error
            [ -n "$fault" ] || { ks_gist && ks_set fault "$ks_gist"; }
        fi
    done
}

# The first error gives the cause, and the last only the container's name.
docker_read_error() {
    case $fault:$1 in :Error*) ks_set fault "$ks_row" ;; esac
}

docker_rehearse() {
    [ -z "$docker_swarm" ] || ks_flaw "Swarm would replace it; use a command daemon that scales $docker_swarm"
    [ -z "$docker_unit" ] || ks_caution "can restart: $docker_unit owns it; declare that unit instead"
    [ -z "$docker_removed" ] || ks_caution 'no way to resume: it was run with --rm; run it without'
}

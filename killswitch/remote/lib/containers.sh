# shellcheck shell=sh disable=SC2034,SC2154
# The containers that a daemon runs through a client: `docker run`, `podman start -a`, `docker compose up`.
# The engine runs them, so they are in neither the daemon's cgroup nor its tree, and outlive the client.
#
# Reads: the clients that the scanner saw, and the manager's fields command, account and folder.
# Sets: each daemon's containers and running_containers, as ENGINE:UID:ID, and its engine_trouble.

ks_uses_containers() {
    ks_get clients && ks_text=$ks_value
    ks_get command
    case $ks_value in *docker* | *podman*) ks_text=1 ;; esac
    ks_findings container
    [ -n "$ks_text$ks_value" ]
}

# Finds the current daemon's containers, and reads back which of them run.
ks_follow_containers() {
    ks_uses_containers || return 0
    ks_put engine_trouble ''
    ks_listed_by=
    ks_get clients
    for ks_client in $ks_value; do
        ks_get followed
        ks_in "$ks_client" "$ks_value" || ks_follow_process
    done
    ks_get followed
    [ -n "$ks_value" ] || ks_follow_command
    ks_findings container && ks_put containers "$ks_value"
    ks_up=
    for ks_container in $ks_value; do
        ks_list_containers "${ks_container%:*}"
        case $ks_containers in *"container ${ks_container##*:} "*) ks_up="$ks_up $ks_container" ;; esac
    done
    ks_put running_containers "$ks_up"
    [ -z "$ks_up" ] || [ -n "$why" ] || ks_put why "its container still runs"
}

ks_follow_process() {
    ks_command_of "$ks_client" && ks_words=$ks_value
    ks_folder_of "$ks_client" && ks_client_folder=$ks_value
    ks_start_of "$ks_client" && ks_client_start=${ks_value:-0}
    ks_variable "$ks_client" COMPOSE_PROJECT_NAME && ks_project=$ks_value
    ks_variable "$ks_client" DOCKER_HOST && ks_host=$ks_value
    ks_client_uid=$(awk '/^Uid:/ { print $2 }' "$ks_proc/$ks_client/status" 2>/dev/null)
    # One that has ended meanwhile tells nothing, so the unit's own command still has to be followed.
    [ -n "$ks_words" ] && ks_follow_words || return 0
    ks_get followed && ks_put followed "$ks_value $ks_client"
}

# A unit's own command leads to a container whose client has ended, or was told to detach.
ks_follow_command() {
    ks_get folder && ks_client_folder=$ks_value
    ks_find_account && ks_client_uid=$ks_value
    ks_get command && ks_words=$ks_value ks_client='' ks_project='' ks_host=''
    ks_follow_words && ks_put followed command
}

# Fails if the engine has to be asked again.
ks_follow_words() {
    set -f
    # shellcheck disable=SC2086
    ks_parse_client $ks_words
    set +f
    [ -n "$ks_action" ] || return 0
    ks_matches='' ks_projects='' ks_is_local=''
    case $ks_host in '' | unix:///var/run/docker.sock | unix:///run/docker.sock)
        ks_is_local=1
        # Every user shares one dockerd, but each has a podman of their own.
        [ "$ks_engine" = podman ] || ks_client_uid=
        ks_list_containers "$ks_engine:${ks_client_uid#0}" || return 1
        ks_read_lines "ks_consider_$ks_action" "$ks_containers"
        ;;
    esac
    # Nothing is stopped on a guess between two containers, or two projects.
    case $ks_action:$ks_matches in run:\ *\ *) ks_matches= ;; esac
    case $ks_projects in \ *\ *) ks_matches= ;; esac
    if [ -z "$ks_matches" ] && ks_is_starting_one; then
        ks_sleep 10
        ks_listed_by=
        ks_follow_words
        return
    fi
    for ks_container in $ks_matches; do ks_keep_finding container "$ks_listed_by:$ks_container"; done
    [ -n "$ks_matches" ] || [ -z "$ks_client" ] || [ "$ks_action:$ks_host" = start: ] || ks_keep_lost_container
}

# To end a client that has only just begun would leave a container that nothing leads to.
ks_is_starting_one() {
    [ -n "$ks_client" ] && [ "$ks_action:$ks_is_local:$ks_table" = run:1:proc ] && [ -n "${ks_halt-}${ks_releasing-}" ] || return 1
    ks_now
    [ "$ks_clock" -lt "$((ks_client_start + 400))" ] && ks_identify "$ks_client"
}

# The client's container may have just ended, or be about to start. So this keeps what a later look needs:
# container:ENGINE:UID:EARLIEST-START:NAME. Of an engine elsewhere nothing can be found out.
ks_keep_lost_container() {
    [ -z "$ks_is_local" ] && { ks_keep_finding hidden container; return; }
    ks_name=
    case $ks_action:$ks_operands in run:*' --name'[=\ ]*) ks_name=${ks_operands#*' --name'?} && ks_name=${ks_name%% *} ;; esac
    case $ks_name in *[!A-Za-z0-9_.-]*) ks_name= ;; esac
    [ "$ks_action" != up ] || ks_client_start=0
    ks_keep_finding hidden "container:$ks_listed_by:$ks_client_start:$ks_name"
}

# ks_may_run_container FINDING: whether a container that runs now could be the one that was not found.
ks_may_run_container() {
    case $1 in *:*:*:*:*) ks_text=${1#*:} ;; *) return 0 ;; esac
    ks_name=${ks_text##*:} ks_text=${ks_text%:*}
    ks_earliest=${ks_text##*:} ks_listed_by='' ks_candidates=''
    ks_list_containers "${ks_text%:*}" || return 0
    ks_read_lines ks_consider_lost "$ks_containers"
    [ -n "$ks_candidates" ]
}

ks_consider_lost() {
    [ "$1" = container ] && [ "${3#/}" = "${ks_name:-${3#/}}" ] || return 0
    ks_start_of "$4"
    [ "${ks_value:-$ks_earliest}" -lt "$ks_earliest" ] || ks_candidates=1
}

# ks_parse_client WORD... sets ks_engine, ks_action (run, start, up or nothing) and ks_operands.
ks_parse_client() {
    ks_engine='' ks_action='' ks_operands='' ks_compose='' ks_previous='' ks_project_folder=''
    for ks_word; do
        case $ks_engine:$ks_action:$ks_word in
            ::docker | ::*/docker | ::podman | ::*/podman) ks_engine=${ks_word##*/} ;;
            ::*docker-compose | ::*podman-compose) ks_engine=${ks_word%-*} && ks_engine=${ks_engine##*/} ks_compose=1 ;;
            ::*) ;;
            *:';' | *:'&&' | *:'|' | *:'||') [ "${ks_action:-other}" = other ] || return 0; ks_engine='' ks_action='' ks_operands='' ;;
            ?*::*) ks_parse_option ;;
            *) ks_operands="$ks_operands $ks_word" ;;
        esac
        ks_previous=$ks_word
    done
    [ "$ks_action" != other ] || ks_action=
}

ks_parse_option() {
    case $ks_word in --*=*) ks_previous=${ks_word%%=*} ks_word=${ks_word#*=} ;; esac
    case $ks_compose:$ks_previous:$ks_word in
        *:-H:* | *:--host:* | *:--context:* | :-c:* | *:--url:* | *:--connection:*) ks_host=$ks_word ;;
        1:-p:* | 1:--project-name:*) ks_project=$ks_word ;;
        1:--project-directory:*) ks_project_folder=$ks_word ;;
        1:-f:* | 1:--file:*) case $ks_word in */*) : "${ks_project_folder:=${ks_word%/*}}" ;; esac ;;
        *:compose) ks_compose=1 ;;
        1:*:up) ks_action=up ;;
        1:*:run) ks_action=oneoff ;;
        :*:run) ks_action=run ;;
        :*:start | :*:attach) ks_action=start ;;
        *:exec | *:build | *:ps | *:logs | *:inspect | *:pull | *:stop | *:rm | *:wait) ks_action=other ;;
    esac
}

# ks_list_containers ENGINE:UID sets ks_containers to a row for each that runs, once in each round:
# container ID NAME PID IMAGE PROJECT SERVICE ONE-OFF POLICY FOLDER
ks_list_containers() {
    [ "$ks_listed_by" != "$1" ] || return 0
    ks_listed_by=$1 ks_containers='' ks_ids=''
    ks_label='{{or (index .Config.Labels "com.docker.compose'
    if ks_engine_call "$1" ps --no-trunc --format 'id {{.ID}}'; then
        ks_read_lines ks_read_container_id
        [ -n "$ks_ids" ] || return 0
        # One that has ended since fails the call, and the others are still listed.
        # shellcheck disable=SC2086
        ks_engine_call "$1" container inspect --format "container {{.ID}} {{.Name}} {{.State.Pid}} {{.Config.Image}} \
            $ks_label.project\") \"-\"}} $ks_label.service\") \"-\"}} $ks_label.oneoff\") \"-\"}} \
            {{or .HostConfig.RestartPolicy.Name \"no\"}} $ks_label.project.working_dir\") \"-\"}}" $ks_ids
        case $ks_code:$ks_said in 0:* | *[Nn]'o such '[co]*) ks_containers=$ks_said && return ;; esac
    fi
    # An engine that is down has no container left, unless a shim still runs one.
    [ -n "$ks_shims" ] || [ "$ks_table" != proc ] || return 0
    ks_gist && ks_put engine_trouble "cannot ask ${1%%:*} about its containers: $ks_gist"
    ks_listed_by=
    return 1
}

ks_read_container_id() { [ "$1" != id ] || ks_ids="$ks_ids $2"; }

# ks_engine_call ENGINE:UID[:ID] ARGUMENT...
ks_engine_call() {
    ks_engine_of "$1"
    shift
    # shellcheck disable=SC2086
    ks_call_as "$ks_engine_user" $ks_engine_words "$@"
}

ks_engine_of() {
    ks_engine_user=${1#*:} && ks_engine_user=${ks_engine_user%%:*} ks_engine_words=${1%%:*}
    [ -z "$ks_engine_user" ] || [ ! -d "/run/user/$ks_engine_user" ] ||
        ks_engine_words="env XDG_RUNTIME_DIR=/run/user/$ks_engine_user $ks_engine_words"
}

ks_consider_start() {
    [ "$1" = container ] || return 0
    ! ks_in "${3#/}" "$ks_operands" && ! ks_in "$2" "$ks_operands" || ks_matches="$ks_matches $2"
}

# With no name, it is the one container of that image and command that is younger than the client.
ks_consider_run() {
    [ "$1" = container ] || return 0
    ks_image=${5##*/} && ks_image=${ks_image%:latest} ks_options='' ks_after='' ks_has_image=''
    set -f
    for ks_word in $ks_operands; do
        case $ks_has_image:${ks_word##*/} in
            1:*) ks_after="$ks_after $ks_word" ;;
            :"$ks_image" | :"$ks_image:latest") ks_has_image=1 ;;
            *) ks_options="$ks_options $ks_word" ;;
        esac
    done
    set +f
    case "$ks_has_image$ks_options " in
        *" --name"[=\ ]"${3#/} "*) case $ks_has_image$ks_options in 1* | *\$*) ks_matches="$ks_matches $2" ;; esac ;;
        *" --name"[=\ ]*) ;;
        1*) ks_is_clients "$2" "$4" && ks_matches="$ks_matches $2" ;;
    esac
}

# ks_is_clients ID PID
ks_is_clients() {
    ks_start_of "$2"
    [ -n "$ks_client" ] && [ "${ks_value:-0}" -ge "$ks_client_start" ] || return 1
    [ -n "$ks_after" ] || return 0
    ks_engine_call "$ks_listed_by" container inspect --format 'command {{join .Config.Cmd " "}}' "$1"
    [ "${ks_said##*command }" = "${ks_after# }" ]
}

ks_consider_up() { [ "${8-}" = True ] || ks_consider_service "$@"; }

ks_consider_oneoff() {
    ks_start_of "${4-0}"
    [ "${8-}" != True ] || [ -z "$ks_client" ] || [ "${ks_value:-0}" -lt "$ks_client_start" ] || ks_consider_service "$@"
}

ks_consider_service() {
    [ "$1" = container ] && [ "$6" != - ] || return 0
    case $ks_project_folder in /*) ks_folder=$ks_project_folder ;; *) ks_folder=$ks_client_folder/$ks_project_folder ;; esac
    # shellcheck disable=SC3013
    if [ -n "$ks_project" ]; then [ "$6" = "$ks_project" ]; else [ "${ks_row#*" $9 "}" -ef "$ks_folder" ]; fi || return 0
    ks_in "$6" "$ks_projects" || ks_projects="$ks_projects $6"
    ks_services='' ks_previous=''
    set -f
    for ks_word in $ks_operands; do
        case $ks_previous:$ks_word in
            *:-* | -t:* | --timeout:* | --scale:* | --pull:* | --exit-code-from:* | --wait-timeout:* | --*attach:*) ;;
            *) ks_services="$ks_services $ks_word" ;;
        esac
        ks_previous=$ks_word
    done
    set +f
    [ -n "$ks_services" ] && ! ks_in "$7" "$ks_services" || ks_matches="$ks_matches $2"
}

# Refuses the current daemon if a protected one runs in one of its containers.
ks_check_containers() {
    ks_get running_containers
    for ks_container in $ks_value; do
        ks_list_containers "${ks_container%:*}"
        ks_read_lines ks_check_container "$ks_containers"
    done
}

ks_check_container() {
    [ "$1 ${2-}" = "container ${ks_container##*:}" ] || return 0
    ks_remark_once "with container ${3#/}"
    [ "$9" != always ] || { ks_put restarts 1 && ks_remark_once 'its engine starts that again when it restarts'; }
    ks_inner=$4
    ks_find_protected ks_is_inside || return 0
    ks_put refused "protected $ks_guard runs in its container ${3#/}; start the two apart"
}

ks_is_inside() {
    for ks_pid in $pids; do
        # shellcheck disable=SC3013
        [ ! "$ks_proc/$ks_pid/ns/mnt" -ef "$ks_proc/$ks_inner/ns/mnt" ] || return 0
    done
    return 1
}

# A stop through the engine also keeps a restart policy from starting the container again.
ks_stop_containers() {
    ks_get running_containers
    for ks_container in $ks_value; do
        ks_get stopped_containers
        ! ks_in "$ks_container" "$ks_value" || continue
        ks_put stopped_containers "$ks_value $ks_container"
        (
            ks_limit=$((grace / 100 + 60))
            ks_engine_call "$ks_container" stop -t "$((grace / 100 + 2))" "${ks_container##*:}"
        ) >/dev/null 2>&1 &
    done
}

ks_kill_containers() {
    ks_get running_containers
    for ks_container in $ks_value; do ks_engine_call "$ks_container" kill "${ks_container##*:}"; done
}

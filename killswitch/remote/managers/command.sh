# shellcheck shell=sh disable=SC2034,SC2154
# A daemon with control commands of its own. Only `status` is believed: 0 running, 3 stopped.
#
# Reads: m_status, m_stop, m_kill and m_start. Sets: state, why and fault.

command_probe() {
    ks_as '' sh -c "$m_status" >/dev/null 2>&1
    command_status=$?
    case $command_status in
        0) ks_set state up && command_explain ;;
        3) ks_set state down && ks_set why '' ;;
        124 | 137) ks_set state unknown && ks_set why "status gave no answer in ${ks_limit}s" ;;
        *) ks_set state unknown && ks_set why "status exited $command_status; it must exit 0 (running) or 3 (stopped)" ;;
    esac
}

command_explain() {
    [ -n "${command_stopper-}" ] || return 0
    if kill -0 "$command_stopper" 2>/dev/null; then
        ks_set why 'stop has not returned'
        return
    fi
    wait "$command_stopper"
    ks_set why "stop exited $?, and status says it is running"
    command_stopper=
}

# It may take longer than the grace, and cutting it short would not help.
command_stop() {
    ks_within "$((grace / 100 + 60))" sh -c "$m_stop" >/dev/null 2>&1 &
    command_stopper=$!
}

command_kill() {
    [ -z "$m_kill" ] || ks_as '' sh -c "$m_kill" >/dev/null 2>&1
}

command_start() {
    if [ -z "$m_start" ]; then
        ks_set fault 'start by hand (it has no start command), then resume again'
    elif ! command_error=$(ks_launch '' "${ks_start_folder:-$PWD}" "$m_start" 2>&1); then
        ks_set fault "cannot run its start command: $command_error"
    fi
}

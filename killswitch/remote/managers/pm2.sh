# shellcheck shell=sh disable=SC2034,SC2154
# pm2 apps. Any `pm2` command starts a daemon if it finds none, and takes a name that it does not
# know for a namespace or an id. So lib/pm2.js talks to the daemon's socket instead.
#
# Reads: m_app, m_user and m_home. Sets: state, why, roots, mark, unaware, restarter and fault.

# pm2_call ACTION [ARGUMENT...]. sudo's PATH often lacks node, so the daemon's own is the fallback.
pm2_call() {
    # shellcheck disable=SC2016
    ks_call sh -c '
        proc=$1 home=${2:-${PM2_HOME:-$HOME/.pm2}} script=$3
        shift 3
        { read -r daemon <"$home/pm2.pid"; } 2>/dev/null
        [ -O "$proc/$daemon" ] || daemon=none
        for node in node "$proc/$daemon/exe" "$HOME"/.nvm/versions/node/*/bin/node; do
            command -v "$node" >/dev/null && exec "$node" -e "$script" -- "$home" "$@"
        done
        echo "no node on this server, or pm2 is not running"
        exit 1
    ' pm2 "$ks_proc" "$m_home" "$ks_pm2_js" "$m_app" "$@"
}

pm2_probe() {
    ks_begin_probe
    ks_set mark "name=$m_app"
    pm2_all='' pm2_up='' pm2_alive='' pm2_watches='' pm2_cron='' pm2_saved=''
    if [ -n "$m_user" ] && ! ks_account "$m_user"; then
        ks_state missing "no user $m_user on this server"
    elif ! pm2_call list; then
        ks_gist
        ks_state unknown "cannot ask pm2: $ks_gist"
        ! ks_is_protected || pm2_read_pid_files
    else
        pm2_read_list
        [ "$state" != up ] || ks_set unaware 1
    fi
}

pm2_read_list() {
    ks_read_lines pm2_read_row
    [ -n "$pm2_all" ] || { ks_state missing "$m_app not found in pm2" && return; }
    ks_sum_up "$pm2_all" "$pm2_up" "$pm2_alive"
    [ -n "$pm2_watches$pm2_cron$pm2_saved" ] || ks_hold_loosely
}

# instance NUMBER STATUS PID, watch NUMBER JSON, cron, or saved. Instances are counted from 0,
# because pm2's ids change when it restarts.
pm2_read_row() {
    case $1:${3-} in
        instance:online) pm2_up="$pm2_up $2" ;;
        watch:*) pm2_watches=$pm2_watches$ks_row$ks_nl ;;
        cron:) pm2_cron=1 ;;
        saved:) pm2_saved=1 ;;
    esac
    [ "$1" = instance ] || return 0
    pm2_all="$pm2_all $2"
    case $3 in stopped | errored) return 0 ;; esac
    pm2_alive="$pm2_alive $2"
    ks_set why "pm2 says $3"
    ks_add_root "$4"
}

pm2_find_home() {
    pm2_home=${PM2_HOME:-$HOME/.pm2}
    [ -z "$m_user" ] || { ks_account "$m_user" && pm2_home=$ks_home/.pm2; }
    pm2_home=${m_home:-$pm2_home}
}

# `name` is a common variable, and each user has a pm2 of their own.
pm2_claims() {
    ks_variable "$1" pm_id
    [ -n "$ks_value" ] || return 1
    pm2_find_home
    ks_variable "$1" PM2_HOME
    ks_is_same_path "$1" "$ks_value/rpc.sock" "$pm2_home/rpc.sock"
}

# With no answer, a protected app still has to be kept from other daemons' patterns.
pm2_read_pid_files() {
    pm2_find_home
    pm2_stem=$(printf %s "$m_app" | tr -c 'A-Za-z0-9.-' -)
    for pm2_file in "$pm2_home/pids/$pm2_stem"-[0-9]*.pid; do
        case ${pm2_file##*/"$pm2_stem"-} in *[!0-9]*.pid) continue ;; esac
        pm2_pid=
        [ ! -f "$pm2_file" ] || { read -r pm2_pid <"$pm2_file"; } 2>/dev/null
        ks_add_root "$pm2_pid"
    done
}

pm2_note() {
    for pm2_instance in $pm2_alive; do ks_fact_once ran "$pm2_instance"; done
    ks_read_lines pm2_note_watch "$pm2_watches"
    [ -z "$pm2_cron" ] || ks_set restarter 'its cron_restart'
    [ -z "$pm2_saved" ] || ks_remark_once 'pm2 resurrect will start it again, as at a reboot'
}

pm2_note_watch() { ks_fact_once watch "$2" "${ks_row#watch * }"; }

# Acts only on what the last probe saw, so that nothing changes before it is noted.
pm2_stop() {
    ks_ask_again
    [ -n "$pm2_watches" ] || [ "$why" != 'pm2 says stopping' ] || [ -n "$pm2_up" ] || return 0
    [ -n "$pm2_alive$pm2_watches" ] || return 0
    pm2_note
    pm2_call stop
    pm2_watches=
}

# A change to a watched file starts even an app that is down.
pm2_hold() { [ -z "$pm2_watches" ] || pm2_stop; }

pm2_release() {
    [ -z "$forget" ] && ks_recall watch || return 0
    pm2_probe
    ks_find_wanted "$pm2_all"
    for pm2_instance in $pm2_all; do
        ks_recall watch "$pm2_instance" || continue
        if [ "$ks_recalled" = true ]; then
            pm2_call watch "$pm2_instance" || { ks_gist && ks_set fault "cannot turn its watch back on: $ks_gist"; }
        elif [ -z "$wanted" ] || ! ks_in "$pm2_instance" "$ks_wanted" || ks_in "$pm2_instance" "$pm2_alive"; then
            ks_remark_once "its watch of $ks_recalled stays off: pm2 sets one only as it starts an app"
        fi
    done
}

pm2_start() {
    ks_find_wanted "$pm2_all"
    set --
    for pm2_instance in $ks_wanted; do
        ! ks_in "$pm2_instance" "$pm2_alive" || continue
        ks_recall watch "$pm2_instance"
        set -- "$@" "$pm2_instance" "${ks_recalled:-false}"
    done
    pm2_call start "$@" || { ks_gist && ks_set fault "pm2 did not start it: $ks_gist"; }
}

pm2_rehearse() {
    [ -z "$pm2_cron" ] || ks_caution 'can restart: pm2 keeps the cron_restart of a stopped app; remove it'
    [ -z "$pm2_saved" ] || ks_caution 'can restart: pm2 resurrect starts it, as at a reboot; systemd can hold it'
}

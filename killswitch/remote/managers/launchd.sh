# shellcheck shell=sh disable=SC2034,SC2154
# launchd jobs. KeepAlive undoes `launchctl stop`, so a job is booted out, and `disable` holds it.
# Only `print` tells the state: bootout exits 0 while the process still runs.
# Root reaches every domain, and a user may lack one that root's session has, so no call changes user.
#
# Reads: m_label, m_user and m_plist. Sets: state, why, held, roots, mark and fault.

launchd_library=/Library

# Sets launchd_domains and launchd_home. With no `user`, the agents are those of the login.
launchd_find_domains() {
    ks_is_root
    ks_account "${m_user:-${SUDO_UID:-$ks_uid}}" || return 1
    launchd_home=$ks_home launchd_own=user/$ks_login_uid
    launchd_domains="gui/$ks_login_uid $launchd_own"
    [ -n "$m_user" ] || launchd_domains="system $launchd_domains"
}

launchd_probe() {
    ks_begin_probe
    launchd_loaded='' launchd_alive='' launchd_up='' launchd_jobs='' launchd_trouble='' launchd_unseen=''
    ks_has launchctl || { ks_state missing 'no launchctl on this server' && return; }
    launchd_find_domains || { ks_state missing "no user $m_user on this server" && return; }
    for launchd_domain in $launchd_domains; do launchd_print; done
    if [ -n "$launchd_trouble" ]; then
        ks_state unknown "cannot ask launchd: $launchd_trouble"
    elif [ -n "$launchd_loaded" ]; then
        launchd_sum_up
    else
        launchd_read_absence
    fi
    ks_set mark "XPC_SERVICE_NAME=$m_label"
}

# Every user may run an agent of this label.
launchd_claims() {
    launchd_find_stores
    ks_in system "$launchd_stores" || [ "user/$(ps -o uid= -p "$1" | tr -d ' ')" = "$launchd_own" ]
}

# 113 is no such job, and 112 no such domain. 125 is what a login over SSH may get for a GUI's.
launchd_print() {
    ks_call_as '' launchctl print "$launchd_domain/$m_label"
    case $ks_code:$launchd_domain in
        0:*) launchd_read_job ;;
        113:* | 112:*/*) ;;
        125:gui/*) ks_is_root || launchd_unseen=$launchd_domain ;;
        *) ks_gist && launchd_trouble=$ks_gist ;;
    esac
}

# launchd_field NAME sets launchd_value. Nested blocks, with two tabs or more, have a `state` too.
launchd_field() {
    launchd_value=
    case $ks_said in *"$ks_nl$ks_tab$1 = "*)
        launchd_value=${ks_said#*"$ks_nl$ks_tab$1 = "} && launchd_value=${launchd_value%%"$ks_nl"*}
        ;;
    esac
}

launchd_read_job() {
    launchd_kind=demand
    case $ks_said in
        *'run interval = '* | *com.apple.launchd.calendarinterval*) launchd_kind=timer ;;
        *'runatload = 1'* | *'keepalive = 1'*) launchd_kind=eager ;;
    esac
    launchd_field properties
    case $launchd_kind:$launchd_value in demand:*runatload* | demand:*keepalive*) launchd_kind=eager ;; esac
    launchd_field path
    launchd_jobs="$launchd_jobs$launchd_domain $launchd_kind $launchd_value$ks_nl"
    launchd_loaded="$launchd_loaded $launchd_domain"
    launchd_field pid && launchd_pid=$launchd_value
    launchd_field state
    case $launchd_value:$launchd_pid in
        :*) launchd_trouble='its print shows no state' ;;
        'not running:' | waiting: | exited:) launchd_read_idle && return ;;
        running:*) launchd_up="$launchd_up $launchd_domain" ;;
    esac
    launchd_alive="$launchd_alive $launchd_domain"
    ks_set why "launchd says $launchd_value"
    ks_add_root "$launchd_pid"
}

# To a resume, a job on a timer is back once it is loaded.
launchd_read_idle() {
    if [ "$launchd_kind" = timer ] && ks_recall ran "$launchd_domain" && ! ks_is_held; then
        launchd_up="$launchd_up $launchd_domain" launchd_alive="$launchd_alive $launchd_domain"
    fi
}

launchd_sum_up() {
    launchd_all=$launchd_loaded
    for launchd_domain in $launchd_domains; do
        ! ks_recall ran "$launchd_domain" || launchd_all="$launchd_all $launchd_domain"
    done
    ks_sum_up "$launchd_all" "$launchd_up" "$launchd_alive"
}

# launchd answers alike for a job that is booted out and for a misspelt one.
launchd_read_absence() {
    ks_get noted
    if [ -n "$ks_value" ] || ks_recall loaded || ks_was_noted loaded; then
        ks_state down
    elif [ -n "$launchd_unseen" ]; then
        ks_state unknown "this login cannot see $launchd_unseen; set sudo: true"
        return
    elif launchd_find_plist; then
        ks_state down
    else
        ks_state missing "$m_label not found in $launchd_domains; for another's agent, set user"
        return
    fi
    ks_is_held || return 0
    launchd_find_stores
    for launchd_domain in $launchd_stores; do
        launchd_is_disabled "$launchd_domain" || return 0
    done
    ks_set held 1
}

launchd_find_plist() {
    for launchd_plist in "$m_plist" "$launchd_home/Library/LaunchAgents/$m_label.plist" \
        "$launchd_library/LaunchAgents/$m_label.plist" "$launchd_library/LaunchDaemons/$m_label.plist"; do
        case $m_user:$launchd_plist in ?*:*/LaunchDaemons/*) continue ;; esac
        [ ! -f "$launchd_plist" ] || return 0
    done
    launchd_plist=
    return 1
}

# Sets launchd_stores to the domains that could load it. A user's two domains share their overrides,
# and only user/ is there with nobody at the screen.
launchd_find_stores() {
    launchd_stores='' launchd_seen=${launchd_seen-}$launchd_loaded
    if [ -z "$launchd_seen" ]; then
        launchd_seen=$(cat "$ks_dir/undo/$key".*.* 2>/dev/null | awk -F '\t' '$1 == "loaded" { printf " %s", $2 }')
    fi
    if [ -z "$launchd_seen" ] && launchd_find_plist; then
        case $m_user:$launchd_plist in ?*:* | */LaunchAgents/*) launchd_seen=$launchd_own ;; *) launchd_seen=system ;; esac
    fi
    ! ks_in system "$launchd_seen" || launchd_stores=system
    case $launchd_seen in */*) launchd_stores="$launchd_stores $launchd_own" ;; esac
    : "${launchd_stores:=$launchd_own}"
}

# 0 if it is disabled, 1 if not, 2 for no answer. macOS says `true` before version 13.
launchd_is_disabled() {
    ks_call_as '' launchctl print-disabled "$1" || return 2
    # A later block lists login items in the same form.
    case ${ks_said%%'login item'*} in *"\"$m_label\" => true"* | *"\"$m_label\" => disabled"*) return 0 ;; esac
    return 1
}

launchd_note() {
    for launchd_domain in $launchd_alive; do ks_fact_once ran "$launchd_domain"; done
    ks_read_lines launchd_note_job "$launchd_jobs"
}

# DOMAIN KIND PATH
launchd_note_job() {
    ks_fact_once loaded "$1" "$2 ${ks_row#* * }"
    case $m_plist:${3-} in :/* | ?*:*) ;; *) ks_remark_once 'launchd names no plist for it, so resume needs the plist key' ;; esac
}

launchd_stop() {
    [ -n "$launchd_loaded" ] || { ks_ask_again && return; }
    launchd_note
    for launchd_domain in $launchd_loaded; do
        ks_ask_as '' launchctl bootout "$launchd_domain/$m_label"
    done
}

# `disable` only bars the next load, so an idle job is booted out too, with its timers and sockets.
launchd_hold() {
    launchd_find_stores
    for launchd_domain in $launchd_stores; do
        launchd_is_disabled "$launchd_domain" && continue
        ks_fact_once enabled "$launchd_domain"
        ks_call_as '' launchctl disable "$launchd_domain/$m_label" && continue
        ks_gist
        ks_set fault "not held: $ks_gist; set sudo: true"
    done
    [ "$state" = down ] || return 0
    launchd_note
    for launchd_domain in $launchd_loaded; do
        ks_call_as '' launchctl bootout "$launchd_domain/$m_label"
    done
}

launchd_release() {
    ks_has launchctl && launchd_find_domains || return 0
    ks_each_fact enabled launchd_enable
    [ -z "$fault$forget" ] || return 0
    launchd_probe
    for launchd_domain in $launchd_domains; do
        ! ks_recall ran "$launchd_domain" || continue
        ks_recall loaded "$launchd_domain" || continue
        ! ks_in "$launchd_domain" "$launchd_loaded" || continue
        case $ks_recalled in
            eager\ *) ks_remark 'left unloaded, as loading would start it' ;;
            *) launchd_load ;;
        esac
    done
}

launchd_enable() {
    ks_call_as '' launchctl enable "$1/$m_label"
    launchd_is_disabled "$1"
    [ $? = 1 ] || ks_set fault "cannot enable $1/$m_label; set sudo: true"
}

# Loads it into launchd_domain. One that was loaded though disabled is left so again.
launchd_load() {
    ks_recall loaded "$launchd_domain"
    launchd_plist=${m_plist:-${ks_recalled#* }}
    case $launchd_plist in /*) ;; *) launchd_find_plist ;; esac
    if [ -z "$launchd_plist" ]; then
        ks_set fault 'start by hand (its plist is not known), then resume again'
    elif launchd_is_disabled "$launchd_domain"; then
        ks_call_as '' launchctl enable "$launchd_domain/$m_label"
        launchd_bootstrap
        ks_call_as '' launchctl disable "$launchd_domain/$m_label"
    else
        launchd_bootstrap
    fi
}

# bootstrap exits 5 or 37 while the old job lingers.
launchd_bootstrap() {
    for launchd_wait in 10 20 40 80 0; do
        ks_call_as '' launchctl bootstrap "$launchd_domain" "$launchd_plist" && return
        case $ks_code in 5 | 37) ks_sleep "$launchd_wait" ;; *) break ;; esac
    done
    ks_set fault "cannot load $launchd_plist into $launchd_domain: ${ks_said%%"$ks_nl"*}"
}

launchd_start() {
    ks_recall ran || ks_set fault 'start by hand (the note of its domain is lost), then resume again'
    for launchd_domain in $launchd_domains; do
        ks_recall ran "$launchd_domain" || continue
        ! ks_in "$launchd_domain" "$launchd_up" || continue
        if ks_in "$launchd_domain" "$launchd_alive" || ! ks_in "$launchd_domain" "$launchd_loaded"; then launchd_load; fi
        ks_recall loaded "$launchd_domain"
        case $fault:$ks_recalled in :timer\ *) ;; :*) ks_call_as '' launchctl kickstart "$launchd_domain/$m_label" ;; esac
    done
}

launchd_rehearse() {
    launchd_find_stores
    ks_is_root || ! ks_in system "$launchd_stores" || ks_flaw "only root may stop a system job; set sudo: true"
}

# shellcheck shell=sh disable=SC2034,SC2154
# The dead-man's switch. A watcher (lib/watcher.sh) has the whole halt in its memory, and a renewal is a
# signal to it, so neither needs a byte of disk. Empty files in lease/ say who takes part:
#
#   OWNER.BOOT.watcher.PID-START         the watcher, which ends when this file goes
#   OWNER.BOOT.holder.CONTROLLER.UNTIL   a controller, and when its hold lapses by ks_clock
#
# Reads: ks_dir, ks_owner, ks_controller, ks_lease and ks_tick. Sets: ks_lapsed_at and ks_lapsed_stamp.

ks_open_lease() {
    ks_boot
    ks_now
    ks_leases=$ks_dir/lease/$ks_owner.$ks_boot
    ks_find_watchers "$ks_leases.watcher"
    ks_keepers='' ks_posts=''
    for ks_file in "$ks_leases".watcher.*; do
        ks_rival=${ks_file##*.}
        if ks_is_ours "$ks_file" && ks_in "$ks_rival" "$ks_watchers"; then
            ks_keepers="$ks_keepers ${ks_rival%-*}" ks_posts="$ks_posts $ks_rival"
        elif [ -e "$ks_file" ]; then
            rm -f -- "$ks_file" 2>/dev/null
        fi
    done
}

# Fails if there is no watcher to tell.
ks_tell_watchers() {
    # shellcheck disable=SC2086
    [ -n "$ks_keepers" ] && kill "-$1" $ks_keepers 2>/dev/null
}

ks_dismiss_watchers() {
    ks_tell_watchers TERM
    for ks_rival in $ks_posts; do rm -f -- "$ks_leases.watcher.$ks_rival" 2>/dev/null; done
}

# A server that arms itself at its boot has no controller.
ks_hold_lease() {
    [ -n "$ks_controller" ] || return 0
    set -- "$ks_leases.holder.$ks_controller".*
    [ -e "$ks_leases.holder.$ks_controller.$((ks_clock + ks_lease))" ] && return
    ks_create "$ks_leases.holder.$ks_controller.$((ks_clock + ks_lease))" '' && rm -f -- "$@" 2>/dev/null
}

ks_renew_lease() {
    ks_open_lease
    ks_tell_watchers USR1 || return 0
    ks_hold_lease
    ks_emit leased
}

# ks_arm_lease SCRIPT. The earlier watcher goes only once the new one is at its post.
ks_arm_lease() {
    ks_open_lease
    ks_tell_watchers USR1
    ks_make_folders
    mkdir -p -- "$ks_dir/lease" 2>/dev/null
    for ks_file in "$ks_dir/lease/$ks_owner".*; do
        case $ks_file in "$ks_leases".*) ;; *) rm -f -- "$ks_file" 2>/dev/null ;; esac
    done
    ks_hold_lease
    ks_start_watcher "$1" || return 0
    ks_dismiss_watchers
    ks_emit leased
}

# Disarms, unless another controller's hold has yet to lapse. Then this counts as a renewal.
ks_leave_lease() {
    ks_open_lease
    for ks_file in "$ks_leases".holder.*; do
        [ -e "$ks_file" ] || continue
        case $ks_file in
            "$ks_leases.holder.$ks_controller".*) ;;
            *) [ "${ks_file##*.}" -gt "$ks_clock" ] 2>/dev/null && ks_shared=1 && continue ;;
        esac
        rm -f -- "$ks_file" 2>/dev/null
    done
    if [ -z "${ks_shared-}" ]; then
        ks_dismiss_watchers
    elif ks_tell_watchers USR1; then
        ks_emit shared
    fi
}

# The watcher's own life. It succeeds when the lease has run out.
ks_watch_lease() {
    ks_heard=1
    trap 'ks_heard=1' USR1
    cd / && ks_boot && ks_take_post "$ks_dir/lease/$ks_owner.$ks_boot.watcher" || return 1
    while [ -e "$ks_post" ]; do
        ks_now
        [ -z "$ks_heard" ] || ks_heard='' ks_due=$((ks_clock + ks_lease))
        if [ "$ks_clock" -ge "$ks_due" ]; then
            trap : TERM
            rm -f -- "$ks_post"
            ks_lapsed_at=$(date -u +%Y-%m-%dT%H:%M:%SZ) ks_lapsed_stamp=$(date -u +%Y%m%dT%H%M%SZ)
            return 0
        fi
        ks_sleep "$ks_tick"
    done
    return 1
}

# shellcheck shell=sh disable=SC2034,SC2154
# Revokes a SQLite registry from where the file is, and emits the verdict as a step.
# The job defines ks_way_HS for each way to do it: H, hex replacements only; S, save the originals.

# Gives up only what stands in the way, as the controller does between its own attempts.
ks_revoke() {
    ks_hex=0 ks_save=1 ks_waited='' ks_unsaved_why=''
    until ks_try_revoke || ks_figure committed; do
        case $ks_error in
            *'is locked'*)
                [ -z "$ks_waited" ] || break
                ks_waited=1
                continue
                ;;
        esac
        ks_figure due || break
        [ "$ks_exit" -lt 126 ] || break
        case $ks_hex$ks_save$ks_error in
            0?*constraint*failed*) ks_hex=1 ;;
            ?1*) ks_save=0 ks_unsaved_why=$ks_error ;;
            *) break ;;
        esac
    done
    ks_judge_revoke
}

ks_try_revoke() {
    ks_said=$(
        # shellcheck disable=SC2317
        ks_emit() { printf '%s\n%s\n' "$2" "$3"; }
        "ks_way_$ks_hex$ks_save"
    )
    ks_exit=${ks_said%%"$ks_nl"*}
    # A trigger's message may quote a token.
    ks_error=$(printf '%s\n' "$ks_said" | sed -e '/^ks /d' -e '/^[0-9]*$/d' -e 's/^[A-Za-z ]*rror[^:]*: //' \
        -e 's/[A-Za-z0-9+=]\{32,\}/.../g' -e q)
    [ "$ks_exit" = 0 ] && ks_figure end
}

# ks_figure NAME sets ks_figure, and fails if the script did not get that far.
ks_figure() {
    ks_figure=0
    case $ks_said in *"${ks_nl}ks $1 "*) ;; *) return 1 ;; esac
    ks_figure=${ks_said#*"${ks_nl}ks $1 "} && ks_figure=${ks_figure%%"$ks_nl"*}
}

ks_any() { ks_figure "$1" && [ "$ks_figure" != 0 ]; }

ks_judge_revoke() {
    if [ "$ks_exit" = 0 ] && ks_figure end && ks_figure live; then
        ks_judge_counts
    elif ks_figure committed; then
        ks_emit step 0 unknown 0 "changed, but not read back: $ks_error" 0
    elif [ -n "$ks_error" ] && [ "$ks_exit" -lt 126 ]; then
        ks_emit step 0 failed 0 "$ks_database: $ks_error" 0
    else
        ks_emit step 0 unknown 0 "SQLite ended half-way, with status $ks_exit" 0
    fi
}

ks_judge_counts() {
    ks_surprises
    if ks_any live; then
        ks_emit step 0 failed 0 "tokens still live: $ks_figure; a trigger undoes the update, or something issues more" 0
    elif ks_any due; then
        [ -z "$ks_unsaved_why" ] || ks_also="; the originals could not be saved ($ks_unsaved_why), so issue new ones$ks_also"
        ks_emit step 0 'done' 1 "tokens revoked: $ks_figure$ks_also" 0
    elif ks_any revoked; then
        ks_emit step 0 already 1 "tokens already revoked: $ks_figure$ks_also" 0
    else
        ks_emit step 0 failed 0 "no token is selected; check the database, and any keep and where" 0
    fi
}

ks_surprises() {
    ks_also=
    ks_check_kept
    ! ks_any undecided || ks_also="$ks_also; left live because where is NULL: $ks_figure"
    ! ks_any shared || ks_also="$ks_also; revoked tokens that a spared row also holds: $ks_figure"
}

ks_check_kept() {
    ks_kept=0
    while ks_figure "kept_$ks_kept"; do
        [ "$ks_figure" != 0 ] || { ks_also='; a value in keep matches no row' && return; }
        ks_kept=$((ks_kept + 1))
    done
}

# shellcheck shell=sh disable=SC2016,SC2034,SC2154
# Workloads in a cluster. They are down when none would make a pod and no pod of theirs is left.
#
# Reads: m_context, m_namespace, m_kubeconfig, and m_resources or m_selector.
# Sets: state, why, doubt, parts and fault.

kubernetes_pause=autoscaling.keda.sh/paused-replicas
kubernetes_kinds=deployments,statefulsets,cronjobs,jobs

# kubectl's templates turn objects into rows of words, with - for nothing.
# object KIND NAME UID REPLICAS SUSPEND FINISHED OWNER-KIND OWNER-NAME KEEPER WHEN-SCALED SELECTOR
# The selector has ~ for each space.
# A keeper would put it back. Before version 3, Argo CD marks its objects with a label that Helm uses too.
kubernetes_object='{{define "row"}}
    {{- $over := "-"}}{{$keeper := "-"}}
    {{- with .status}}{{range .conditions}}
        {{- if and (eq .status "True") (eq .type "Complete" "Failed")}}{{$over = "over"}}{{end}}
    {{- end}}{{end}}
    {{- with .metadata.labels}}{{if index . "app.kubernetes.io/instance"}}{{$keeper = "instance"}}{{end}}{{end}}
    {{- with .metadata.annotations}}
        {{- if index . "meta.helm.sh/release-name"}}{{$keeper = "-"}}{{end}}
        {{- if index . "argocd.argoproj.io/tracking-id"}}{{$keeper = "argo"}}{{end}}
    {{- end}}
    {{- with .metadata.labels}}
        {{- if index . "argocd.argoproj.io/instance"}}{{$keeper = "argo"}}{{end}}
        {{- if index . "kustomize.toolkit.fluxcd.io/name"}}{{$keeper = "flux"}}{{end}}
        {{- if index . "helm.toolkit.fluxcd.io/name"}}{{$keeper = "flux"}}{{end}}
    {{- end -}}
    object {{.kind}} {{.metadata.name}} {{.metadata.uid}} {{or .spec.replicas 0}} {{or .spec.suspend false}}
    {{- " "}}{{$over}} {{template "owner" .}} {{$keeper}}
    {{- " "}}{{with .spec.persistentVolumeClaimRetentionPolicy}}{{or .whenScaled "-"}}{{else}}-{{end}}
    {{- " "}}-{{with .spec.selector}}
        {{- range $key, $value := .matchLabels}},{{$key}}={{$value}}{{end}}
        {{- range .matchExpressions}},
            {{- if eq .operator "DoesNotExist"}}!{{end}}{{.key}}
            {{- if eq .operator "In"}}~in~({{else if eq .operator "NotIn"}}~notin~({{end}}
            {{- range $at, $value := .values}}{{if $at}},{{end}}{{$value}}{{end}}{{if .values}}){{end}}
        {{- end}}
    {{- end}}
{{end}}'

# pod NAME PHASE LEAVING OWNER-KIND OWNER-NAME TEMPLATE-HASH
kubernetes_pod='{{define "row"}}
    {{- $hash := "-"}}{{with .metadata.labels}}{{$hash = or (index . "pod-template-hash") "-"}}
        {{- with index . "rollouts-pod-template-hash"}}{{$hash = printf "rollout:%s" .}}{{end}}{{end -}}
    pod {{.metadata.name}} {{or .status.phase "Pending"}} {{or .metadata.deletionTimestamp "-"}}
    {{- " "}}{{template "owner" .}} {{$hash}}
{{end}}'

# scaler NAME KIND TARGET PAUSED-AT
kubernetes_scaler='{{define "row"}}
    {{- $at := "-"}}{{with .metadata.annotations}}{{$at = or (index . "'$kubernetes_pause'") "-"}}{{end -}}
    scaler {{.metadata.name}} {{or .spec.scaleTargetRef.kind "Deployment"}} {{.spec.scaleTargetRef.name}} {{$at}}
{{end}}'

kubernetes_rows='{{define "owner"}}
    {{- $kind := "-"}}{{$name := "-"}}
    {{- range .metadata.ownerReferences}}
        {{- if or .controller (eq $kind "-")}}{{$kind = .kind}}{{$name = .name}}{{end}}
    {{- end}}{{$kind}} {{$name}}
{{- end}}
{{- if .metadata.name}}{{template "row" .}}{{else}}{{range .items}}{{template "row" .}}{{end}}{{end}}'

kubernetes_ctl() {
    ks_call kubectl "--context=$m_context" ${m_namespace:+"--namespace=$m_namespace"} \
        ${m_kubeconfig:+"--kubeconfig=$m_kubeconfig"} "$@"
}

# kubernetes_get ROW-TEMPLATE READER WHAT...
kubernetes_get() {
    kubernetes_template=$1$kubernetes_rows kubernetes_reader=$2
    shift 2
    kubernetes_ctl get "$@" -o "go-template=$kubernetes_template" && ks_read_lines "$kubernetes_reader"
}

# kubernetes_name KIND NAME sets kubernetes_name as the inventory would write it.
kubernetes_name() {
    case $1 in
        Deployment) kubernetes_name=deployment/$2 ;;
        StatefulSet) kubernetes_name=statefulset/$2 ;;
        CronJob) kubernetes_name=cronjob/$2 ;;
        Rollout) kubernetes_name=rollout/$2 ;;
        Job) kubernetes_name=job/$2 ;;
        *) kubernetes_name=$1/$2 ;;
    esac
}

kubernetes_probe() {
    ks_begin_probe
    kubernetes_all='' kubernetes_active='' kubernetes_counts='' kubernetes_up=''
    kubernetes_busy='' kubernetes_leaving='' kubernetes_keeper='' kubernetes_absent='' kubernetes_over=''
    kubernetes_selectors='' kubernetes_deleting='' kubernetes_staying='' kubernetes_strangers=''
    ks_set doubt ''
    ks_has kubectl || { ks_state missing 'no kubectl on this server' && return; }
    if ! kubernetes_read_cluster; then
        ks_gist
        ks_state unknown "cannot ask the cluster: $ks_gist"
        kubernetes_active='' kubernetes_counts=''
    elif [ -z "$kubernetes_all$kubernetes_busy" ]; then
        ks_state missing "${m_resources:-a workload with the labels $m_selector} not found in $m_context${m_namespace:+, namespace $m_namespace}"
    else
        kubernetes_sum_up
    fi
}

kubernetes_read_cluster() {
    kubernetes_find_protected || return
    kubernetes_resources=$m_resources
    if [ -n "$m_selector" ]; then
        kubernetes_get "$kubernetes_object" kubernetes_read_selected "$kubernetes_kinds" "--selector=$m_selector" || return
        kubernetes_selectors="$kubernetes_selectors -,$(printf %s "$m_selector" | tr ' ' '~')"
    else
        # shellcheck disable=SC2086
        kubernetes_get "$kubernetes_object" kubernetes_read_object --ignore-not-found $m_resources || return
    fi
    # Suspending a CronJob does nothing to the Jobs that it has already made.
    case " $kubernetes_resources" in *' cronjob/'*) kubernetes_get "$kubernetes_object" kubernetes_read_job jobs || return ;; esac
    kubernetes_get "$kubernetes_pod" kubernetes_read_pod pods || return
    [ -z "$kubernetes_active$kubernetes_busy" ] && [ -n "$kubernetes_strangers" ] || return 0
    for kubernetes_selector in $kubernetes_selectors; do
        [ "$kubernetes_selector" != - ] || continue
        kubernetes_selector=$(printf %s "${kubernetes_selector#-,}" | tr '~' ' ')
        kubernetes_get "$kubernetes_pod" kubernetes_read_stranger pods "--selector=$kubernetes_selector" || return
    done
}

# Sets kubernetes_protected to the workloads of the protected daemons here, once. Only a selector is put
# to the cluster.
kubernetes_find_protected() {
    [ -z "${kubernetes_knows_protected-}" ] && ! ks_is_protected || return 0
    kubernetes_protected='' kubernetes_context=$m_context kubernetes_namespace=$m_namespace
    ! ks_find_protected kubernetes_hides_workloads && kubernetes_knows_protected=1
}

kubernetes_hides_workloads() {
    kubernetes_is_here || return 1
    kubernetes_protected="$kubernetes_protected $m_resources"
    [ -n "$m_selector" ] && ! kubernetes_get "$kubernetes_object" kubernetes_read_protected "$kubernetes_kinds" "--selector=$m_selector"
}

kubernetes_is_here() {
    [ "$manager" = kubernetes ] && [ "$m_context" = "$kubernetes_context" ] &&
        [ "${m_namespace:-$kubernetes_namespace}" = "${kubernetes_namespace:-$m_namespace}" ]
}

kubernetes_read_protected() {
    [ "$1:$#" = object:12 ] || return 0
    kubernetes_name "$2" "$3"
    kubernetes_protected="$kubernetes_protected $kubernetes_name"
}

kubernetes_is_left_out() { ks_is_declared "$kubernetes_name" || ks_in "$kubernetes_name" "${kubernetes_protected-}"; }

kubernetes_read_selected() {
    [ "$1:$#" = object:12 ] || return 0
    kubernetes_name "$8" "$9"
    ! kubernetes_is_left_out || return 0
    kubernetes_name "$2" "$3"
    ! kubernetes_is_left_out || return 0
    kubernetes_resources="$kubernetes_resources $kubernetes_name"
    kubernetes_read_object "$@"
}

kubernetes_read_job() {
    [ "$1:${8-}" = object:CronJob ] && ks_in "cronjob/$9" "$kubernetes_resources" || return 0
    ks_in "job/$3" "$kubernetes_resources" || kubernetes_read_object "$@"
}

kubernetes_read_object() {
    [ "$1:$#" = object:12 ] || return 0
    kubernetes_name "$2" "$3"
    kubernetes_all="$kubernetes_all $kubernetes_name" kubernetes_selectors="$kubernetes_selectors ${12}"
    [ "${11}" != Delete ] || kubernetes_deleting="$kubernetes_deleting $kubernetes_name"
    case $2:$5:$6:$7 in
        Job:*:over) kubernetes_over="$kubernetes_over $kubernetes_name" ;;
        *Job:*:false:*) kubernetes_active="$kubernetes_active $kubernetes_name" kubernetes_up="$kubernetes_up $kubernetes_name" ;;
        *Job:* | *:0:*) ;;
        *) kubernetes_active="$kubernetes_active $kubernetes_name" kubernetes_counts="$kubernetes_counts $kubernetes_name=$5" ;;
    esac
    ! ks_in "$kubernetes_name" "$kubernetes_active" || ks_set why "$kubernetes_name is active"
    case $8:${10} in
        *:argo) kubernetes_keeper="Argo CD manages $kubernetes_name; turn off its self-heal" ;;
        *:flux) kubernetes_keeper="Flux manages $kubernetes_name; suspend it there" ;;
        *:instance) kubernetes_keeper="Argo CD may manage $kubernetes_name; if so, turn off its self-heal" ;;
        -:* | CronJob:*) ;;
        *) kubernetes_keeper="$8 $9 owns $kubernetes_name; stop it there" ;;
    esac
}

# Fails unless the row is a pod that may run, and sets kubernetes_name to its workload.
kubernetes_find_owner() {
    case $1:$#:${3-} in pod:7:Succeeded | pod:7:Failed) return 1 ;; pod:7:*) ;; *) return 1 ;; esac
    case $5:$7 in
        ReplicaSet:rollout:*) kubernetes_name Rollout "${6%-"${7#*:}"}" ;;
        ReplicaSet:-) kubernetes_name "$5" "$6" ;;
        ReplicaSet:*) kubernetes_name Deployment "${6%-"$7"}" ;;
        *) kubernetes_name "$5" "$6" ;;
    esac
}

# A pod that fits a workload's selector may do its work, whoever owns it. It is not ours to end.
kubernetes_read_stranger() {
    kubernetes_find_owner "$@" && ! kubernetes_is_left_out || return 0
    [ "$5" != - ] || kubernetes_name='no workload'
    ks_set doubt "pod $2 of $kubernetes_name fits its selector and still runs; list its owner in the inventory, or end it"
}

kubernetes_read_pod() {
    kubernetes_find_owner "$@" || return 0
    ks_in "$kubernetes_name" "$kubernetes_resources $kubernetes_all" || { kubernetes_strangers=1 && return; }
    [ "$4:$5" != -:StatefulSet ] || kubernetes_staying="$kubernetes_staying $kubernetes_name=$2"
    kubernetes_busy="$kubernetes_busy $kubernetes_name"
    if [ "$4" != - ]; then
        kubernetes_leaving="$kubernetes_leaving $2"
        ks_set why "pod $2 is still terminating"
    else
        ks_set why "pod $2 is $3"
        [ "$3" != Running ] || ! ks_in "$kubernetes_name" "$kubernetes_active" || kubernetes_up="$kubernetes_up $kubernetes_name"
    fi
}

kubernetes_sum_up() {
    for kubernetes_name in $m_resources; do
        ks_in "$kubernetes_name" "$kubernetes_all" || kubernetes_absent="$kubernetes_absent $kubernetes_name"
    done
    # To a resume, a Job that has finished since is as good as running.
    for kubernetes_name in $kubernetes_over; do
        if ks_recall ran "$kubernetes_name" && ! ks_is_held; then
            kubernetes_up="$kubernetes_up $kubernetes_name" kubernetes_busy="$kubernetes_busy $kubernetes_name"
        fi
    done
    [ -z "$m_selector" ] || kubernetes_list_parts
    ks_sum_up "$kubernetes_all" "$kubernetes_up" "$kubernetes_active$kubernetes_busy"
    [ "$state" = down ] || return 0
    if [ -n "$kubernetes_absent" ] && ! ks_is_acting; then
        ks_state unknown "not found:$kubernetes_absent"
    elif [ -z "$kubernetes_keeper$kubernetes_absent" ] && ks_is_held && kubernetes_find_scalers && [ -z "$kubernetes_unpaused" ]; then
        ks_hold_loosely
    fi
}

kubernetes_list_parts() {
    kubernetes_parts=
    for kubernetes_name in $kubernetes_all; do
        kubernetes_word=down
        ! ks_in "$kubernetes_name" "$kubernetes_active $kubernetes_busy" || kubernetes_word=up
        kubernetes_parts="$kubernetes_parts $kubernetes_name=$kubernetes_word"
    done
    ks_set parts "$kubernetes_parts"
}

# KEDA scales up from zero, which a plain autoscaler does not. Most clusters lack it: ask those once.
kubernetes_find_scalers() {
    kubernetes_scalers='' kubernetes_unpaused=''
    case ${kubernetes_without_keda-}:$kubernetes_resources in :*deployment/* | :*statefulset/* | :*rollout/*) ;; *) return 0 ;; esac
    kubernetes_get "$kubernetes_scaler" kubernetes_read_scaler scaledobjects.keda.sh && return
    case $ks_said in *"doesn't have a resource type"*) kubernetes_without_keda=1 && return ;; esac
    return 1
}

kubernetes_read_scaler() {
    [ "$1:$#" = scaler:5 ] || return 0
    kubernetes_name "$3" "$4"
    ks_in "$kubernetes_name" "$kubernetes_resources" || return 0
    kubernetes_scalers="$kubernetes_scalers $2=$5"
    [ "$5" = 0 ] || kubernetes_unpaused="$kubernetes_unpaused $2=$5"
}

kubernetes_overlaps() {
    kubernetes_is_here || return 1
    for kubernetes_name in $kubernetes_all; do
        ! ks_in "$kubernetes_name" "${m_resources:-$kubernetes_protected}" || return 0
    done
    return 1
}

kubernetes_note() {
    ks_refuse_if_protected kubernetes_overlaps || return 0
    for kubernetes_name in $kubernetes_active; do ks_fact_once ran "$kubernetes_name"; done
    for kubernetes_pair in $kubernetes_counts; do ks_fact_once replicas "${kubernetes_pair%=*}" "${kubernetes_pair#*=}"; done
    [ -z "$kubernetes_keeper" ] || ks_remark_once "$kubernetes_keeper"
    [ -z "$kubernetes_absent" ] || ks_set fault "not found:$kubernetes_absent"
}

# Acts only on what the last probe saw, and again on whatever a later one sees.
kubernetes_stop() {
    ks_ask_again
    kubernetes_end_pods
    [ -n "$kubernetes_active" ] || return 0
    kubernetes_note
    [ -z "$refused" ] || return 0
    kubernetes_scaling='' kubernetes_suspending=''
    for kubernetes_name in $kubernetes_active; do
        case $kubernetes_name in
            job/* | cronjob/*) kubernetes_suspending="$kubernetes_suspending $kubernetes_name" ;;
            *) ! kubernetes_retain || kubernetes_scaling="$kubernetes_scaling $kubernetes_name" ;;
        esac
    done
    # shellcheck disable=SC2086
    [ -z "$kubernetes_scaling" ] || kubernetes_ctl scale --replicas=0 $kubernetes_scaling || kubernetes_remark_error
    # shellcheck disable=SC2086
    [ -z "$kubernetes_suspending" ] || kubernetes_suspend true $kubernetes_suspending || kubernetes_remark_error
}

# With whenScaled: Delete, scaling down deletes the volume claims. Fails if that could still happen.
kubernetes_retain() {
    ks_in "$kubernetes_name" "$kubernetes_deleting" || return 0
    ks_fact_once deletes "$kubernetes_name"
    kubernetes_when_scaled Retain && return
    ks_gist
    ks_remark_once "$kubernetes_name was not scaled, as that would delete its volume claims: $ks_gist"
    return 1
}

kubernetes_when_scaled() {
    kubernetes_ctl patch --type=merge "--patch={\"spec\":{\"persistentVolumeClaimRetentionPolicy\":{\"whenScaled\":\"$1\"}}}" "$kubernetes_name"
}

# A StatefulSet ends its pods one after the other. Once it is at zero, they can all go together.
kubernetes_end_pods() {
    set --
    for kubernetes_pair in $kubernetes_staying; do
        ks_in "${kubernetes_pair%=*}" "$kubernetes_active" || set -- "$@" "${kubernetes_pair#*=}"
    done
    [ $# = 0 ] || kubernetes_ctl delete pod --wait=false --ignore-not-found "$@"
}

kubernetes_suspend() {
    kubernetes_patch="{\"spec\":{\"suspend\":$1}}"
    shift
    kubernetes_ctl patch --type=merge "--patch=$kubernetes_patch" "$@"
}

kubernetes_remark_error() { ks_gist && ks_remark_once "$ks_gist"; }

kubernetes_hold() {
    [ "$state" != unknown ] || return 0
    for kubernetes_job in $kubernetes_active; do
        case $kubernetes_job in cronjob/*) kubernetes_note_schedule ;; esac
    done
    kubernetes_find_scalers || { ks_gist && ks_remark "cannot tell whether KEDA scales it: $ks_gist" && return; }
    for kubernetes_pair in $kubernetes_unpaused; do
        ks_fact_once scaler "${kubernetes_pair%=*}" "${kubernetes_pair#*=}"
        kubernetes_annotate "${kubernetes_pair%=*}" =0 || { ks_gist && ks_set fault "KEDA is not paused: $ks_gist"; }
    done
}

# When it is resumed, a CronJob makes up for the last run that it missed.
kubernetes_note_schedule() {
    kubernetes_ctl get "$kubernetes_job" -o 'go-template={{or .spec.timeZone "UTC"}} {{.spec.schedule}}'
    ks_gist
    ks_fact_once schedule "$kubernetes_job" "$(date +%s) $ks_gist"
}

kubernetes_skip_missed() {
    [ -n "$ks_skip_missed" ] && ks_recall schedule "$kubernetes_name" || return 0
    kubernetes_ctl patch --subresource=status --type=merge \
        "--patch={\"status\":{\"lastScheduleTime\":\"$(date -u +%Y-%m-%dT%H:%M:%SZ)\"}}" "$kubernetes_name"
}

kubernetes_annotate() { kubernetes_ctl annotate --overwrite "scaledobjects.keda.sh/$1" "$kubernetes_pause$2"; }

# Cuts the pods' own grace short. --force would drop the record of a pod that may still run.
kubernetes_kill() {
    # shellcheck disable=SC2086
    [ -z "$kubernetes_leaving" ] || kubernetes_ctl delete pod --grace-period=1 --wait=false --ignore-not-found $kubernetes_leaving
}

kubernetes_release() {
    ks_recall deletes || ks_recall scaler || return 0
    kubernetes_probe
    [ "$state" != unknown ] || { ks_set fault "$why" && return; }
    kubernetes_restore_policies
    # Unpaused, KEDA would start it, so --leave-down leaves the pause.
    [ -z "$forget" ] && ks_recall scaler || return 0
    kubernetes_find_scalers || { ks_gist && ks_set fault "KEDA is still paused: $ks_gist" && return; }
    for kubernetes_pair in $kubernetes_scalers; do
        [ "${kubernetes_pair#*=}" = 0 ] || continue
        ks_recall scaler "${kubernetes_pair%=*}" || continue
        case $ks_recalled in -) kubernetes_change=- ;; *) kubernetes_change="=$ks_recalled" ;; esac
        kubernetes_annotate "${kubernetes_pair%=*}" "$kubernetes_change" || { ks_gist && ks_set fault "KEDA is still paused: $ks_gist"; }
    done
}

# The policy takes the claims only of pods that still exist beyond the count.
kubernetes_restore_policies() {
    for kubernetes_name in $kubernetes_all; do
        ks_recall deletes "$kubernetes_name" || continue
        if ks_in "$kubernetes_name" "$kubernetes_busy" && ! ks_in "$kubernetes_name" "$kubernetes_active"; then
            ks_set fault "pods of $kubernetes_name are still ending, and would take their claims along; resume again"
        elif ! kubernetes_when_scaled Delete; then
            ks_gist && ks_set fault "whenScaled of $kubernetes_name is still Retain: $ks_gist"
        fi
    done
}

kubernetes_start() {
    ks_recall ran || ks_set fault 'start by hand (no note says what was running), then resume again'
    for kubernetes_name in $kubernetes_all $kubernetes_absent; do
        ks_recall ran "$kubernetes_name" || continue
        ! ks_in "$kubernetes_name" "$kubernetes_active $kubernetes_over" || continue
        if ks_recall replicas "$kubernetes_name"; then
            kubernetes_ctl scale "--replicas=$ks_recalled" "$kubernetes_name"
        else
            kubernetes_skip_missed && kubernetes_suspend false "$kubernetes_name"
        fi || { ks_gist && ks_set fault "$ks_gist"; }
    done
}

kubernetes_rehearse() {
    [ -z "$kubernetes_keeper" ] || ks_caution "can restart: $kubernetes_keeper"
    [ -z "$kubernetes_absent" ] || ks_flaw "not found:$kubernetes_absent; correct the inventory"
    for kubernetes_name in $kubernetes_deleting; do
        kubernetes_ctl auth can-i patch "$kubernetes_name" || ks_flaw "this context may not keep the volume claims of $kubernetes_name; let it patch that"
    done
    for kubernetes_name in $kubernetes_resources; do
        case $kubernetes_name in job/* | cronjob/*) set -- ;; *) set -- --subresource=scale ;; esac
        kubernetes_ctl auth can-i patch "$kubernetes_name" "$@" || ks_flaw "this context may not patch $kubernetes_name; grant that"
    done
}

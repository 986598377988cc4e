# shellcheck shell=sh disable=SC2034,SC2154
# The command line, the phrase, the log and the report.
#
# Nothing here needs a disk: no here-documents, and no temporary file but the log.

kx_tab='	'

kx_usage() {
    printf '%s\n' \
        'Usage: sh halt.sh LEVEL [OPTION...]' \
        '  asset NAME...  (1) these assets' \
        '  trading        (2) all trading' \
        '  agents         (3) and the agents' \
        '  all            (4) everything' \
        'Options:' \
        '  --reason TEXT     why' \
        '  --confirm PHRASE  for levels 3 and 4' \
        '  --now             kill with no grace' \
        '  --dry-run         only show the plan' \
        '  --here            this machine is the' \
        '                    one that exported it'
}

kx_main() {
    # A phone that loses its connection must not stop the halt.
    trap '' HUP PIPE
    kx_measure_screen
    if [ "${kx_parsed_by-}" != $$ ]; then
        kx_parse "$@"
        [ -z "$kx_locals" ] || kx_drop_arguments
    fi
    kx_sign
    kx_prepare
    kx_open_log
    kx_show heading
    [ -z "$kx_dry_run" ] || kx_conclude plan
    [ "$kx_level" -lt 3 ] || kx_ask_phrase
    kx_show start
    # A signal to the whole group ends only the collector, and the report says what is known.
    trap : INT TERM
    kx_results=$({ kx_run & wait; } | kx_collect)
    kx_conclude report
}

kx_measure_screen() {
    kx_width=${COLUMNS-}
    if [ -z "$kx_width" ] && [ -t 1 ]; then
        { kx_width=$(stty size <&3 2>/dev/null); } 3<&1
        kx_width=${kx_width#* }
    fi
}

kx_parse() {
    kx_level='' kx_assets='' kx_reason='' kx_answer='' kx_answered='' kx_dry_run='' kx_here='' kx_now=''
    while [ $# -gt 0 ]; do
        case $1 in
            --reason | --confirm)
                [ $# -gt 1 ] || kx_misuse "$1 needs a value"
                kx_option "$1" "$2"
                shift
                ;;
            --reason=* | --confirm=*) kx_option "${1%%=*}" "${1#*=}" ;;
            --dry-run) kx_dry_run=1 ;;
            --now) kx_now=1 ;;
            --here) kx_here=1 ;;
            -h | --help) kx_usage; exit 0 ;;
            -*) kx_misuse "this script has no option $1" ;;
            *) if [ -z "$kx_level" ]; then kx_parse_level "$1"; else kx_assets=$kx_assets,$1; fi ;;
        esac
        shift
    done
    [ -n "$kx_level" ] || kx_misuse 'say what to halt'
    [ "${#kx_assets}" -le 20000 ] || kx_misuse 'the assets take over 20,000 bytes; use a pattern, or halt trading'
}

kx_option() {
    if [ "$1" = --confirm ]; then
        kx_answer=$2 kx_answered=1
    else
        # Enough for the 2,000 characters that a record keeps. The dot saves a final newline.
        kx_reason=$(printf '%.8000s.' "$2")
        kx_reason=${kx_reason%.}
    fi
}

kx_parse_level() {
    case $(printf '%s' "$1" | LC_ALL=C tr '[:upper:]' '[:lower:]') in
        1 | asset) kx_level=1 ;;
        2 | trading) kx_level=2 ;;
        3 | agents) kx_level=3 ;;
        4 | all) kx_level=4 ;;
        *) kx_misuse "$1 is not a level" ;;
    esac
}

# Every subshell shows our arguments. A reason that names a local daemon could match its pattern,
# and the halt would stop itself. A script that came through a pipe cannot be read again.
kx_drop_arguments() {
    [ -f "$0" ] && { read -r _ && read -r kx_line; } 2>/dev/null <"$0" || return 0
    case $kx_line in '{ trap '*) ;; *) return 0 ;; esac
    export kx_level kx_assets kx_reason kx_answer kx_answered kx_dry_run kx_here kx_now kx_parsed_by=$$
    exec sh -- "$0"
}

kx_misuse() {
    { kx_say "Error: $1" && kx_usage; } >&2
    exit 2
}

# The nonce marks a server's events. The mark, which no server is told, marks this script's own.
kx_sign() {
    kx_random=$(od -An -N15 -tx1 /dev/urandom 2>/dev/null | tr -cd 0-9a-f)
    [ "${#kx_random}" = 30 ] || kx_random=$(printf '%06x%012x%012x' "$$" "$(date +%s)" "$PPID$$")
    kx_mark=${kx_random#??????????????????}
    kx_nonce=${kx_random#??????} && kx_nonce=${kx_nonce%"$kx_mark"}
    kx_started=$(date -u +%Y-%m-%dT%H:%M:%SZ)
    kx_halt=$(printf '%s-%.6s' "$(printf '%s' "$kx_started" | tr -d :-)" "$kx_random")
    kx_host=$(uname -n)
    kx_actor=${SUDO_USER:-${LOGNAME:-${USER:-$(id -un 2>/dev/null || id -u)}}}@${kx_host%%.*}
    [ "$kx_host" != "$kx_exported_on" ] || kx_here=1
}

kx_prepare() {
    kx_results='' kx_log='' kx_prepared='' kx_misused=''
    eval "$(kx_awk request)"
    [ -z "$kx_misused" ] || kx_misuse "$kx_misused"
    if [ -z "$kx_prepared" ]; then
        echo 'Error: this script needs a working awk; nothing was done' >&2
        exit 2
    fi
    kx_choose_level "$kx_level"
}

kx_ask_phrase() {
    if [ -z "$kx_answered" ] && [ -t 0 ]; then
        trap 'kx_refuse Cancelled' INT
        { kx_show preview && kx_say "Type $kx_phrase:"; } >&2
        read -r kx_answer && kx_answered=1
    fi
    [ -n "$kx_answered" ] || kx_refuse "The phrase is missing; add --confirm with $kx_phrase"
    [ "$kx_answer" = "$kx_phrase" ] || kx_refuse 'Invalid confirmation phrase'
}

kx_refuse() {
    kx_to_log kx_say "REFUSED: $1"
    kx_say "REFUSED: $1"
    kx_say 'Nothing was done.'
    exit 3
}

# noclobber refuses a file or a link that is already there.
kx_open_log() {
    kx_log=${TMPDIR:-/tmp}
    kx_log=${kx_log%/}/killswitch-halt-$kx_halt.log
    (
        umask 077
        set -C
        printf 'killswitch halt log, version 1\n%s\n' "$kx_record" >"$kx_log"
    ) 2>/dev/null || kx_log=
}

kx_to_log() {
    [ -n "$kx_log" ] || return 0
    kx_screen_width=$kx_width kx_width=5000
    ("$@" >>"$kx_log") 2>/dev/null || kx_log=
    kx_width=$kx_screen_width
}

# The status is the report's, whether or not the screen takes it.
kx_conclude() {
    kx_to_log kx_show "$1" steps
    kx_text=$(kx_awk "$1")
    kx_status=$?
    printf '%s\n' "$kx_text" 2>/dev/null
    [ "$kx_status" != 0 ] || exit 0
    exit 1
}

kx_show() {
    kx_text=$(kx_awk "$1" "${2-}")
    printf '%s\n' "$kx_text" 2>/dev/null
}

kx_say() {
    KX_TEXT=$1 KX_WIDTH=$kx_width LC_ALL=C awk "$kx_text_awk"'BEGIN { say(ENVIRON["KX_TEXT"]) }'
}

# kx_awk MODE [steps]. Text goes in the environment: -v would read escapes in it.
kx_awk() {
    printf '%s%s\n' "$kx_table" "$kx_results" |
        KX_MODE=$1 KX_STEPS=${2-} KX_LEVEL=$kx_level KX_ASSETS=$kx_assets KX_REASON=$kx_reason \
            KX_ACTOR=$kx_actor KX_LOG=$kx_log KX_SCRIPT=$0 KX_WIDTH=$kx_width KX_HERE=$kx_here KX_NOW=$kx_now LC_ALL=C \
            awk "$kx_text_awk$kx_assets_awk$kx_plan_awk$kx_report_awk"
}

# Counts the calls that are over, because a local shell past its deadline may keep the pipe open.
kx_collect() {
    kx_over=0
    while [ "$kx_over" -lt "$kx_calls" ] && IFS= read -r kx_line; do
        printf '%s\n' "$kx_line"
        case $kx_line in over*) kx_over=$((kx_over + 1)) ;; *) continue ;; esac
        [ ! -t 2 ] || printf '\r%s of %s reported' "$kx_over" "$kx_calls" >&2
    done
    [ ! -t 2 ] || printf '\r%30s\r' '' >&2
}

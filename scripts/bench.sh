#!/bin/sh
# Run every benchmark, one at a time, and redraw the chart. Usage: bench.sh PYTHON
set -u
python=$1 missed=
races=$(mktemp -d)
trap 'rm -rf "$races"' EXIT

run() {
    echo
    echo "== $*"
    name=$1
    shift
    "$python" -m "benchmarks.$name" "$@" || missed="$missed, $name"
}

run race --servers 3 --rounds 7 --save "$races/few"
run race --servers 100 --rounds 5 --save "$races/many"
run chart docs/performance.png "$races/few" "$races/many"
run fleets
run nodes
run tokens
run holds
run venues
run alerts
run gate
run scale
run endurance --cycles 0
run endurance --servers 10 --idle 0

[ -z "$missed" ] || { echo "A target was missed in: ${missed#, }"; exit 1; }

# Reads the plan's rows, which calls.py writes, and applies the level and the assets to them.

BEGIN {
    FS = "\t"
    LEVEL = ENVIRON["KX_LEVEL"] + 0
}

function decoded(text,    out, at, code) {
    for (; (at = index(text, "%")) > 0; text = substr(text, at + 3)) {
        code = substr(text, at + 1, 2)
        out = out substr(text, 1, at - 1) (code == "0A" ? "\n" : code == "09" ? "\t" : "%")
    }
    return out text
}

$1 == "inventory" { INVENTORY = decoded($2); SOURCE = decoded($3); EXPORTED_ON = decoded($4) }
$1 == "fold" { FOLD[$2] = $3 "" }
$1 == "spaces" { for (field = 2; field <= NF; field++) SPACE[$field] = 1 }
$1 == "open" { ANY_ASSET = 1 }
$1 == "known" { KNOWN[++KNOWNS] = decoded($2); KNOWN_AS[KNOWNS] = decoded($3) }
$1 == "trader" { TRADER[++TRADERS] = decoded($2) }
$1 == "trades" { TRADES[TRADERS, ++TRADED[TRADERS]] = decoded($2) }
$1 == "fault" && $2 == LEVEL { FAULT[++FAULTS] = decoded($3); FAULT_WHY[FAULTS] = decoded($4) }
$1 == "undone" && $2 == LEVEL { leave_undone(decoded($3), decoded($4)) }

$1 == "call" && $(6 + LEVEL) != "" {
    CALL[++CALLS] = $2
    PLACE[$2] = decoded($3); RETIRED[$2] = decoded($4); FENCED[$2] = $5; LOCAL[$2] = $6
    JOB[$2] = $(6 + LEVEL)
}

$1 == "step" {
    NUMBER[$2, ++STEPS[$2]] = $3
    KIND[$2, $3] = $4; NAME[$2, $3] = decoded($5); GATED[$2, $3] = $6
}

# With a `what`, the halt is incomplete without it.
function leave_undone(what, text) {
    UNDONE[++UNDONES] = text
    if (what != "" && !(what in IS_MISSING)) MISSING = listed(MISSING, IS_MISSING[what] = what)
}

function read_assets(    parts, total, i, name, seen) {
    total = split(ENVIRON["KX_ASSETS"], parts, /,/)
    for (i = 1; i <= total; i++) {
        name = strip(parts[i])
        if (normalise(name) == "" || (name in seen)) continue
        seen[ASSET[++ASSETS] = name] = 1
        HALTED[ASSETS] = casefold(name)
    }
    for (i = 1; LEVEL == 1 && i <= TRADERS; i++) if (TRADED[i] && !trades_any(i)) LEFT[TRADER[i]] = 1
}

function trades_any(trader,    i, j) {
    for (i = 1; i <= ASSETS; i++)
        for (j = 1; j <= TRADED[trader]; j++) if (overlap(HALTED[i], TRADES[trader, j])) return 1
    return 0
}

function is_left_out(job, number) { return KIND[job, number] == "daemon" && (NAME[job, number] in LEFT) }

# Turns what the operator typed into shell assignments.
function print_request(    i, names, told) {
    if (LEVEL == 1 && !ASSETS) print "kx_misused='an asset halt needs at least one asset, as in BTC-USD'"
    if (LEVEL > 1 && ASSETS) print "kx_misused='that level covers every asset; leave the assets out, or use asset'"
    for (i = 1; i <= ASSETS; i++) names = names (i > 1 ? "," : "") "\"" json(ASSET[i], 20000) "\""
    print "kx_assets_json='" names "'"
    print "kx_actor_json='" json(ENVIRON["KX_ACTOR"], 2000) "'"
    print "kx_reason_json='" json(ENVIRON["KX_REASON"], 2000) "'"
    for (i = 1; LEVEL == 1 && i <= CALLS; i++) if (!told[JOB[CALL[i]]]++) print_left_out(JOB[CALL[i]])
    print "kx_prepared=1"
}

function print_left_out(job,    i, numbers) {
    for (i = 1; i <= STEPS[job]; i++) if (is_left_out(job, NUMBER[job, i])) numbers = numbers " " NUMBER[job, i]
    print "kx_left_out_" job "='" numbers "'"
}

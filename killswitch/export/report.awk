# The screen and the log. It exits 0 only if every step was reported as verified.
# Events are a server's text: one that is not well formed is no verdict.

$1 == "event" && $NF == "." && ($2 in JOB) { take($2, $3, $4 "") }

$1 == "over" && $NF == "." {
    WHY[$2] = $3
    for (field = 4; field < NF; field++) WHY[$2] = WHY[$2] " " $field
}

function take(call, event, number,    fact, i) {
    if (event == "step" && NF >= 8 && $5 ~ /^(done|already|failed|unknown)$/) {
        if ($5 == "failed" && $8 == "1") RUNNING[call, number] = 1
        if (NF > 9 && $9 != "" && !((call, number) in STATUS)) UNMATCHED[call, number] = 1
        if (NF > 10 && $10 == "1" && !((call, number) in STATUS)) IS_WATCHED[call, number] = 1
        give(call, number, $5, decoded($7), $6 == "1")
    } else if (event == "member" && NF >= 9 && $6 ~ /^(done|already)$/) {
        MEMBERS[call, number] = listed(MEMBERS[call, number] "", decoded($5))
    } else if (event == "member" && NF >= 9 && $6 ~ /^(failed|unknown)$/) {
        FAILED_MEMBERS[call, number] = listed(FAILED_MEMBERS[call, number] "", decoded($5))
    } else if (event == "spared" && GATED[JOB[call], number]) {
        give(call, number, "spared", "left running: its gate refuses the asset", 1)
    } else if (event == "unsaved" && ((JOB[call], number) in KIND)) {
        for (i = 5; i < NF; i++) fact = fact " " decoded($i)
        UNSAVED[call, number] = UNSAVED[call, number] (fact == "" ? "" : ";" fact)
    } else if (event == "lost") {
        WARNING[++WARNINGS] = "protected " decoded(number) " on " PLACE[call] " went down during the halt"
    } else if (event == "refused") REFUSED[call] = 1
}

# After a cut connection the first verdict stands.
function give(call, number, status, detail, held) {
    if ((call, number) in STATUS) return
    STATUS[call, number] = status; DETAIL[call, number] = detail; HELD[call, number] = held
}

END {
    MODE = ENVIRON["KX_MODE"]
    read_assets()
    if (MODE == "request") print_request()
    else if (MODE == "heading") print printable(INVENTORY "  exported from " SOURCE)
    else if (MODE == "start") say("Halting " subject() " on " counted(servers(), "server"))
    else {
        check_assets()
        for (i = 1; i <= CALLS; i++) if (MODE == "report") judge_call(CALL[i]); else plan_call(CALL[i])
        if (MODE == "preview") show_findings("Stop,Revoke tokens in,Lock")
        else exit conclude()
    }
}

function servers(    i, total) {
    for (i = 1; i <= CALLS; i++) total += (JOB[CALL[i]], "record") in KIND
    return total
}

function subject(    i, names) {
    for (i = 1; i <= ASSETS; i++) names = listed(names, ASSET[i])
    return LEVEL == 1 ? names : LEVEL == 2 ? "trading" : LEVEL == 3 ? "trading and agents" : "everything"
}

# A misspelt asset stops nothing, and must not look like a halt that worked.
function check_assets(    i, j, met, known) {
    for (j = 1; j <= KNOWNS; j++) known = listed(known, KNOWN_AS[j])
    known = known == "" ? "list it under a trading daemon's assets" : "the inventory has " folded(known, 20)
    for (i = 1; i <= ASSETS; i++) {
        met = 0
        for (j = 1; j <= KNOWNS && !met; j++) met = overlap(HALTED[i], KNOWN[j])
        if (!met && !ANY_ASSET) {
            FAULT[++FAULTS] = ASSET[i]
            FAULT_WHY[FAULTS] = "nothing in the inventory trades it, so only gates will refuse it; " known
        } else if (!met && KNOWNS) WARNING[++WARNINGS] = "no daemon lists " ASSET[i] "; " known
    }
}

function plan_call(call,    job, i, number, kind) {
    job = JOB[call]
    for (i = 1; i <= STEPS[job]; i++) {
        kind = KIND[job, number = NUMBER[job, i]]
        if (is_left_out(job, number)) continue
        if (kind == "record") note("Close the gates", "", "")
        else note(kind == "daemon" ? "Stop" : kind == "registry" ? "Revoke tokens in" : "Lock", NAME[job, number],
            GATED[job, number] ? "left running if its gate reads the record" : "")
    }
    file_notes(call)
}

function judge_call(call,    job, i, number, unsaved) {
    job = JOB[call]
    AT_LARGE = 0
    for (i = 1; i <= STEPS[job]; i++) {
        if (is_left_out(job, number = NUMBER[job, i])) continue
        if (call in REFUSED) give(call, number, "failed", "a resume has already released this halt here; halt again", 0)
        give(call, number, "unknown", silence(call), 0)
        judge(call, number, KIND[job, number], NAME[job, number], STATUS[call, number], DETAIL[call, number])
        if ((call, number) in UNSAVED) unsaved = listed(unsaved, NAME[job, number])
    }
    file_notes(call)
    if (AT_LARGE && FENCED[call] && RETIRED[call] == "") UNFENCED = listed(UNFENCED, PLACE[call])
    if (unsaved != "") leave_undone(RETIRED[call] == "" ? "undo notes" : "",
        "keep the undo notes that " PLACE[call] " could not save; after a resume, check " unsaved " by hand")
}

function silence(call,    why) {
    if (!(call in WHY)) why = "interrupted before it reported; the halt goes on by itself"
    else why = WHY[call] == "" ? "the server did not report it" : WHY[call]
    if (LOCAL[call] == "exported" && ENVIRON["KX_HERE"] == "")
        why = why "; it is local only on " EXPORTED_ON ": if this is that machine, add --here"
    return why ((JOB[call], "record") in KIND ? "; assume running" : "")
}

function judge(call, number, kind, name, status, detail,    hold) {
    if (ENVIRON["KX_STEPS"] != "") say(status " " kind " " name " on " PLACE[call] (detail == "" ? "" : ": " detail) \
        ((call, number) in UNSAVED ? " (unsaved note" UNSAVED[call, number] ")" : ""))
    if (status == "spared") { SPARED[name] = 1; note("SPARED", name, detail); return }
    DUE[kind]++
    if (status ~ /^(done|already)$/ && ((call, number) in FAILED_MEMBERS)) {
        status = "failed"; detail = "not stopped: " FAILED_MEMBERS[call, number]
    }
    if (status == "done" || status == "already") {
        if (kind == "daemon") KEPT[hold = HELD[call, number] ? "held" : (call, number) in IS_WATCHED ? "watched" : "can restart"]++
        if ((call, number) in UNMATCHED) { MISSED++; note("NO MATCH", name, detail); return }
        if ((call, number) in MEMBERS) detail = "members: " MEMBERS[call, number] (detail == "" ? "" : "; " detail)
        VERIFIED[kind]++
        if (kind == "daemon") { ALREADY += status == "already"; WATCHED += hold == "watched"; LOOSE += hold == "can restart" }
        if (detail != "") note("NOTE", name, detail)
        return
    }
    if (kind == "daemon" && (status == "unknown" || ((call, number) in RUNNING))) AT_LARGE = 1
    if (kind == "record" && status == "unknown") name = ""
    # Being retired excuses a server's silence, never a daemon that is seen to run.
    if (RETIRED[call] != "" && !((call, number) in RUNNING)) note("EXCUSED", name, "retired (" RETIRED[call] "): " detail)
    else { note(toupper(status), name, detail); blame(PLACE[call]) }
}

function blame(place) {
    if (!(place in BLAMED)) WHERE = listed(WHERE, place)
    INCOMPLETE = BLAMED[place] = 1
}

# Equal results fold twice: the names within one server, and then the servers.
function note(label, name, detail,    key) {
    if (!((key = label SUBSEP detail) in NOTED)) {
        NOTED[key] = ++NOTES
        NOTE_LABEL[NOTES] = label; NOTE_DETAIL[NOTES] = detail; NOTE_NAMES[NOTES] = ""
    }
    if (name != "") NOTE_NAMES[NOTED[key]] = listed(NOTE_NAMES[NOTED[key]], name)
}

function file_notes(call,    i, key, n) {
    for (i = 1; i <= NOTES; i++) {
        if (!((key = NOTE_LABEL[i] SUBSEP NOTE_NAMES[i] SUBSEP NOTE_DETAIL[i]) in FOUND)) {
            n = FOUND[key] = ++FINDINGS
            LABEL[n] = NOTE_LABEL[i]; WHAT[n] = NOTE_NAMES[i]; REMARK[n] = NOTE_DETAIL[i]
        }
        PLACES[FOUND[key]] = listed(PLACES[FOUND[key]], PLACE[call])
    }
    NOTES = split("", NOTED)
}

function show_findings(labels,    wanted, total, i, n, what, places) {
    total = split(labels, wanted, ",")
    for (i = 1; i <= total; i++) for (n = 1; n <= FINDINGS; n++) {
        if (LABEL[n] != wanted[i]) continue
        what = WHAT[n] == "" ? "" : " " folded(WHAT[n], 40)
        places = folded(PLACES[n], 40)
        say(MODE == "report" ? LABEL[n] " " places what : LABEL[n] what " on " places)
        if (REMARK[n] != "") say("  " REMARK[n])
    }
}

function conclude(    i) {
    print ""
    for (i = 1; i <= FAULTS; i++) { say("FAILED " FAULT[i]); say("  " FAULT_WHY[i]); blame(FAULT[i]) }
    show_findings("FAILED,UNKNOWN,EXCUSED,NO MATCH,SPARED,NOTE,Stop,Revoke tokens in,Lock,Close the gates")
    for (i = 1; i <= WARNINGS; i++) say("Warning: " WARNING[i])
    if (FAULTS + FINDINGS + WARNINGS) print ""
    show_totals()
    if (UNFENCED != "") leave_undone("", "fence " folded(UNFENCED, 40))
    if (UNDONES) print "\nThis script " (MODE == "report" ? "could not:" : "cannot:")
    for (i = 1; i <= UNDONES; i++) say("- " UNDONE[i])
    print ""
    if (MODE == "report") return verdict()
    say("DRY RUN: nothing was changed")
    return FAULTS > 0
}

function show_totals(    i, names) {
    if (DUE["daemon"]) say("Stopped " share("daemon") (WATCHED ? ", " WATCHED " watched" : "") (LOOSE ? ", " LOOSE " can restart" : "") \
        (ALREADY ? ", " ALREADY " already down" : "") (MISSED ? ", " MISSED " matched nothing" : ""))
    else if (DUE["record"]) say("Servers with gates closed: " share("record"))
    if (DUE["registry"]) say("Registries revoked: " share("registry"))
    if (DUE["env_file"]) say("Env files locked: " share("env_file"))
    for (i = 1; i <= TRADERS; i++) if ((TRADER[i] in LEFT) || (TRADER[i] in SPARED)) names = listed(names, TRADER[i])
    if (names != "") say("Left running: " folded(names, 40))
    if (ENVIRON["KX_LOG"] != "") print printable("Log: " ENVIRON["KX_LOG"])
    else say("Warning: no log was kept; the temp folder is full or unwritable")
}

function share(kind) { return (VERIFIED[kind] + 0) " of " DUE[kind] }

function hold_tally(    kinds, i, text) {
    if (!KEPT["watched"] && !KEPT["can restart"]) return ""
    split("held,watched,can restart", kinds, ",")
    for (i = 1; i <= 3; i++) if (KEPT[kinds[i]]) text = text (text == "" ? "; " : ", ") KEPT[kinds[i]] " " kinds[i]
    return text
}

function verdict(    i, words, undo, names) {
    split("asset trading agents all", names, " ")
    words = names[LEVEL]
    for (i = 1; i <= ASSETS; i++) { words = words " " quoted(ASSET[i]); undo = undo " --asset " quoted(ASSET[i]) }
    if (!INCOMPLETE && MISSING == "") {
        say("HALT COMPLETE: " subject() hold_tally())
        print printable("To undo: killswitch resume" undo (DUE["registry"] ? " --restore-tokens" : ""))
        return 0
    }
    say("HALT INCOMPLETE: " folded(WHERE, 6) (INCOMPLETE && MISSING != "" ? ", " : "") MISSING)
    if (!INCOMPLETE) say("Next: do the rest by hand")
    else if (FAULTS) say("Next: correct what failed above")
    else print printable("Next: sh " quoted(ENVIRON["KX_SCRIPT"]) " " words (ENVIRON["KX_NOW"] == "" ? "" : " --now"))
    return 1
}

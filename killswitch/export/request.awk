# Turns what the operator typed into shell assignments.

END {
    read_assets()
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

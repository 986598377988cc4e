# What stands above a daemon's processes, and so may start it again. It is the third part of the scanner,
# and lib/restarters.sh weighs what it writes. A parent is written as PID:START/NAME/KIND/ACTIVITY.
#
# KIND is prompt (an interactive shell), shell (a script that runs only what this halt covers), shared
# (any other script) or program. ACTIVITY is sleeping, busy or idle, going by its children.

function is_cron(pid) {
    return short[pid] ~ /^(cron|CRON|crond|CROND|anacron|fcron|supercronic)$/
}

function is_login(pid) {
    return short[pid] ~ /^(sshd|sshd-session|dropbear|login|mosh-server|atd|systemd)$/ || (pid in multiplexer)
}

# A subshell has its parent's command line, but is no prompt.
function is_interactive(pid,    word, n, i) {
    if (!is_shell(command[pid]) || (pid in forked)) return 0
    n = split(command[pid], word, " ")
    for (i = 2; i <= n && word[i] !~ /^-[a-z]*i[a-z]*$/; i++) {
        if (word[i] ~ /^--(rcfile|init-file)$/) i++
        else if (word[i] !~ /^[-+]/) return 0
    }
    return 1
}

# It ends when what it has started ends.
function passes_on(pid) {
    if ((pid in multiplexer) || is_interactive(pid)) return 0
    return is_wrapper(pid) || program_of(command[pid]) ~ /^(npm|npx|yarn|pnpm|uv|go|cargo|make|time|ts|rotatelogs)$/
}

function children_of(pid,    i) {
    if (!has_children++) for (i = 1; i <= total; i++) children[parent[order[i]]] = children[parent[order[i]]] " " order[i]
    return children[pid] ""
}

function is_covered(pid,    owners, i) {
    for (i = split(owner[pid], owners, " "); i > 0; i--) if (owners[i] in covered) return 1
    return 0
}

function runs_others(pid,    queue, next_one) {
    for (queue = children_of(pid); match(queue, /[0-9]+$/); ) {
        next_one = substr(queue, RSTART) + 0
        queue = substr(queue, 1, RSTART - 2)
        if (is_covered(next_one)) continue
        if (owner[next_one] != "" || !(command[next_one] == "" || passes_on(next_one))) return 1
        queue = queue children_of(next_one)
    }
    return 0
}

function described(pid,    kind, activity, child, i) {
    kind = is_interactive(pid) ? "prompt" : !is_shell(command[pid]) ? "program" : runs_others(pid) ? "shared" : "shell"
    activity = (i = split(children_of(pid), child, " ")) ? "busy" : "idle"
    for (; i > 0; i--) if (short[child[i]] == "sleep") activity = "sleeping"
    return pid ":" born[pid] "/" harmless(short[pid]) "/" kind "/" activity
}

# A job that began with cron itself may be an @reboot line's, and so may an orphan in cron's cgroup.
function cron_above(top,    up, depth) {
    for (up = parent[top]; up > 1 && (up in parent) && !is_login(up) && depth++ < 100; up = parent[up])
        if (is_cron(up)) return is_cron(parent[up]) && born[up] - born[parent[up]] < 200 ? "maybe" : "yes"
    return up <= 1 && group_of(top) ~ /\/(cron|crond|cronie)\.service\/$/ && group_of(top) != group_of(SELF) ? "maybe" : ""
}

# The word by which a script would call it.
function hint_of(text,    word, n, i) {
    n = split(text, word, " ")
    for (i = 1; i < n && (is_interpreter(word[i]) || word[i] ~ /^-/); ) i++
    return harmless(bare(word[i] ""))
}

# `again` and `cron` are written only when they have a value, so that a later scan does not erase them.
function report_parents(id, tops, n,    j, top, up, depth, found, again, cron, sign, word) {
    for (j = 1; j <= n && j <= 20; j++) {
        top = tops[j]
        if (!has(direct[top], id) || (id in whole_user) || is_in_unit(top, id) || index(roots[id], " " top " ")) continue
        put("hint", id, hint_of(command[top]))
        if (cron != "yes" && (sign = cron_above(top)) != "") put("cron", id, cron = sign)
        depth = 0
        for (up = parent[top]; up > 1 && (up in parent) && !(up in above) && depth++ < 6; up = parent[up]) {
            if (is_login(up) || is_cron(up)) break
            if (has(former[id], up ":" born[up]) && !((top ":" born[top]) in earlier)) again = again " " up ":" born[up]
            if (is_shell(command[up]) || !passes_on(up)) found = with(found, described(up))
            if (!passes_on(up) || owner[up] != "") break
        }
    }
    for (j = split(former[id], word, " "); j > 0; j--)
        if (((up = substr(word[j], 1, index(word[j], ":") - 1) + 0) in parent) && word[j] == up ":" born[up]) found = with(found, described(up))
    put("parents", id, found)
    if (again != "") put("again", id, again)
}

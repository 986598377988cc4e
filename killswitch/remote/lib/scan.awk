# Reads the process table and says which daemon each process belongs to.
#
# Arguments: the shell's pid, the /proc folder (empty to use ps), then its numbered folders.
# With "-" for the folders, it waits for a line of them on its input, and the rules follow there.
# KS_RULES has a line per daemon: id, class (p is protected), uid, cgroup, the pids its manager
# names, what earlier scans found, and its pattern.
#
# A process belongs, in this order, to: a daemon that it matches or whose manager names it,
# protected winning a tie; the daemon it belonged to before; the daemon whose cgroup or session
# it is in, when its parent is not; its parent's daemon.
#
# The output is shell assignments that hold only digits and harmless characters.

BEGIN {
    # Marks this program's command line, so that a scan by another halt passes over it.
    MARK = "killswitch-scanner"
    SELF = ARGV[1] + 0
    PROC = ARGV[2]
    NUL = sprintf("%c", 0)
    if (ARGV[3] == "-") read_request()
    else read_rules(ENVIRON["KS_RULES"])
    if (PROC == "") read_ps()
    else if (ARGV[3] == "-") for (arg = 1; arg in asked; arg++) read_proc(asked[arg])
    else for (arg = 3; arg < ARGC; arg++) read_proc(ARGV[arg])
    # Without these checks, a table that cannot be seen would read as "already stopped".
    if (!(SELF in parent) || command[SELF] !~ ("(^|/|[a-z])sh" " -s")) { printf "mangled"; exit }
    if (!(1 in parent)) { printf "hidden"; exit }
    for (up = parent[SELF]; (up in parent) && !(up in above); up = parent[up]) above[up] = 1
    above[1] = 1
    for (at = 1; at <= total; at++) match_process(order[at])
    assign()
    if (adopt_sessions()) assign()
    report()
    exit
}

function read_request(    line, rules) {
    ARGC = 1
    if ((getline line) <= 0) exit
    split(line, asked, " ")
    while ((getline line) > 0) rules = rules line "\n"
    read_rules(rules)
}

function read_rules(rules,    lines, count, i, field, id, items, n, j) {
    count = split(rules, lines, "\n")
    for (i = 1; i <= count; i++) {
        if (split(lines[i], field, "\t") < 7) continue
        # As a number, daemon 0 would equal "no daemon".
        id = ids[++daemons] = field[1] ""
        protected[id] = field[2] == "p"
        only_uid[id] = field[3]
        if (field[4] != "") { unit_group[id] = field[4] "/"; groups = 1 }
        roots[id] = " " field[5] " "
        n = split(field[6], items, " ")
        for (j = 1; j <= n; j++) earlier[items[j]] = with(earlier[items[j]], id)
        pattern[id] = lines[i]
        for (j = 1; j <= 6; j++) pattern[id] = substr(pattern[id], index(pattern[id], "\t") + 1)
    }
}

function with(set, id) {
    return index(set " ", " " id " ") ? set : set " " id
}

# busybox awk ends a record at each NUL; the others keep it. Either way it becomes a space.
function slurp(path,    text, line, lines) {
    while ((getline line < path) > 0) {
        text = lines++ ? text " " line : line
        # A scanner's command line is this whole program, and its first two lines identify it.
        if (lines == 2 && index(line, MARK) && index(text, "awk" NUL "BEGIN {")) break
    }
    close(path)
    return text
}

function arguments(folder,    text, parts, n, i) {
    text = slurp(folder "/cmdline")
    if (length(NUL) == 1) {
        n = split(text, parts, NUL)
        text = parts[1]
        for (i = 2; i <= n; i++) text = text " " parts[i]
    }
    sub(/ +$/, "", text)
    return text
}

function read_proc(folder,    stat, pid, field) {
    stat = slurp(folder "/stat")
    if (!match(stat, /\) [^)]*$/)) return
    pid = substr(stat, 1, index(stat, " ") - 1) + 0
    short[pid] = substr(stat, index(stat, "(") + 1, RSTART - index(stat, "(") - 1)
    split(substr(stat, RSTART + 2), field, " ")
    # A zombie is dead only with one thread. Bit 21 of the flags marks a kernel thread.
    if ((field[1] ~ /[ZX]/ && field[18] + 0 <= 1) || int(field[7] / 2097152) % 2) return
    add(pid, field[2], field[4], field[20], field[1] == "Z" ? from_threads(folder) : arguments(folder))
    leads[pid] = field[4] + 0 == pid
    if (groups) group[pid] = read_group(folder)
}

# When only the main thread has exited, the command line is still on the others.
function from_threads(folder,    lister, line, tasks, i, text) {
    lister = "echo " folder "/task/*"
    lister | getline line
    close(lister)
    for (i = split(line, tasks, " "); i > 0 && text == ""; i--) text = arguments(tasks[i])
    return text
}

# On a machine with both cgroup versions, the one that systemd does not use holds only "/".
function read_group(folder,    path, line, found) {
    path = folder "/cgroup"
    while ((getline line < path) > 0)
        if (sub(/^([0-9]+:name=systemd|0:):/, "", line) && length(line) > length(found)) found = line
    close(path)
    return found "/"
}

# macOS has no session ids to show, but a session leader's process group lies within its session.
function read_ps(    ps, line, field, pid, i) {
    ps = "ps -A -ww -o pid= -o ppid= -o pgid= -o uid= -o stat= -o lstart= -o args="
    while ((ps | getline line) > 0) {
        if (split(line, field, " ") < 11 || field[1] !~ /^[0-9]+$/ || field[5] ~ /^Z[^l]*$/) continue
        for (i = 1; i <= 10; i++) sub(/^ *[^ ]+ +/, "", line)
        pid = field[1] + 0
        add(pid, field[2], field[3], field[7] field[8] field[9] field[10], line)
        leads[pid] = field[5] ~ /s/
        uid[pid] = field[4]
        short[pid] = field[11]
        sub(/.*\//, "", short[pid])
    }
    close(ps)
}

function add(pid, ppid, sid, start, text) {
    order[++total] = pid
    parent[pid] = ppid + 0
    session[pid] = sid + 0
    gsub(/[^A-Za-z0-9]/, "", start)
    born[pid] = start
    command[pid] = index(text, MARK) && text ~ /^[^ ]*awk BEGIN/ ? "" : text
}

function uid_of(pid,    path, line, field) {
    if (pid in uid) return uid[pid]
    path = PROC "/" pid "/status"
    while ((getline line < path) > 0)
        if (line ~ /^Uid:/) { split(line, field, "\t"); uid[pid] = field[2]; break }
    close(path)
    return uid[pid]
}

function matches(pid, id) {
    if (index(roots[id], " " pid " ")) return rooted[id] = 1
    if (pattern[id] == "" || command[pid] == "" || command[pid] !~ pattern[id]) return 0
    return only_uid[id] == "" || uid_of(pid) + 0 == only_uid[id] + 0
}

function match_process(pid,    i, id, longest) {
    for (i = 1; i <= daemons; i++) {
        id = ids[i]
        if (matches(pid, id)) {
            if (protected[id]) guard[pid] = id
            else direct[pid] = direct[pid] " " id
        }
        if ((id in unit_group) && index(group[pid], unit_group[id]) == 1 && length(unit_group[id]) > longest) {
            longest = length(unit_group[id])
            unit[pid] = id
        }
    }
}

# Parents come before their children. A loop, not recursion: mawk's stack is small.
function assign(    i, pid, depth, chain, done) {
    for (i = 1; i <= total; i++) {
        depth = 0
        for (pid = order[i]; (pid in parent) && !(pid in done); pid = parent[pid]) {
            done[pid] = 1
            chain[++depth] = pid
        }
        for (; depth > 0; depth--) owner[chain[depth]] = decide(chain[depth], parent[chain[depth]])
    }
}

function decide(pid, ppid,    enters) {
    if (pid == SELF || owner[ppid] == "self") return "self"
    enters = unit[pid] != "" && unit[pid] != unit[ppid]
    # A protected unit whose main process is unknown, or has just changed: any top one may be it.
    if (enters && protected[unit[pid]] && !rooted[unit[pid]]) guard[pid] = unit[pid]
    if (guard[pid] != "") return " " guard[pid]
    if (pid in above) return ""
    if (direct[pid] != "") return direct[pid]
    if ((pid ":" born[pid]) in earlier) return earlier[pid ":" born[pid]]
    if (enters) return " " unit[pid]
    if (session[pid] != session[ppid] && session_owner(session[pid]) != "") return session_owner(session[pid])
    return owner[ppid]
}

# Everything in a session descends from its leader, so orphans there are the leader's. A session's
# number is not reused while it has members; a live process with that number is a new leader.
function session_owner(sid) {
    if (sid in adopted) return adopted[sid]
    return !(sid in parent) && (("s" sid) in earlier) ? earlier["s" sid] : ""
}

function adopt_sessions(    i, pid, found) {
    for (i = 1; i <= total; i++) {
        pid = order[i]
        if (leads[pid] && owner[pid] ~ /^ / && !(pid in above)) { adopted[pid] = owner[pid]; found = 1 }
    }
    return found
}

function owns(id, pid) {
    return index(owner[pid] " ", " " id " ")
}

# Above the script stand its own login and sudo, and perhaps the command that asked for the
# halt, which may quote a daemon's name in its reason.
function is_our_caller(pid) {
    return command[pid] ~ /sh -s$/ || command[pid] ~ /killswitch( .*)? (halt|status|resume|drill|serve)/
}

# The topmost matching processes, each with its uid. When su or sudo matches too, the daemon is
# what it runs: otherwise it would come back as root.
function mains_of(id,    j, pid, up, wrapped, found) {
    for (j = 1; j <= total; j++) {
        pid = order[j]
        if (short[pid] !~ /^(su|sudo|doas|runuser)$/) continue
        for (up = pid; owns(id, up); up = parent[up]) wrapped[up] = 1
    }
    for (j = 1; j <= total; j++) {
        pid = order[j]
        if (!owns(id, pid) || direct[pid] == "" || (pid in wrapped)) continue
        if (!owns(id, parent[pid]) || (parent[pid] in wrapped)) found = found " " pid "/" (uid_of(pid) + 0)
    }
    return substr(found, 2)
}

# pm2, launchd and containers stop a whole tree, and supervisord and pm2 stop all that they run.
function takes_along(id, pid) {
    if (!is_managed(id) && !is_managed(guard[pid])) return 0
    return owns(id, parent[pid]) || (is_managed(id) && index(roots[id], " " pid " "))
}

function is_managed(id) {
    return rooted[id] && !(id in unit_group)
}

function report(    i, j, id, pid, pids, known, top, tree, tops, trees, n, name, higher, guarded, shared) {
    for (i = 1; i <= daemons; i++) {
        id = ids[i]
        pids = known = trees = name = higher = guarded = shared = ""
        n = 0
        split("", tree)
        for (j = 1; j <= total; j++) {
            pid = order[j]
            if (owns(id, pid)) {
                pids = pids " " pid
                known = known " " pid ":" born[pid]
                if (index(session_owner(session[pid]) " ", " " id " ")) known = with(known, "s" session[pid])
                for (top = pid; owns(id, parent[top]); ) top = parent[top]
                if (!(top in tree)) { tops[++n] = top; tree[top] = "" }
                tree[top] = tree[top] "/" pid
            } else if (owner[pid] != "self" && index(direct[pid] " ", " " id " ")) {
                if (guard[pid] != "") guarded = pid "/" guard[pid]
                else if (!is_our_caller(pid)) higher = pid
            }
            if (guard[pid] != "" && guard[pid] != id && (id in unit_group) && index(group[pid], unit_group[id]) == 1)
                shared = guard[pid]
            else if (guard[pid] != "" && guard[pid] != id && takes_along(id, pid)) shared = guard[pid]
        }
        # A tree is its top process, then all its members.
        for (j = 1; j <= n; j++) trees = trees " " tops[j] tree[tops[j]]
        if (n) name = short[parent[tops[1]]]
        gsub(/[^A-Za-z0-9._-]/, "_", name)
        printf "pids_%s=\"%s\" trees_%s=\"%s\" ", id, substr(pids, 2), id, substr(trees, 2)
        printf "known_%s=\"%s\" parent_%s=%s ", id, protected[id] ? "" : substr(known, 2), id, name
        printf "mains_%s=\"%s\" ", id, n ? mains_of(id) : ""
        printf "above_%s=%s guarded_%s=%s shared_%s=%s\n", id, higher, id, guarded, id, shared
    }
    printf "\nks_blind="
}

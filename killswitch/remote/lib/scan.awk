# Reads the process table and says which daemon each process belongs to.
#
# Reads: as arguments, the shell's pid, the /proc folder (empty to use ps) and "-". On its input, a line
# with the newest pid and the numbered folders of /proc, then the lines that lib/scan.sh writes:
#   rule ID CLASS UID CGROUP ROOTS KNOWN CLEANUP LISTED ACCOUNT PRINTS MARK PATTERN
#   command ID TEXT
#   parents ID PID:START...
#   watching
# CLASS is p (protected), c (covered by this job) or d, with a u added if all of that UID's processes are its own.
# Writes: shell assignments that hold only digits and harmless characters. lib/signs.awk and
# lib/parents.awk add their own.
#
# A process belongs, in this order, to: a daemon that it matches or whose manager names it,
# protected winning a tie; the daemon it belonged to before; the daemon whose cgroup or session
# it is in, when its parent is not; its parent's daemon. A tmux or screen server belongs to a
# daemon only while all that it runs does.

BEGIN {
    # Marks this program's command line, so that a scan by another halt passes over it.
    MARK = "killswitch-scanner"
    SELF = ARGV[1] + 0
    PROC = ARGV[2]
    NUL = sprintf("%c", 0)
    read_request()
    if (PROC == "") read_ps()
    else read_table()
    # Without these checks, a table that cannot be seen would read as "already stopped".
    if (!(SELF in parent) || command[SELF] !~ ("(^|/|[a-z])sh" " -[sc]")) { printf "mangled"; exit }
    if (!(1 in parent)) { printf "hidden"; exit }
    for (up = parent[SELF]; (up in parent) && !(up in above); up = parent[up]) above[up] = 1
    above[1] = 1
    for (at = 1; at <= total; at++) match_process(order[at])
    if (marks) find_marks()
    assign()
    if (adopt_sessions()) assign()
    for (server in claim) share_out(server + 0)
    for (at = 1; at <= daemons; at++) report(ids[at])
    printf "ks_shims=%s ks_multiplexers=%s\nks_blind=", shims, multiplexers
    exit
}

function read_request(    line, field) {
    ARGC = 1
    if ((getline line) <= 0) exit
    split(line, asked, " ")
    while ((getline line) > 0) {
        split(line, field, "\t")
        if (field[1] == "rule") read_rule(line, field)
        else if (field[1] == "command") learn_command(field[2] "", field[3])
        else if (field[1] == "watching") WATCHING = 1
        else if (field[1] == "parents") former[field[2] ""] = " " field[3]
    }
}

function read_rule(line, field,    id, items, j) {
    # As a number, daemon 0 would equal "no daemon".
    id = ids[++daemons] = field[2] ""
    protected[id] = field[3] ~ /p/
    if (field[3] ~ /c/) covered[id] = 1
    if (field[3] ~ /u/) whole_user[id] = 1
    former[id] = former[id] ""
    only_uid[id] = field[4]
    if (field[5] != "") { unit_group[id] = field[5] "/"; groups = 1 }
    roots[id] = " " field[6] " "
    for (j = split(field[7], items, " "); j > 0; j--) earlier[items[j]] = with(earlier[items[j]] "", id)
    if (field[8] != "") cleans[field[8] + 0] = id
    listed[id] = field[9]
    account[id] = field[10]
    prints[id] = prints[id] " " field[11]
    if ((mark[id] = field[12]) != "") marks = 1
    for (j = 1; j <= 12; j++) line = substr(line, index(line, "\t") + 1)
    pattern[id] = line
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

function spaced(text,    parts, n, i) {
    if (length(NUL) == 1) {
        n = split(text, parts, NUL)
        text = parts[1]
        for (i = 2; i <= n; i++) text = text " " parts[i]
    }
    sub(/ +$/, "", text)
    return text
}

# A process that ended before it was read may have left a child, whose pid is newer than the list.
# So read the pids given out since, until a round has missed none. It starts a little early, because
# a fork has its pid before /proc shows it.
function read_table(    i, from, to, rounds) {
    for (i = 2; i in asked; i++) read_proc(asked[i])
    for (from = asked[1] - 16; asked[1] > 0 && (missed || !rounds); from = to) {
        if (++rounds > 200) { printf "restless"; exit }
        missed = 0
        to = slurp(PROC "/loadavg")
        sub(/.* /, "", to)
        if ((to += 0) < from) { read_range(from, from + 4096); from = 0 }
        read_range(from, to)
    }
    for (i = 1; i <= total; i++) if ((to = parent[order[i]]) > 0) read_range(to - 1, to)
}

function read_range(from, to,    pid) {
    for (pid = from + 1; pid <= to; pid++) if (pid > 0 && !(pid in parent)) read_proc(PROC "/" pid)
}

function read_proc(folder,    stat, pid, field, text) {
    stat = slurp(folder "/stat")
    if (!match(stat, /\) [^)]*$/)) return missed = 1
    pid = substr(stat, 1, index(stat, " ") - 1) + 0
    short[pid] = substr(stat, index(stat, "(") + 1, RSTART - index(stat, "(") - 1)
    split(substr(stat, RSTART + 2), field, " ")
    # A zombie is dead only with one thread. Bit 21 of the flags marks a kernel thread, bit 6 a fork that has
    # not run a program of its own, and an exit signal of -1 any other thread.
    if (field[1] ~ /[ZX]/ && field[18] + 0 <= 1) return missed = 1
    if (int(field[7] / 2097152) % 2 || field[36] == "-1") return
    text = field[1] == "Z" ? from_threads(folder) : spaced(slurp(folder "/cmdline"))
    # It is empty for a moment during an exec, and for good after an exit.
    if (text == "") { missed = 1; text = spaced(slurp(folder "/cmdline")) }
    add(pid, field[2], field[4], field[20], text)
    leads[pid] = field[4] + 0 == pid
    if (int(field[7] / 64) % 2) forked[pid] = 1
    if (field[1] == "T") suspended[pid] = 1
    if (groups) group_of(pid)
}

# When only the main thread has exited, the command line is still on the others.
function from_threads(folder,    lister, line, tasks, i, text) {
    lister = "echo " folder "/task/*"
    lister | getline line
    close(lister)
    for (i = split(line, tasks, " "); i > 0 && text == ""; i--) text = spaced(slurp(tasks[i] "/cmdline"))
    return text
}

# On a machine with both cgroup versions, the one that systemd does not use holds only "/".
function group_of(pid,    path, line, found) {
    if (pid in group) return group[pid]
    path = PROC "/" pid "/cgroup"
    while (PROC != "" && (getline line < path) > 0)
        if (sub(/^([0-9]+:name=systemd|0:):/, "", line) && length(line) > length(found)) found = line
    close(path)
    return group[pid] = found "/"
}

# macOS has no session ids to show, but a session leader's process group lies within its session.
function read_ps(    ps, line, field, pid, i) {
    ps = "ps -A -ww -o pid= -o ppid= -o pgid= -o uid= -o stat= -o lstart= -o args="
    while ((ps | getline line) > 0) {
        if (split(line, field, " ") < 11 || field[1] !~ /^[0-9]+$/ || field[5] ~ /^Z[^l]*$/) continue
        for (i = 1; i <= 10; i++) sub(/^ *[^ ]+ +/, "", line)
        pid = field[1] + 0
        leads[pid] = field[5] ~ /s/
        if (field[5] ~ /^T/) suspended[pid] = 1
        uid[pid] = field[4]
        short[pid] = field[11]
        sub(/.*\//, "", short[pid])
        if (short[pid] == "tmux" && leads[pid] && field[2] == 1) short[pid] = "tmux: server"
        add(pid, field[2], field[3], field[7] field[8] field[9] field[10], line)
    }
    close(ps)
}

function add(pid, ppid, sid, start, text) {
    order[++total] = pid
    parent[pid] = ppid + 0
    session[pid] = sid + 0
    gsub(/[^A-Za-z0-9]/, "", start)
    born[pid] = start
    # gawk 5.2.1 crashes when a function is passed an element that was never set.
    direct[pid] = marked[pid] = ""
    command[pid] = index(text, MARK) && text ~ /^[^ ]*awk BEGIN/ ? "" : text
    if (short[pid] == "tmux: server" || text ~ /^([^ ]*\/)?SCREEN( |$)/) multiplexers = multiplexer[pid] = 1
    if (short[pid] ~ /^(containerd-shim|docker-containe|conmon)/) shims = 1
}

function uid_of(pid,    path, line, field) {
    if (pid in uid) return uid[pid]
    path = PROC "/" pid "/status"
    while ((getline line < path) > 0)
        if (line ~ /^Uid:/) { split(line, field, "\t"); uid[pid] = field[2]; break }
    close(path)
    return uid[pid]
}

function environment(pid,    ps, line) {
    if (PROC != "") return slurp(PROC "/" pid "/environ")
    ps = "ps axeww -o pid= -o command="
    while (!has_environments && (ps | getline line) > 0) environments[line + 0] = line
    if (!has_environments++) close(ps)
    return environments[pid]
}

function carries(text, variable) {
    return index(text, variable) && index(" " spaced(text) " ", " " variable " ")
}

# Children inherit a manager's mark, and one of them may be another daemon. So only the topmost counts.
function find_marks(    i, j, pid, text, carrier) {
    for (i = 1; i <= total; i++) {
        text = environment(order[i])
        for (j = 1; j <= daemons; j++)
            if (mark[ids[j]] != "" && carries(text, mark[ids[j]])) carrier[order[i], ids[j]] = 1
    }
    for (i = 1; i <= total; i++) for (j = 1; j <= daemons; j++) {
        if (!((pid = order[i], ids[j]) in carrier) || ((parent[pid], ids[j]) in carrier)) continue
        if (protected[ids[j]]) { guard[pid] = ids[j]; rooted[ids[j]] = 1 }
        else marked[pid] = marked[pid] " " ids[j]
    }
}

function matches(pid, id) {
    if (index(roots[id], " " pid " ")) return rooted[id] = 1
    if (id in whole_user) return is_users(pid, id) && (accounted[pid] = 1)
    if (pattern[id] == "" || command[pid] == "" || command[pid] !~ pattern[id]) return 0
    if (only_uid[id] != "" && uid_of(pid) + 0 != only_uid[id] + 0) return 0
    if (WATCHING && !protected[id] && only_mentions(command[pid], pattern[id])) return 0
    return fits[pid, id] = 1
}

# During a halt people read and edit the bot, and quote its name in a reason. A loose pattern fits all that.
function only_mentions(text, wanted) {
    if (sub(/ --reason[ =].*/, "", text) && text !~ wanted) return 1
    return wanted !~ /^\^/ && program_of(text) ~ /^(n?vim?|view|nano|emacs|less|more|cat|head|tail|[ef]?grep|rg|pgrep|git|diff|cp|scp|rsync)$/
}

# In a container of root's engine, the same number is another user.
function is_users(pid, id) {
    if (uid_of(pid) == "" || uid_of(pid) + 0 != only_uid[id] + 0) return 0
    return group_of(pid) == group_of(SELF) || group_of(pid) !~ /docker|libpod|kubepods|lxc/ || index(group_of(pid), "/user@" (only_uid[id] + 0) ".service/")
}

function match_process(pid,    i, id, longest) {
    for (i = 1; i <= daemons; i++) {
        id = ids[i]
        if (matches(pid, id)) {
            if (protected[id]) guard[pid] = id
            else direct[pid] = direct[pid] " " id
        }
        if (is_in_unit(pid, id) && length(unit_group[id]) > longest) {
            longest = length(unit_group[id])
            unit[pid] = id
        }
    }
}

function is_in_unit(pid, id) {
    return (id in unit_group) && index(group[pid], unit_group[id]) == 1
}

# Parents come before their children. A loop, not recursion: mawk's stack is small.
function assign(    i, pid, depth, chain, done) {
    for (i = 1; i <= total; i++) {
        depth = 0
        for (pid = order[i]; (pid in parent) && !(pid in done); pid = parent[pid]) {
            done[pid] = 1
            chain[++depth] = pid
        }
        for (; depth > 0; depth--) {
            pid = chain[depth]
            owner[pid] = decide(pid, parent[pid])
            if (!(pid in multiplexer) || (pid in accounted) || owner[pid] !~ /^ / || protected[substr(owner[pid], 2)]) continue
            claim[pid] = owner[pid]
            owner[pid] = ""
        }
    }
}

# The owner is " ID ID...", "self", "cleanup ID", or nothing.
function decide(pid, ppid,    enters) {
    if (pid == SELF || owner[ppid] == "self" || is_watcher(pid)) return "self"
    enters = unit[pid] != "" && unit[pid] != unit[ppid]
    # A protected unit whose main process is unknown, or has just changed: any top one may be it.
    if (enters && protected[unit[pid]] && !rooted[unit[pid]]) guard[pid] = unit[pid]
    if (guard[pid] != "") return " " guard[pid]
    if ((pid in above) && !(pid in multiplexer)) return ""
    if (pid in cleans) return "cleanup" cleans[pid]
    if (owner[ppid] ~ /^cleanup/) return owner[ppid]
    if (direct[pid] != "") return direct[pid]
    if ((pid ":" born[pid]) in earlier) return earlier[pid ":" born[pid]]
    if (("m" pid) in earlier) return earlier["m" pid]
    if (ppid in claim) return session_number(pid) == "0" ? claim[ppid] : ""
    # What another session left behind stays in the cgroup of whoever started its server.
    if (enters) return multiplexers && !(pid in multiplexer) && is_another_sessions(pid, unit[pid]) ? "" : " " unit[pid]
    if (session[pid] != session[ppid] && session_owner(session[pid]) != "") return session_owner(session[pid])
    return owner[ppid]
}

function is_watcher(pid) {
    return command[pid] ~ /^([^ ]*\/)?sh -s killswitch-watcher$/ && uid_of(pid) == uid_of(SELF)
}

# A server's first session, or screen's first window, is the one that it was started for.
function session_number(pid,    text) {
    text = " " spaced(environment(pid)) " "
    if (!match(text, short[parent[pid]] ~ /^(screen|SCREEN)/ ? " WINDOW=[0-9]+ " : " TMUX=[^=]*,[0-9]+,[0-9]+ ")) return ""
    text = substr(text, RSTART, RLENGTH - 1)
    sub(/.*[=,]/, "", text)
    return text
}

function is_another_sessions(pid, id,    server) {
    for (server in multiplexer) if (unit[server] == id) return session_number(pid) + 0 > 0
    return 0
}

function share_out(server,    i, pid, others) {
    for (i = 1; i <= total; i++)
        if (parent[pid = order[i]] == server && owner[pid] != claim[server]) others = 1
    if (!others && !(server in above)) owner[server] = claim[server]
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

function has(set, id) {
    return index(set " ", " " id " ")
}

function owns(id, pid) {
    return has(owner[pid] "", id)
}

# Above the script stand its own login and sudo, and perhaps the command that asked for the
# halt, which may quote a daemon's name in its reason.
function is_our_caller(pid) {
    return command[pid] ~ /(sh -s|killswitch-helper( --[a-z-]+)?)$/ || command[pid] ~ /killswitch( .*)? (halt|status|resume|drill|serve)/
}

# The topmost matching processes, each with its uid. When su or sudo matches too, the daemon is
# what it runs: otherwise it would come back as root.
function mains_of(id, own, n,    j, pid, up, wrapped, found) {
    for (j = 1; j <= n; j++) {
        if (own[j] in multiplexer) wrapped[own[j]] = 1
        if (short[own[j]] ~ /^(su|sudo|doas|runuser)$/) for (up = own[j]; owns(id, up); up = parent[up]) wrapped[up] = 1
    }
    for (j = 1; j <= n; j++) {
        pid = own[j]
        # One that has ended since has no uid, and must not pass for root's.
        if ((direct[pid] == "" && !(parent[pid] in claim)) || (pid in wrapped) || uid_of(pid) == "") continue
        if (!owns(id, parent[pid]) || (parent[pid] in wrapped)) found = found " " pid "/" (uid_of(pid) + 0)
    }
    return substr(found, 2)
}

# pm2, launchd and containers stop a whole tree, and supervisord and pm2 stop all that they run.
function takes_along(id, pid) {
    if (is_in_unit(pid, id)) return !shares_server(id, pid)
    if (!is_managed(id) && !is_managed(guard[pid] "")) return 0
    return owns(id, parent[pid]) || (is_managed(id) && index(roots[id], " " pid " "))
}

function is_managed(id) {
    return rooted[id] && !(id in unit_group)
}

function shares_server(id, pid,    depth) {
    for (; (pid in parent) && depth++ < 100; pid = parent[pid]) if ((pid in claim) && has(claim[pid], id)) return 1
    return 0
}

function harmless(text) {
    gsub(/[^A-Za-z0-9._-]/, "_", text)
    return text
}

function put(field, id, value) {
    sub(/^ /, "", value)
    printf "%s_%s=\"%s\" ", field, id, value
}

function report(id,    j, pid, own, count, pids, known, top, tree, tops, trees, n, higher, guarded, shared, outside, still) {
    for (j = 1; j <= total; j++) {
        pid = order[j]
        if (owns(id, pid)) {
            own[++count] = pid
            pids = pids " " pid
            if (pid in suspended) still = 1
            known = known " " pid ":" born[pid]
            if (has(session_owner(session[pid]), id)) known = with(known, "s" session[pid])
            for (top = pid; owns(id, parent[top]); ) top = parent[top]
            if (!(top in tree)) { tops[++n] = top; tree[top] = "" }
            tree[top] = tree[top] "/" pid
            if (!is_in_unit(pid, id) && !index(roots[id], " " top " ")) outside = outside " " pid
        } else if (owner[pid] !~ /^(self|cleanup)/ && has(direct[pid], id) && !(pid in multiplexer)) {
            if (guard[pid] != "") guarded = pid "/" guard[pid]
            else if (!is_our_caller(pid)) higher = pid
        }
        if (guard[pid] != "" && guard[pid] != id && takes_along(id, pid)) shared = guard[pid]
        if ((id in whole_user) && protected[substr(owner[pid], 2)] && is_users(pid, id)) shared = substr(owner[pid], 2)
    }
    # A tree is its top process, then all its members.
    for (j = 1; j <= n; j++) trees = trees " " tops[j] tree[tops[j]]
    put("pids", id, pids)
    put("trees", id, trees)
    put("known", id, protected[id] ? "" : known)
    put("parent", id, n ? harmless(short[parent[tops[1]]] "") : "")
    put("mains", id, mains_of(id, own, count))
    put("outside", id, outside)
    put("above", id, higher)
    put("guarded", id, guarded)
    put("shared", id, shared)
    put("suspended", id, still)
    if (!protected[id]) { report_signs(id, own, count); report_parents(id, tops, n) }
    print ""
}

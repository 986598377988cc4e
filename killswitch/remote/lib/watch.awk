# The watcher's eyes. It only says which daemons may have started; the scanner then decides.
#
# Reads: as arguments, the watcher's file, the /proc folder (or nothing) and the pid of the halt. On its
# input, the scanner's first line, then ID TRIGGER PATTERN for each daemon. A trigger is `pattern`, `shim`
# (a container starts), `user:UID`, `env:NAME=VALUE` or `poll:TICKS`.
# Writes: a line of ids at each tick, until the watcher's file goes.
#
# Reading the whole table five times a second would cost too much. So it reads each new pid, and again a
# few times while it is young. A script can become the daemon at any age, so scripts are read in a quick
# rotation, and all other processes in a slow one.

BEGIN {
    POST = ARGV[1]
    PROC = ARGV[2]
    NUL = sprintf("%c", 0)
    read_request(ARGV[3] + 0)
    while ((getline line < POST) >= 0) {
        close(POST)
        tick++
        if (PROC != "") look_around()
        for (i = 1; i <= daemons; i++) if (period[i] && tick % period[i] == 0) triggered[i] = 1
        line = ""
        for (i in triggered) line = line " " ids[i]
        split("", triggered)
        print line
        fflush()
        # Fractions are not POSIX.
        if (system("exec sleep 0.2") && system("exec sleep 1")) exit
    }
    exit
}

function read_request(halt,    line, old, field, i, pid) {
    ARGC = 1
    getline line
    split(line, old, " ")
    while ((getline line) > 0) {
        split(line, field, "\t")
        ids[++daemons] = field[1]
        trigger[daemons] = field[2]
        pattern[daemons] = substr(line, length(field[1] field[2]) + 3)
        period[daemons] = field[2] ~ /^poll:/ ? substr(field[2], 6) + 0 : PROC == "" ? 5 : 0
    }
    newest = halt < old[1] + 0 && old[1] - halt < 5000 ? halt : old[1] - 16
    for (i = 2; i in old; i++) if (look(pid = substr(old[i], length(PROC) + 2))) enqueue(pid)
}

function slurp(path,    text, line, parts, n, i) {
    while ((getline line < path) > 0) text = text line " "
    close(path)
    if (length(NUL) == 1 && (n = split(text, parts, NUL)) > 1) {
        text = parts[1]
        for (i = 2; i <= n; i++) text = text " " parts[i]
    }
    sub(/ +$/, "", text)
    return text
}

function look_around(    to, pid, age) {
    to = slurp(PROC "/loadavg")
    sub(/.* /, "", to)
    if ((to += 0) < newest) { welcome(newest, newest + 4096); newest = 0 }
    welcome(newest, to)
    newest = to
    for (pid in young) {
        age = tick - young[pid]
        if (age != 0 && age != 1 && age != 2 && age != 4 && age != 8 && age < 16) continue
        # A fork has its pid before /proc shows it.
        if (!look(pid)) { if (age) forget(pid) }
        else if (tick - young[pid] >= 16) { delete young[pid]; enqueue(pid) }
    }
    rotate("script", 60)
    rotate("other", 10)
}

# A pid is always text: mawk 1.3.4 crashes on deleting from a large array that numbers index too.
function welcome(from, to,    pid) {
    for (pid = from + 1; pid <= to; pid++) { young[pid ""] = tick; delete told[pid ""] }
}

function forget(pid) {
    delete young[pid]
    delete told[pid]
    delete is_script[pid]
}

function enqueue(pid,    name) {
    if (pid in queued) return
    queued[pid] = 1
    name = is_script[pid] ? "script" : "other"
    queue[name, ++last[name]] = pid
}

function rotate(name, most,    pid, count) {
    if ((count = last[name] - first[name]) > most) count = most
    for (; count > 0; count--) {
        pid = queue[name, ++first[name]]
        delete queue[name, first[name]]
        delete queued[pid]
        if (look(pid)) enqueue(pid); else forget(pid)
    }
}

# Fails if the process has ended. One that the halt has to leave alone is reported only twice a minute.
function look(pid,    text, i) {
    if ((text = slurp(PROC "/" pid "/cmdline")) == "") return 0
    is_script[pid] = text ~ /^([^ ]*\/)?(a|ba|da|k|z)?sh [^ ]/
    if (text ~ /sh -s killswitch-watcher$/ || ((pid in told) && !(pid in young) && tick - told[pid] < 150)) return 1
    environment = status = ""
    for (i = 1; i <= daemons; i++) {
        if (!is_sign(pid, text, i) || is_thread(pid)) continue
        if (!(pid in told)) young[pid] = tick
        told[pid] = tick
        triggered[i] = 1
    }
    return 1
}

function is_sign(pid, text, i) {
    if (pattern[i] != "" && text ~ pattern[i]) return 1
    if (trigger[i] == "shim") return (pid in young) && text ~ /^([^ ]*\/)?((docker-)?containerd-shim|conmon)/
    if (trigger[i] ~ /^user:/) return index(status_of(pid), "Uid:\t" substr(trigger[i], 6) "\t")
    if (trigger[i] !~ /^env:/) return 0
    if (environment == "") environment = " " slurp(PROC "/" pid "/environ") " "
    return index(environment, " " substr(trigger[i], 5) " ")
}

function status_of(pid) {
    if (status == "") status = slurp(PROC "/" pid "/status")
    return status
}

function is_thread(pid) {
    return status_of(pid) != "" && !index(status, "Tgid:\t" pid " ")
}

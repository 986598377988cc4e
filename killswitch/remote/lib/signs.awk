# Signs that a daemon's work goes on in processes that are not known to be its own. It is the second
# half of the scanner: it reads the tables of lib/scan.awk, and lib/signs.sh weighs what it writes.
# A process is written as PID:START/NAME, and no list has more than twenty.

function named(pid) {
    return " " pid ":" born[pid] "/" harmless(short[pid])
}

function extended(list, pid) {
    return gsub(/\//, "/", list) < 20 ? list named(pid) : list
}

function is_shell(text) {
    return text ~ /^-?([^ ]*\/)?(a|ba|da|k|z|c|tc|fi)?sh( |$)/
}

function is_prompt(pid) {
    return command[pid] ~ /^-?([^ ]*\/)?(a|ba|da|k|z|c|tc|fi)?sh( -[il]+| --login)?$/
}

# These only start another program, or keep a script waiting.
function is_wrapper(pid) {
    return is_shell(command[pid]) || (pid in multiplexer) ||
        command[pid] ~ /^([^ ]*\/)?(su|sudo|doas|runuser|tini|dumb-init|timeout|flock|sleep|tail|cat|tee|logger)( |$)/
}

# How a script that has started its work elsewhere keeps its unit active.
function keeps_alive(pid) {
    return bare(command[pid]) ~ /^(sleep inf|tail (.* )?-[fF])/
}

function is_interpreter(word) {
    return is_shell(word) || word ~ /^([^ ]*\/)?([Pp]ython|pypy|node|bun|deno|java|perl|ruby|php|dotnet)[0-9.js]*$/
}

# A command line may hold a secret, so it is remembered only as its length and a hash.
function hash(text,    i, sum) {
    if (!("a" in ORD)) for (i = 1; i < 256; i++) ORD[sprintf("%c", i)] = i
    for (i = 1; i <= length(text) && i <= 4000; i++) sum = (sum * 257 + ORD[substr(text, i, 1)]) % 2147483647
    return length(text) "-" sum
}

function is_launcher(text) {
    return is_interpreter(program_of(text)) || program_of(text) ~ /^(npm|npx|yarn|pnpm|uv|poetry|go|cargo|make)$/
}

# Without the program's folder. One such as `python main.py` names no program by itself, and gets a "g".
function print_of(text) {
    return hash(bare(text)) (is_launcher(text) && text !~ / (\/|-m )/ ? "g" : "")
}

# /srv/btc/bot is not /srv/eth/bot, but either may be `./bot`. Only a relative command fits a print with an "r".
function prints_of(text) {
    return text ~ /^\// && !is_launcher(text) ? hash(text) " " print_of(text) "r" : print_of(text)
}

function bare(text) {
    sub(/^[^ ]*\//, "", text)
    return text
}

function program_of(text) {
    sub(/ .*/, "", text)
    return bare(text)
}

function learn_command(id, text) {
    if (text !~ /^([^ ]*\/)?(true|:|sleep|tail|echo)( |$)/) prints[id] = prints[id] " " prints_of(text)
}

# A script shows as its interpreter, and then the command that started it.
function copy_print(pid, id,    text, found) {
    if (found = listed_print(command[pid], id)) return found
    text = command[pid]
    if (!match(text, /^[^ ]+( -[^ c]+)? /) || !is_interpreter(substr(text, 1, index(text, " ") - 1))) return ""
    return listed_print(substr(text, RLENGTH + 1), id)
}

function listed_print(text, id,    found) {
    if (!index(prints[id], " " length(bare(text)) "-")) return ""
    if (has(prints[id], found = print_of(text))) return found
    return has(prints[id], text ~ /^\// ? hash(text) : found "r") ? found : ""
}

# Whether another service, a container or a process manager answers for it. What was started from a
# login, by cron or with systemd-run has nobody.
function has_keeper(pid,    leaf, depth) {
    for (leaf = pid; leaf > 1 && (leaf in parent) && depth++ < 100; leaf = parent[leaf])
        if (short[leaf] ~ /^(PM2 |containerd-shim|conmon|runsv|s6-supervise)/ || command[leaf] ~ /^([^ ]+ )?[^ ]*supervisord( |$)/) return 1
    # Without cgroups, the sign of a launchd job is that it leads its own session.
    if (PROC == "") return leads[pid] && parent[pid] == 1
    if ((leaf = group_of(pid)) == group_of(SELF)) return 0
    if (leaf ~ /docker|libpod|kubepods|lxc|\/init\.scope\/$/ && leaf != "/init.scope/") return 1
    if (!match(leaf, /[^\/]+\.service\/$/)) return 0
    leaf = substr(leaf, RSTART, RLENGTH - 1)
    if (leaf ~ /^(ssh|sshd|dropbear|cron|crond|cronie|atd|getty|serial-getty|rc-local)[.@]/) return 0
    return slurp("/run/systemd/transient/" leaf) slurp("/run/user/" uid_of(pid) "/systemd/transient/" leaf) == ""
}

function is_unclaimed(pid) {
    return owner[pid] == "" && !(pid in above) && !(pid in multiplexer) && command[pid] != ""
}

# A busy process of the account that no daemon is part of, and that nobody is logged in to watch.
function is_leftover(pid, id,    up, depth) {
    if (uid_of(pid) + 0 != account[id] + 0 || is_prompt(pid) || (pid in hosts)) return 0
    if (short[pid] ~ /^(systemd|\(sd-pam\)|ssh-agent|gpg-agent|dbus-.*|catatonit|podman.*|mosh-server|cron|CRON|sleep)$/) return 0
    for (up = pid; up > 1 && (up in parent) && depth++ < 100; up = parent[up])
        if (short[up] ~ /^(sshd|sshd-session|dropbear|login|mosh-server)$/) return 0
    return !has_keeper(pid)
}

function find_hosts(    i, up) {
    for (i = 1; i <= total; i++)
        if (owner[order[i]] ~ /^ /) for (up = parent[order[i]]; (up in parent) && !(up in hosts); up = parent[up]) hosts[up] = 1
    return 1
}

# The client of a server that does the work, and goes on with it when the client ends.
function hands_off(pid,    text) {
    text = bare(command[pid]) " "
    return text ~ /^(tmux|screen|systemd-run|machinectl|nerdctl) / || (text ~ /^ssh / && text !~ / -[A-Za-z]*[Nt]/) ||
        text ~ /^(kubectl|lxc|incus) (.* )?(exec|run|attach) / ||
        (is_container_client(pid) && text ~ / (exec|wait|logs) / && text !~ / (run|up) /)
}

function is_container_client(pid) {
    return short[pid] ~ /^(docker|podman)(-compose|-remote)?$/
}

# Whether a wrapper that runs nothing of its own has started tmux or screen.
function mentions_multiplexer(pid,    word, text) {
    split(text = command[pid], word, " ")
    if (is_shell(text) && word[2] ~ /^\// && word[2] !~ /^\/(dev|proc)\//) text = slurp(word[2])
    return text ~ /(tmux( -[LS] [^ ]+)? new|screen -[A-Za-z -]*d *-?m)/
}

# Workers are the topmost processes that are no wrappers.
function report_workers(id, own, count,    j, pid, up, workers, first, found, clients, hit, handoff, works, idle) {
    for (j = 1; j <= count; j++) {
        pid = own[j]
        if (is_container_client(pid)) clients = clients " " pid
        else if (((pid, id) in fits) && !(pid in multiplexer) && !hands_off(pid) && command[pid] !~ /tmux|screen/) hit = 1
        for (up = parent[pid]; owns(id, up) && is_wrapper(up); ) up = parent[up]
        if (is_wrapper(pid) || owns(id, up) || command[pid] == "") continue
        if (!workers++) first = pid
        if (hands_off(pid)) handoff = harmless(program_of(command[pid])); else works = 1
        if (workers <= 3 && !is_container_client(pid)) found = with(found, prints_of(command[pid]))
    }
    for (j = 1; !workers && multiplexers && j <= count; j++) {
        if ((own[j] in multiplexer) || (parent[own[j]] in claim)) works = 1
        else if (mentions_multiplexer(own[j])) handoff = "tmux_or_screen"
    }
    for (j = 1; !workers && j <= count; j++) if (keeps_alive(own[j])) idle = 1
    if (!first && count) first = own[count]
    put("worker", id, first ? first "/" (uid_of(first) + 0) : "")
    put("new_prints", id, found)
    put("clients", id, clients)
    put("hit", id, hit)
    put("handoff", id, works ? "" : handoff)
    put("idle", id, works ? "" : idle)
}

function report_signs(id, own, count,    j, pid, found, server, carriers, pidfile, panes, copies, leftovers) {
    report_workers(id, own, count)
    if (account[id] != "" && !has_hosts) has_hosts = find_hosts()
    for (j = 1; j <= total; j++) {
        pid = order[j]
        if (owner[pid] != "" || (pid in above)) continue
        if (pid in claim) { if (has(claim[pid], id)) server = pid }
        else if (has(marked[pid], id) && !(multiplexers && session_number(pid) + 0 > 0)) carriers = carriers " " pid
        if (!is_unclaimed(pid)) continue
        if (listed[id] != "" && (pid == listed[id] + 0 || session[pid] == listed[id] + 0)) pidfile = extended(pidfile, pid)
        if (multiplexers && !is_prompt(pid) && shares_server(id, pid)) panes = extended(panes, pid)
        if (prints[id] ~ /-/ && (found = copy_print(pid, id)) && !has_keeper(pid))
            copies = extended(copies, pid) (found ~ /g/ ? "+" : "")
        if (account[id] != "" && is_leftover(pid, id)) leftovers = extended(leftovers, pid)
    }
    for (pid in claim) if ((pid in above) && has(claim[pid], id)) server = pid
    put("server", id, server)
    put("carriers", id, carriers)
    put("pidfile", id, pidfile)
    put("panes", id, panes)
    put("copies", id, copies)
    put("leftovers", id, leftovers)
}

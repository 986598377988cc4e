# Works on a saved environment. Its input has sections, each under a line "NONCE SECTION [PATH]":
#   saved, running   an environment, a variable on each line, with \001n for a newline and \001a for \001
#   file, newer      an env file; `newer` is the daemon's own, and was written after the daemon started
#   links            the lines that the mode `links` printed
#
# The mode `links` fails if the environment is overwritten, and else prints "NAME PATH" for each variable
# that comes from an env file. `script` prints shell that sets the variables. `missing` prints how many of
# them the running process lacks.

BEGIN {
    # These describe the login or the manager that it was started from.
    PASSING = "^(_|PWD|OLDPWD|SHLVL|TMUX.*|STY|WINDOW|SSH_(CLIENT|CONNECTION|TTY)|SUDO_.*|XDG_SESSION_.*|INVOCATION_ID|" \
        "JOURNAL_STREAM|NOTIFY_SOCKET|LISTEN_.*|SYSTEMD_EXEC_PID|MANAGERPID|SUPERVISOR_.*|KILLSWITCH_PIN)$"
    INCIDENTAL = "^(.*TERM.*|LS_COLORS|LESS.*|LANG.*|LC_.*|MAIL|MOTD_SHOWN|SSH_.*|XDG_.*|DBUS_.*|DISPLAY|PS1|COLUMNS|LINES)$"
}

index($0, ENVIRON["KS_NONCE"] " ") == 1 {
    section = $2
    path = substr($0, length($1 $2) + 3)
    was_read[path] = 1
    next
}

section == "saved" || section == "running" {
    if ($0 !~ /^[^= ][^=]*=/) garbled[section] = 1
    name = substr($0, 1, index($0, "=") - 1)
    if (section == "running") running[name] = 1
    else if (name ~ /^[A-Za-z_][A-Za-z0-9_]*$/ && name !~ PASSING && !(name in saved)) {
        order[++total] = name
        saved[name] = substr($0, length(name) + 2)
    }
}

section == "links" { source[$1] = source[$1] "\n" substr($0, length($1) + 2) }

(section == "file" || section == "newer") && read_assignment($0) && (name in saved) {
    in_file[name, path] = value
    if (is_literal) delete computed[name, path]; else computed[name, path] = 1
    if ((is_literal && value == saved[name]) || (section == "newer" && toupper(name) ~ /KEY|SECRET|TOKEN|PASS/))
        links = links name " " path "\n"
}

# Sets name, value and is_literal.
function read_assignment(line,    mark) {
    sub(/\r$/, "", line)
    if (index(line, "\357\273\277") == 1) line = substr(line, 4)
    sub(/^[ \t]*(export[ \t]+)?/, "", line)
    if (!match(line, /^[A-Za-z_][A-Za-z0-9_]*[ \t]*=[ \t]*/)) return 0
    value = substr(line, RLENGTH + 1)
    name = line
    sub(/[ \t]*=.*/, "", name)
    if ((mark = substr(value, 1, 1)) == "'" || mark == "\"") {
        is_literal = index(substr(value, 2), mark)
        value = substr(value, 2, is_literal - 1)
    } else {
        sub(/[ \t]+(#.*)?$/, "", value)
        is_literal = 1
    }
    gsub(/\001/, "\001a", value)
    if (mark != "'" && value ~ /[$`\\]/) is_literal = 0
    return 1
}

# What has changed in its env file wins. What is gone from there, or is not plain text, is left to `start`.
function refresh(name,    paths, i, n) {
    n = split(source[name], paths, "\n")
    for (i = 2; i <= n; i++) {
        if (!(paths[i] in was_read)) continue
        if (!((name, paths[i]) in in_file) || ((name, paths[i]) in computed)) return 0
        if (in_file[name, paths[i]] != saved[name]) { saved[name] = in_file[name, paths[i]]; break }
    }
    return 1
}

function quoted(text,    parts, n, i) {
    gsub(/\001n/, "\n", text)
    gsub(/\001a/, "\001", text)
    for (text = text "'"; (i = index(text, "'")) < length(text); text = substr(text, i + 1)) parts = parts substr(text, 1, i) "\\''"
    return "'" parts text
}

END {
    if ("saved" in garbled) exit 1
    if (ENVIRON["KS_MODE"] == "links") { printf "%s", links; exit }
    for (i = 1; i <= total; i++) {
        if (!refresh(name = order[i])) continue
        if (ENVIRON["KS_MODE"] == "script") print "command export " quoted(name "=" saved[name])
        else if (!(name in running) && name !~ INCIDENTAL) missing++
    }
    if (ENVIRON["KS_MODE"] == "missing") print ("running" in garbled) ? 0 : missing + 0
}

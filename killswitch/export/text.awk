# Text for a screen, a shell and JSON. Every awk here runs under LC_ALL=C, so a string is bytes.

BEGIN {
    for (byte = 1; byte < 256; byte++) ORD[sprintf("%c", byte)] = byte
    WIDTH = ENVIRON["KX_WIDTH"] + 0
    if (WIDTH < 20) WIDTH = 80
}

# Sets CODE and returns the length of the UTF-8 character at `at`. A stray byte is U+FFFD.
function character(text, at,    lead, size, i, tail) {
    CODE = lead = ORD[substr(text, at, 1)]
    if (lead < 128) return 1
    size = lead < 194 ? 0 : lead < 224 ? 2 : lead < 240 ? 3 : lead < 245 ? 4 : 0
    CODE = lead % (size == 2 ? 32 : size == 3 ? 16 : 8)
    for (i = 1; i < size; i++) {
        tail = ORD[substr(text, at + i, 1)] + 0
        if (tail < 128 || tail > 191) size = 0
        CODE = CODE * 64 + tail % 64
    }
    if (size == 3 && (CODE < 2048 || (CODE >= 55296 && CODE < 57344))) size = 0
    if (size == 4 && (CODE < 65536 || CODE > 1114111)) size = 0
    if (!size) CODE = 65533
    return size ? size : 1
}

# The inside of a JSON string, cut at `limit` characters. It has no single quote, so it can
# stand between two in a shell.
function json(text, limit,    at, size, out) {
    for (at = 1; at <= length(text) && limit-- > 0; at += size) {
        size = character(text, at)
        if (CODE >= 65536) out = out sprintf("\\u%04x\\u%04x", 55232 + int(CODE / 1024), 56320 + CODE % 1024)
        else if (CODE < 32 || CODE > 126 || CODE == 34 || CODE == 39 || CODE == 92) out = out sprintf("\\u%04x", CODE)
        else out = out substr(text, at, 1)
    }
    return out ""
}

# Controls, and the characters that are unseen or turn the text around.
function is_hidden(code) {
    return code < 32 || (code > 126 && code < 161) || code == 173 || code == 1564 || code == 6158 ||
        (code >= 8192 && code < 8208) || (code >= 8232 && code < 8240) || (code >= 8287 && code < 8304) ||
        code == 65279 || (code >= 65520 && code < 65536) || code >= 917504
}

function printable(text,    at, size, out) {
    if (length(text) > 4000) text = substr(text, 1, 4000) "..."
    if (text !~ /[^ -~]/) return text
    for (at = 1; at <= length(text); at += size) {
        size = character(text, at)
        out = out (is_hidden(CODE) ? sprintf(CODE < 256 ? "\\x%02x" : "\\u%04x", CODE) : substr(text, at, size))
    }
    return out
}

function quoted(text,    out, at) {
    if (text ~ /^[A-Za-z0-9_.\/:@=-]+$/) return text
    for (; (at = index(text, "'")) > 0; text = substr(text, at + 1)) out = out substr(text, 1, at - 1) "'\\''"
    return "'" out text "'"
}

# Wraps to the screen. Further lines are indented, so a server's words cannot pass for a verdict.
function say(text,    room, indent, cut) {
    text = printable(text)
    for (room = WIDTH; length(text) > room; room = WIDTH - 2) {
        for (cut = room + 1; cut > 3 && substr(text, cut, 1) != " "; cut--) continue
        if (cut == 3) for (cut = room + 1; int(ORD[substr(text, cut, 1)] / 64) == 2; cut--) continue
        print indent substr(text, 1, cut - 1)
        text = substr(text, substr(text, cut, 1) == " " ? cut + 1 : cut)
        indent = "  "
    }
    print indent text
}

function listed(list, item) { return list == "" ? item : list ", " item }

function counted(number, noun) { return (number + 0) " " noun (number == 1 ? "" : "s") }

# Runs of numbered names as ranges, and no more than `limit` of those.
function folded(list, limit,    names, total, i, last, out, head, tail, digits) {
    total = split(list, names, ", ")
    for (i = 1; i <= total && limit-- > 0; i = last + 1) {
        last = i
        if (match(names[i], /[0-9]+[^0-9]*$/)) {
            head = substr(names[i], 1, RSTART - 1)
            digits = tail = substr(names[i], RSTART)
            sub(/^[0-9]+/, "", tail)
            sub(/[^0-9]+$/, "", digits)
            while (last < total && length(digits) < 10 && names[last + 1] == head step_up(digits, last + 1 - i) tail) last++
        }
        out = listed(out, last > i ? head "[" digits "-" step_up(digits, last - i) "]" tail : names[i])
    }
    return i <= total ? out " and " (total - i + 1) " more" : out
}

function step_up(digits, by) { return sprintf("%0" length(digits) "d", digits + by) }

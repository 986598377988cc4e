# killswitch/assets.py, function for function. Names are case-folded before they get here.

function normalise(name) {
    gsub("[/_ -]", "", name)
    return name ""
}

function marked(name) {
    gsub("[/_ ]", "-", name)
    return name ""
}

function casefold(name,    at, size, piece, out) {
    for (at = 1; at <= length(name); at += size) {
        piece = substr(name, at, size = character(name, at))
        out = out ((piece in FOLD) ? FOLD[piece] : piece)
    }
    return out ""
}

function strip(name,    at, size, first, end) {
    for (at = 1; at <= length(name); at += size) {
        size = character(name, at)
        if (CODE in SPACE) continue
        if (!first) first = at
        end = at + size
    }
    return first ? substr(name, first, end - first) : ""
}

function covers(halted, asset,    colon) {
    colon = index(asset, ":")
    return matches(halted, asset) || (colon && matches(halted, substr(asset, 1, colon - 1)))
}

function overlap(halted, traded) {
    if (!index(halted, "*") || !index(traded, "*")) return covers(halted, traded) || covers(traded, halted)
    halted = normalise(halted)
    traded = normalise(traded)
    return heads_agree(halted, traded) && heads_agree(reversed(halted), reversed(traded))
}

function heads_agree(ours, theirs,    size) {
    size = (index(ours, "*") < index(theirs, "*") ? index(ours, "*") : index(theirs, "*")) - 1
    return substr(ours, 1, size) == substr(theirs, 1, size)
}

function reversed(text,    at, out) {
    for (at = length(text); at > 0; at--) out = out substr(text, at, 1)
    return out
}

function matches(pattern, asset,    text) {
    if (!index(pattern, "*")) return normalise(pattern) == normalise(asset)
    text = marked(strip(asset))
    if (index(text, "-") && (index(marked(pattern), "-*") || index(marked(pattern), "*-")))
        return glob(edges(pattern), text, "-")
    return glob(normalise(pattern), normalise(asset), "")
}

function edges(pattern,    at, piece, out) {
    pattern = " " marked(strip(pattern))
    for (at = 2; at <= length(pattern); at++) {
        piece = substr(pattern, at, 1)
        if (piece != "-" || index(substr(pattern, at - 1, 3), "*")) out = out piece
    }
    return out
}

# Going down the text, each place is read before anything is written to it.
function glob(pattern, text, skip,    reached, size, i, at, wanted) {
    size = length(text)
    reached[0] = 1
    for (i = 1; i <= length(pattern); i++) {
        if ((wanted = substr(pattern, i, 1)) == "*") {
            for (at = 1; at <= size; at++) if (reached[at - 1]) reached[at] = 1
            continue
        }
        for (at = size; at > 0; at--) if (reached[at - 1] && substr(text, at, 1) == skip) reached[at] = 1
        for (at = size; at > 0; at--) reached[at] = reached[at - 1] && substr(text, at, 1) == wanted
        reached[0] = 0
    }
    return reached[size] + 0
}

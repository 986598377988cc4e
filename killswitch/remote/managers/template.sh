# shellcheck shell=sh disable=SC2034,SC2154
# The file to copy for a new manager, as docs/adding-a-manager.md describes. No inventory can name it, but
# the contract tests run it. It manages LSB init scripts, and holds one by making it not executable.
#
# Reads: m_script. Sets: state, why, held, roots and fault.

# Say what the manager knows now. An answer that is not understood must stay `unknown`.
template_probe() {
    ks_begin_probe
    template_script=/etc/init.d/$m_script template_pid=''
    [ -f "$template_script" ] || { ks_state missing "no $template_script on this server" && return; }
    [ -x "$template_script" ] || ks_set held 1
    ks_call sh "$template_script" status
    case $ks_code in
        0)
            ks_state up 'its script says that it runs'
            read -r template_pid <"/run/$m_script.pid"
            ks_add_root "$template_pid"
            ;;
        1 | 3) ks_state down ;;
        *) ks_gist && ks_state unknown "cannot ask $template_script: $ks_gist" ;;
    esac
}

# Note what `release` will need. A drill calls this too, so it must change nothing.
template_note() { [ "$held" = 1 ] || ks_fact_once executable yes; }

# Ask it to stop, and do not wait. The driver kills what is left after the grace.
template_stop() { ks_ask sh "$template_script" stop; }

# Keep it from starting. The next probe says whether that worked.
template_hold() { ks_call chmod -x "$template_script" || { ks_gist && ks_set fault "not held: $ks_gist"; }; }

# Undo the hold. No probe has run yet.
template_release() { ! ks_recall executable || ks_call chmod +x "/etc/init.d/$m_script"; }

# The driver calls this only for a daemon that a halt saw running, and probes until it is up.
template_start() { ks_call "$template_script" start || { ks_gist && ks_set fault "$ks_gist"; }; }

"""`killswitch serve`: kept connections, enforcement, and the HTTP side."""

"""`killswitch node`: carries requests from the broker to this server's helper, and its events back."""

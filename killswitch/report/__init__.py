"""Results as lines for people: folded, failures first, verdict last. Pure, and standard library only."""

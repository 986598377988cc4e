"""From a monitoring system's request to a halt: authentication, payloads, rules and deduplication."""

"""How killswitch signs its notices, so that one which comes back as an alert does not halt again."""

SENDER = "killswitch"
INCIDENT_PREFIX = "killswitch/"
TITLE_PREFIX = "[killswitch]"

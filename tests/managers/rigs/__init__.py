"""One rig for each manager: a server on which it runs sample daemons."""

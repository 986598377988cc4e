"""The fallback: one shell script that halts the fleet with only `sh` and `ssh`."""

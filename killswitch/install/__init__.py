"""Installed mode: the helper that stands in for a root shell, and putting it on servers."""

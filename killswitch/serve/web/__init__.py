"""The HTTP side of `serve`: alert routes, the JSON API, the page, /healthz and /metrics."""

"""Plumbing that knows nothing of eyes: logs, TLS, child processes and the broker."""

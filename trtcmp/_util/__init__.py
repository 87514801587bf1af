"""Plumbing that knows nothing about models: errors, files, worker processes, the cache and the machine."""

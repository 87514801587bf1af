"""Tuning by skipping steps."""

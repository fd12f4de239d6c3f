"""Durable runs: one at a time on a session, and finished by another process after a crash."""

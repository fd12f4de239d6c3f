"""Locks, threads and shared commits that work across event loops, cancellations and forks."""

"""Passes over all sessions: to copy, compare or write back. Each works in batches, with short transactions."""

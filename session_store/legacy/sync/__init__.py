"""Keeps one session, or one row of shared state, the same in ADK's tables and ours, inside one transaction."""

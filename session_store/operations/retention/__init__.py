"""Deletes old sessions, or all that one user has, with their files in ADK's artifact service."""

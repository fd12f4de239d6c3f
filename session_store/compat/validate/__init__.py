"""Validation against the published schemas, of parsed values and of files (`session-store validate`)."""

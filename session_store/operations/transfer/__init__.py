"""Exports a store as JSON Lines, and imports such a file."""

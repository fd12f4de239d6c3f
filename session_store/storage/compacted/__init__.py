"""Loads only the events of a compacted session that a turn needs."""

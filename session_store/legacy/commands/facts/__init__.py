"""Finds out what a database holds, and describes it in reports. Nothing here writes."""

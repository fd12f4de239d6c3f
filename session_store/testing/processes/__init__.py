"""Runs calls in new processes, and brings back what they recorded."""

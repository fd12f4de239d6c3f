"""Runs the checks and scenarios: from the command line, under pytest, or on a user's own agent."""

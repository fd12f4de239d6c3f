"""Restart scenarios: real ADK runs that are continued in a new process after each step of the client."""

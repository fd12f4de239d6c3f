"""Ties A2A tasks to durable runs. The run is the truth, and its task is worked out from its events."""

"""The statements on sessions, their events and their state."""

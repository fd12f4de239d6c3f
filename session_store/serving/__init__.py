"""Puts the store behind HTTP: in ADK's own server, or as routes in the user's app."""

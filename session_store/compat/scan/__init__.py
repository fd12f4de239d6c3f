"""Finds Python code that ADK 2.x breaks (`session-store scan`)."""

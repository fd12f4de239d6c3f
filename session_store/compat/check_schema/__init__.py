"""Tests a user's own JSON Schema against recorded ADK events (`session-store check-schema`)."""

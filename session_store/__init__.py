"""A column-based session service for Google ADK 2.x."""

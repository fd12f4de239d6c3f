"""The published JSON Schemas: reading them, and generating them from ADK's models."""

"""The format of ADK's own tables: their layouts, their rows and the statements on them."""

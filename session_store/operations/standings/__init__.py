"""Says where a session or a run stands: `judging` for one of them, and `listing` for pages."""

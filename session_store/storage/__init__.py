"""Our tables, the statements on them, and the `Store` that runs those."""

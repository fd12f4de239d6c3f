"""The crash sweep: kills a conversation at each point, recovers it, and compares it with a whole one."""

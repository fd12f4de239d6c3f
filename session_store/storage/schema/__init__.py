"""Creates, migrates and shards our tables."""

"""The rows of runs: their states, their leases and their queue."""

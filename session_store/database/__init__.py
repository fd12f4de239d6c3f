"""URLs, pools, transactions and retries, with one module for each database. Nothing here knows of sessions."""

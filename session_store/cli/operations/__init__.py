"""The commands that inspect and maintain a store."""

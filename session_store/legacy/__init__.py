"""Moves a database from ADK's own tables to ours, and back. Each function is one command."""

from session_store.legacy.commands import drop_legacy, finish, rollback, upgrade, verify
from session_store.legacy.survey import status

__all__ = ["drop_legacy", "finish", "rollback", "status", "upgrade", "verify"]

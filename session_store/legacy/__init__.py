"""Moves a database from ADK's own tables to ours, and back. Each function is one command."""

from session_store.legacy.preflight import Finding
from session_store.legacy.steps.commands import drop_legacy, finish, rollback, status, upgrade, verify
from session_store.legacy.steps.reports import Findings, OnProgress, Report
from session_store.legacy.sync.ledger import Problem

__all__ = [
    "Finding",
    "Findings",
    "OnProgress",
    "Problem",
    "Report",
    "drop_legacy",
    "finish",
    "rollback",
    "status",
    "upgrade",
    "verify",
]

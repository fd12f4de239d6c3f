"""Moves a database from ADK's own tables to ours, and back. Each function is one command."""

from session_store.legacy.commands.facts.reports import Findings, Report
from session_store.legacy.commands.rollback import rollback
from session_store.legacy.commands.status import status
from session_store.legacy.commands.upgrade import finish, upgrade
from session_store.legacy.commands.verify import drop_legacy, verify
from session_store.legacy.preflight import Finding
from session_store.legacy.sync.ledger import Problem
from session_store.telemetry.progress import OnProgress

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

"""What a production store needs beyond ADK's contract. Each function takes the service first."""

from session_store.operations.exporting import export_sessions
from session_store.operations.importing import import_sessions
from session_store.operations.interrupts import Interrupt, list_interrupts
from session_store.operations.paging import Page, StoredEvent, page_events, page_sessions
from session_store.operations.retention import erase_user, prune

__all__ = [
    "Interrupt",
    "Page",
    "StoredEvent",
    "erase_user",
    "export_sessions",
    "import_sessions",
    "list_interrupts",
    "page_events",
    "page_sessions",
    "prune",
]

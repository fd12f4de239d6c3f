"""Lists, deletes, exports and repairs what a store holds. Each function takes the service as its first argument."""

from session_store.operations.approvals.dismissing import dismiss_interrupt
from session_store.operations.approvals.interrupts import Interrupt, get_interrupt
from session_store.operations.approvals.listing import count_interrupts, list_interrupts
from session_store.operations.doctor.checkup import Checkup, check_store
from session_store.operations.measuring import stats
from session_store.operations.paging import Page
from session_store.operations.rekeying import rekey
from session_store.operations.retention.erasing import erase_user
from session_store.operations.retention.pruning import prune
from session_store.operations.runs import list_runs
from session_store.operations.sessions import StoredEvent, page_events, page_sessions
from session_store.operations.standings.judging import Standing
from session_store.operations.standings.listing import explain_runs, explain_session, explain_sessions
from session_store.operations.transfer.differences import FileComparison, FileDifference, compare_sessions
from session_store.operations.transfer.exporting import export_sessions
from session_store.operations.transfer.exporting_a_service import export_service
from session_store.operations.transfer.importing import import_sessions
from session_store.storage.faults import Fault
from session_store.storage.runs.run_rows import RunInfo

__all__ = [
    "Checkup",
    "Fault",
    "FileComparison",
    "FileDifference",
    "Interrupt",
    "Page",
    "RunInfo",
    "Standing",
    "StoredEvent",
    "check_store",
    "compare_sessions",
    "count_interrupts",
    "dismiss_interrupt",
    "erase_user",
    "explain_runs",
    "explain_session",
    "explain_sessions",
    "export_service",
    "export_sessions",
    "get_interrupt",
    "import_sessions",
    "list_interrupts",
    "list_runs",
    "page_events",
    "page_sessions",
    "prune",
    "rekey",
    "stats",
]

"""Closes an interrupt that nobody will answer."""

from google.adk.events.event import Event
from google.genai import types

from session_store import adk
from session_store.database.transaction import Transaction
from session_store.errors import AlreadyAnsweredError, InvalidInputError, SessionBusyError
from session_store.events.interrupts import DISMISSAL_KEY, SENDER_KEY, Sender
from session_store.operations import paging
from session_store.operations.approvals.interrupts import ANSWERED, DISMISSED, Interrupt, checked_sender, read_interrupt
from session_store.service import ColumnSessionService, store_of
from session_store.storage.interrupts import index
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.sessions import appending, reading, writing
from session_store.telemetry.tracing import traced

_RETRY_SECONDS = 1.0


@traced("dismiss_interrupt")
async def dismiss_interrupt(
    service: ColumnSessionService,
    *,
    app_name: str,
    user_id: str,
    session_id: str,
    interrupt_id: str,
    reason: str = "The request was dismissed without an answer.",
    answered_by: str | None = None,
) -> Interrupt:
    """Closes an open interrupt without running anything. Dismissing it again changes nothing.

    It appends an error response, as ADK does for an aborted run. Any later reply is refused with `DismissedError`.

    Args:
        service: The store.
        app_name: The session's app.
        user_id: The session's user.
        session_id: The session.
        interrupt_id: The interrupt's id.
        reason: The text of the error. The agent's model may read it.
        answered_by: Who dismisses it, for the record of decisions.

    Returns:
        The dismissed interrupt.

    Raises:
        InvalidInputError: An id cannot be used, or the session has no such interrupt.
        AlreadyAnsweredError: The interrupt already has a reply.
        SessionBusyError: The session has an unfinished run, which may be an abandoned one.
        UpgradeError: An upgrade or a rollback is unfinished.
    """
    key = SessionKey(app_name, user_id, session_id)
    paging.check_ids(**key._asdict())
    sender, store = checked_sender(answered_by), await store_of(service)
    codec = store.codec

    def dismiss(tx: Transaction) -> Interrupt:
        head = writing.lock_head(tx, key)
        interrupt = read_interrupt(tx, codec, key, interrupt_id)
        if head is None or interrupt is None:
            raise InvalidInputError(f"The {key} has no interrupt {interrupt_id!r}. List the interrupts for their ids.")
        if interrupt.status == DISMISSED:
            return interrupt
        if interrupt.status == ANSWERED:
            raise AlreadyAnsweredError(interrupt_id, None)
        if run_rows.unfinished(tx, key):
            raise SessionBusyError(session_id, _RETRY_SECONDS)
        entry = index.find(tx, key, interrupt_id)
        assert entry is not None
        question = codec.to_event(reading.event_at(tx, codec, key, entry.asked_seq))
        dismissal = codec.encode_event(_dismissal(interrupt, question, reason, sender))
        appending.append(tx, codec, key, head.version, [dismissal], quiet_period=None, lease=None)
        dismissed = read_interrupt(tx, codec, key, interrupt_id)
        assert dismissed is not None
        return dismissed

    return await store.write(dismiss)


def _dismissal(interrupt: Interrupt, question: Event, reason: str, sender: Sender | None) -> Event:
    """Keeps the question's branch and scope, so that ADK pairs the two. The author "user" would make it a reply."""
    error = types.FunctionResponse(id=interrupt.id, name=interrupt.name, response={"error": reason})
    return Event(
        invocation_id=question.invocation_id,
        author="session_store" if question.author == "user" else question.author,
        branch=question.branch,
        isolation_scope=question.isolation_scope,
        content=types.Content(role="user", parts=[types.Part(function_response=error)]),
        error_code=adk.ABORTED,
        error_message=reason,
        custom_metadata={DISMISSAL_KEY: True} | ({SENDER_KEY: sender._asdict()} if sender else {}),
    )

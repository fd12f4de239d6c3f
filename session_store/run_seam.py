"""The one place where a run meets the service.

ADK's own code loads the session and appends to it, so the run cannot be an argument. It is in a context variable.
"""

import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store.events.codec import NewEvent
from session_store.events.interrupts import Sender
from session_store.storage.owners import SessionKey
from session_store.storage.sessions.loading import Selection
from session_store.storage.sessions.records import Appended
from session_store.storage.store import Store

Load = Callable[[Selection], Awaitable[Session | None]]


class RunSeam(Protocol):
    def holds(self, store: Store, key: SessionKey) -> bool:
        """Whether calls on this session are the run's."""

    async def load(self, selection: Selection, load: Load) -> Session | None:
        """May give ADK the session as the run first found it."""

    def handle_for(self, session: Session) -> Session:
        """The handle that an append to this one goes to."""

    def without_repeats(self, session: Session, events: list[Event]) -> list[Event]:
        """Gives the handle the events that an earlier attempt has stored, and returns the others."""

    async def append(self, session: Session, events: Sequence[Event], encoded: Sequence[NewEvent]) -> Appended:
        """Takes the place of `Store.append`."""


current_run: contextvars.ContextVar[RunSeam | None] = contextvars.ContextVar("session_store_run", default=None)
# Who sends the replies that are appended to this session. A plain `Runner` has no argument for that.
current_sender: contextvars.ContextVar[tuple[SessionKey, Sender] | None] = contextvars.ContextVar(
    "session_store_sender", default=None
)


def sender_on(key: SessionKey) -> Sender | None:
    session, sender = current_sender.get() or (None, None)
    return sender if session == key else None


def run_on(store: Store, key: SessionKey) -> RunSeam | None:
    run = current_run.get()
    return run if run and run.holds(store, key) else None
